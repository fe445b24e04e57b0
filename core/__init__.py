"""What every package uses: errors, value types, files, object storage, masking and safe display."""
