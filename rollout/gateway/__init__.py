"""Letting a user's own agent play: a model endpoint and an MCP endpoint for each episode."""
