"""Everything that a worker runs: model files, families, the planner, backends, the scheduler, text and the server."""
