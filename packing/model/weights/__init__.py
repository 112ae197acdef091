"""A model's weights: loading, LoRA, 4-bit layers, float8 and random initialization."""
