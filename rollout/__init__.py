"""One episode that anyone can drive, its scoring, and the agents and drivers that we ship."""
