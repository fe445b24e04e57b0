"""Chat formats: how a conversation becomes tokens, and a reply becomes calls."""
