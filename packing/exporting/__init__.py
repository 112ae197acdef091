"""From a checkpoint to a `from_pretrained` folder, an adapter or the hub."""
