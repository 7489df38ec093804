"""Stage 6: baselines, and verdicts against them."""
