"""Stage 2: choose devices, start ranks, and watch them until they are gone."""
