"""The backends that run a Graph."""
