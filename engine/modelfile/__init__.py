"""GGUF files: their headers, their shards and their weights."""
