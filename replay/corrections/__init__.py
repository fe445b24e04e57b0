"""Rescoring, withdrawing and purging episodes."""
