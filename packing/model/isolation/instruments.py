"""What all checks of a model use: ids to draw, a reference attention, gradients by id, and measures of difference."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from packing.compat.transformers import eager_attention_of
from packing.model.isolation.regroup import regrouped
from packing.model.structure import using_attention
from packing.model.weights.experts.forward import experts_of

_FLOAT32_ATTENTION = "packing_reference"  # its name in transformers
_FIRST_ORDINARY_ID = 3  # those before it are often padding, BOS and EOS
_MOST_IDS = 1 << 12


def ordinary_ids(model: PreTrainedModel) -> np.ndarray:
    """Return ids for a check to draw from. Those that the config names, as for an image, are left out."""
    text_config = model.config.get_text_config()
    special_ids = []
    for config in (model.config, text_config):
        for name, value in vars(config).items():
            if "token_i" in name and isinstance(value, int):  # `..._token_id` and `..._token_index`
                special_ids.append(value)
    size = min(len(model.get_input_embeddings().weight), text_config.vocab_size, _MOST_IDS)
    return np.setdiff1d(np.arange(_FIRST_ORDINARY_ID, size), special_ids)


class EmbeddingGradient:
    """The gradient at the output of a model's embedding, summed for each id below `id_count`.

    Run forward within `watching`, then backward, and read `by_id`.
    """

    def __init__(self, id_count: int) -> None:
        self.id_count = id_count
        self._sums: Tensor | None = None

    def watching(self, model: PreTrainedModel) -> AbstractContextManager[Any]:
        return model.get_input_embeddings().register_forward_hook(self._watch_output)

    @property
    def by_id(self) -> Tensor:
        """float32 [id_count, hidden]. Any higher id counts as the last."""
        if self._sums is None:
            raise RuntimeError("the model has not called its input embedding")
        return self._sums

    def _watch_output(self, _module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self._sums is None:  # a decoder that runs on groups calls its embedding once for each
            self._sums = output.new_zeros(self.id_count, output.shape[-1], dtype=torch.float32)

        def add_gradient(gradient: Tensor) -> None:
            ids = args[0].flatten().clamp_max(self.id_count - 1)
            self.by_id.index_add_(0, ids, gradient.flatten(0, -2).float())

        output.requires_grad_().register_hook(add_gradient)
        return output.clone()  # some models scale it in place


@contextmanager
def noise_in_zero_weights(model: nn.Module) -> Iterator[None]:
    """Fill the trainable weights that are all zero with noise, for the length of a `with` block.

    A gate that starts at zero would hide a leak until it had learnt.
    """
    shards = [_local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad]
    zero_shards = [shard for shard in shards if not shard.any()]
    generator = torch.Generator().manual_seed(0)
    for shard in zero_shards:
        shard.copy_(1e-2 * torch.randn(shard.shape, generator=generator))
    try:
        yield
    finally:
        for shard in zero_shards:
            shard.zero_()


@torch.no_grad()
def _local_shard(parameter: Any) -> Tensor:
    """Return this rank's values of a parameter, in the parameter's own memory."""
    shard = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return shard.detach()


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Let these parameters need no gradient, for the length of a `with` block."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def has_unused_weights(model: nn.Module) -> bool:
    """Whether backward has left a trainable weight with no gradient."""
    return any(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def centre_logits(logits: Tensor) -> Tensor:
    """Subtract each token's mean from [tokens, vocabulary], which changes no probability."""
    return logits - logits.mean(-1, keepdim=True)


def relative_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the root-mean-square difference of two sets of logits, over the spread of the expected ones."""
    return ((actual - expected).norm() / centre_logits(expected).norm().clamp_min(1e-30)).item()


def logit_difference(model: nn.Module, dtype: torch.dtype, actual: Tensor, expected: Tensor) -> float:
    """Return the relative difference of two sets of logits [tokens, vocabulary], with each token's mean taken out.

    Most of bfloat16's rounding moves all of a token's logits alike, which changes no probability. Counted, it would
    bring a sound model to the edge of refusal. So would the few tokens that rounding sends to other experts, and
    for such a model the median token stands for all.
    """
    by_median = dtype == torch.bfloat16 and experts_of(model)
    measure = _median_token_difference if by_median else relative_difference
    return measure(centre_logits(actual), centre_logits(expected))


def _median_token_difference(actual: Tensor, expected: Tensor) -> float:
    token_differences = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return token_differences.median().item()


def reference_attention(model: PreTrainedModel, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Return a context in which the model has eager attention, the only kind that every model implements in full.

    In bfloat16, eager attention rounds its scores, which fused kernels do not. For a model with large scores, such as
    Pythia, that is by far the larger error. So there it gets the same rounded inputs as a kernel, and computes in
    float32. A model whose own attention runs in training keeps the name "eager", since sparse attention asks for it.
    """
    varlen_modules = [module for module in model.modules() if hasattr(module, "packing_setting")]
    can_compute_in_float32 = (
        bool(varlen_modules)
        and all(eager_attention_of(module) for module in varlen_modules)
        and not any(regrouping.attends for regrouping in regrouped(model).values())
    )
    name = _FLOAT32_ATTENTION if dtype == torch.bfloat16 and can_compute_in_float32 else "eager"
    return using_attention(model, name)


def _float32_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    eager_attention: Any = eager_attention_of(module)
    with torch.autocast(query.device.type, enabled=False):
        rounded = [states.bfloat16().float() for states in (query, key, value)]
        output = eager_attention(module, *rounded, *args, **kwargs)[0]
        return output.bfloat16(), None


AttentionInterface.register(_FLOAT32_ATTENTION, _float32_attention)
AttentionMaskInterface.register(_FLOAT32_ATTENTION, AttentionMaskInterface()["eager"])
