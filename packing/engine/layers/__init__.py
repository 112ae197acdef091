"""What is applied to each decoder layer: activation checkpointing, offloading and torch.compile."""
