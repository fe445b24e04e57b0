"""Passes through a model over one flat row of tokens from many sequences, with attention left to the caller."""
