"""Stage 7: what the user reads."""
