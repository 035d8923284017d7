"""Turns requests into steps on a backend, and logits into tokens."""
