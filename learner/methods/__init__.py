"""The formulas, as plain functions. They see action tokens only: prompts and padding never get this far."""
