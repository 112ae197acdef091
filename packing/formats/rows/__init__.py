"""The built-in row formats."""
