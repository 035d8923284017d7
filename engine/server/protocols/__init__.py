"""The protocols. Each turns its request into a Query, and a Reply's events into its own stream or whole reply."""
