"""Sampling from the model that trains, with transformers' own `generate`."""
