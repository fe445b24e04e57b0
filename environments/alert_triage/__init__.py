"""Close or confirm a security alert from OCSF events, an inventory and change tickets."""
