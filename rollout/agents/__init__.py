"""What writes an episode's turns: a model, an endpoint or a script."""
