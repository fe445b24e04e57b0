"""The stages of a run, and what they draw their tasks and batches from."""
