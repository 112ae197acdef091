"""Reward models: transformers' `...ForSequenceClassification` with one label, whose output layer is called `score`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from packing.core import seeded
from packing.core.architectures import names_classifier
from packing.core.errors import PackingError
from packing.model.weights.subclassing import replace_forward

SCORE_LAYER = "score"
SCORE_WEIGHT = f"{SCORE_LAYER}.weight"
PEFT_TASK = "SEQ_CLS"


def score_layer_of(model: Any) -> Any:
    """Return a reward model's output layer, or None for a language model."""
    return getattr(model, SCORE_LAYER, None) if names_classifier(model.config) else None


def require_score_layer(model: Any) -> None:
    """Refuse a classifier that does more to a token's last hidden state than multiply it by one row."""
    layer = score_layer_of(model)
    if not isinstance(layer, nn.Linear) or layer.bias is not None:
        raise PackingError(
            f"model.name: {type(model).__name__} cannot be a reward model here, since its head is not one linear "
            f"layer called `{SCORE_LAYER}`, with no bias."
        )


def start_score_layer(model: Any, seed: int) -> None:
    """Give the model a new score layer, which depends on nothing but the seed and the model's width."""
    width = score_layer_of(model).in_features
    generator = torch.Generator().manual_seed(seeded.number(seed, "score layer"))
    layer = nn.Linear(width, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.randn(1, width, generator=generator) / math.sqrt(width + 1))
    model.set_submodule(SCORE_LAYER, layer)


def give_output_for_each_token(model: Any) -> None:
    """Make a reward model's forward run as a language model's does, up to an output layer with no weights.

    Its own forward keeps one token of a whole pack. And the checks of packing compare every token's logits, which now
    stand for its last hidden state. `Score` takes the states before that layer, so a step makes none of these logits.
    The keyword `own_score=True` calls the former forward.
    """
    model.packing_output_layer = _StatesAsLogits(model.config.get_text_config().vocab_size)
    replace_forward(model, _forward_for_each_token)


def output_layer_of(model: Any) -> Any:
    """Return the module that makes logits of the last hidden states, or None if the model does not say."""
    if hasattr(model, "packing_output_layer"):
        return model.packing_output_layer
    return model.get_output_embeddings()


class _StatesAsLogits(nn.Module):
    """Normalizes each hidden state, and repeats it until it is as long as the vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size

    def forward(self, hidden: Tensor) -> Tensor:
        width = hidden.shape[-1]
        return F.layer_norm(hidden, (width,)).tile(math.ceil(self.vocab_size / width))[..., : self.vocab_size]


def _forward_for_each_token(
    former: Callable[..., Any], model: Any, *args: Any, own_score: bool = False, **kwargs: Any
) -> Any:
    if own_score:
        return former(model, *args, **kwargs)
    hidden = model.base_model(*args, **kwargs).last_hidden_state
    return CausalLMOutput(logits=model.packing_output_layer(hidden))
