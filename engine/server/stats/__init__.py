"""What a model in service counts and measures."""
