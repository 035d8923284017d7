"""The control API. Its OpenAPI document is generated from the models and docstrings in this folder."""
