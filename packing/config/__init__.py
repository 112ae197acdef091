"""The config tree, and reading it from YAML, a dict and overrides."""
