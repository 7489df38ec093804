"""What the user reads, with one renderer for each format."""
