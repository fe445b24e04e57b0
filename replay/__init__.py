"""Reading episodes back from the lake to train on, re-execute, re-score or withdraw."""
