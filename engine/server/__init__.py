"""One model in service, behind HTTP. The daemon imports `spec`, `errors` and `http`, so those stay light."""
