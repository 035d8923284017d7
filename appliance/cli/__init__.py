"""The `moebox` command."""
