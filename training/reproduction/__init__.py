"""Training a run again from its record."""
