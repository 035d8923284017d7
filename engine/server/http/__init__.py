"""The HTTP server, and what it checks of every request."""
