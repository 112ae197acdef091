"""Heads: from the last hidden states to what an objective asks for, a chunk of targets at a time."""
