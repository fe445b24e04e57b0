"""`network-hunt`: tell attacks from their look-alikes in a packet capture, and block them."""
