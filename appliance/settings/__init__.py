"""What a user sets beside a model's own Settings: the daemon's settings, a model's policy, and settings in files."""
