"""From the log to `events`, and from there to the derived tables."""
