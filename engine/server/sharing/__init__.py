"""Fair shares: of a worker between keys, and of the cores between workers."""
