"""Tasks made from the fixes in a repository's own history."""
