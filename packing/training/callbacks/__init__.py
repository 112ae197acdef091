"""What the loop tells of its steps, evaluations and checkpoints."""
