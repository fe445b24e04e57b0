"""Passes through a model: packing, attention over shared prefixes, heads and ranks."""
