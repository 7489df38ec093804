"""Stage 4: measure a step in each rank."""
