"""The Model Context Protocol: a user's own servers, and the gate before them."""
