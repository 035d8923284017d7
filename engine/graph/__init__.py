"""A model as data: a list of coarse ops with their weights and buffers."""
