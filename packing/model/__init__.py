"""Batch tensors, attention, loss and the isolation check. It imports only torch, NumPy and transformers."""
