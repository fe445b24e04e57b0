"""The commands, by subject. Each checks its arguments, calls the API and prints."""
