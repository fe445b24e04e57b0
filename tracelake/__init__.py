"""tracelake."""
