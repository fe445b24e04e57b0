"""Finding a policy by its name, and taking it out of the home."""
