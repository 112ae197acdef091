"""A model small enough that a benchmark measures everything but the model."""

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.common import MODEL


def tiny_model(folder, width=8, layers=1, vocab_size=49152):
    """Save a model with random weights and the real tokenizer, and return its folder."""
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=1,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)
