"""Speed and memory, beside a peer."""
