"""The connection between our processes, and every message as a typed record."""
