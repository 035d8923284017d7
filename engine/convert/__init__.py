"""Turns a transformers checkpoint into a GGUF file. Only data is read: no code from a checkpoint ever runs."""
