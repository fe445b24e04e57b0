"""Clean-up, backups, and moving a home's log or tables."""
