"""A worker's side of a run: setting up, evaluating, measuring and saving. loop.py calls these."""
