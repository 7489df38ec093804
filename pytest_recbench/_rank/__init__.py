"""Life inside a rank process, around the user's test."""
