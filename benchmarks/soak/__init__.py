"""A real daemon under load and faults: `python -m benchmarks.soak`."""
