"""Plans for this machine as it is now: beside the workers that run, and the models that are set to."""
