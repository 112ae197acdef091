"""Checkpoints and the run folder: the record, the tensors, and the upgrade of earlier releases' records."""
