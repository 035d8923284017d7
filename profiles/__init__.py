"""Hardware profiles and the model catalog, as YAML files."""
