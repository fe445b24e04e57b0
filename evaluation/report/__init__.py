"""The report of a run or an evaluation, taken from the lake. Nothing here loads a model."""
