"""Runs a Graph on the native CPU kernels."""
