"""What `import tracelake` gives. The commands and the server call it too."""
