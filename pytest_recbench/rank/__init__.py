"""Stage 3: life inside a rank process, around the user's test."""
