"""A worker's HTTP face. The daemon imports `spec`, `errors` and `keys`, so those three stay light."""
