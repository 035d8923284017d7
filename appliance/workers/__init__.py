"""Starts workers, watches them and keeps their logs."""
