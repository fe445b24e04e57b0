"""Starting, resuming, reproducing and bundling a run."""
