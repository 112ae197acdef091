"""The shapes of public models, for planning and for random weights where there is no network."""

from transformers import AutoConfig

_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# For each model: the values of _KEYS, and its other settings.
_SHAPES = {
    "SmolLM2-135M": (("llama", 49152, 576, 1536, 30, 9, 3), {"tie_word_embeddings": True}),
    "Llama-3.2-1B": (("llama", 128256, 2048, 8192, 16, 32, 8), {"tie_word_embeddings": True}),
    "Llama-3-8B": (("llama", 128256, 4096, 14336, 32, 32, 8), {}),
    "Llama-3-70B": (("llama", 128256, 8192, 28672, 80, 64, 8), {}),
    "Llama-2-13B": (("llama", 32000, 5120, 13824, 40, 40, 40), {}),
    "Qwen3-0.6B": (("qwen3", 151936, 1024, 3072, 28, 16, 8), {"head_dim": 128, "tie_word_embeddings": True}),
    "Qwen3-8B": (("qwen3", 151936, 4096, 12288, 36, 32, 8), {"head_dim": 128}),
    "Qwen3-30B-A3B": (
        ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4),
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "Mixtral-8x7B": (("mixtral", 32000, 4096, 14336, 32, 32, 8), {"num_local_experts": 8, "num_experts_per_tok": 2}),
}
# For the models that the recipes in jobs/ name.
SHAPE_OF_HUB_MODEL = {
    "Qwen/Qwen3-0.6B": "Qwen3-0.6B",
    "Qwen/Qwen3-8B": "Qwen3-8B",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "SmolLM2-135M",
}
# Changes that make any of them small enough for a CPU.
TOY = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def shape(name, **changes):
    """Return the transformers config of a public model, with `changes` made to it."""
    sizes, other_settings = _SHAPES[name]
    settings = dict(zip(_KEYS, sizes, strict=True))
    settings |= {"max_position_embeddings": 131072, "tie_word_embeddings": False}
    return AutoConfig.for_model(**settings | other_settings | changes)
