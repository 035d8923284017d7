"""Decides, from a Graph, a Machine and Settings, what a worker will do."""
