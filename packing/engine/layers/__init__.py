"""What is applied to each decoder layer: activation checkpointing and torch.compile."""
