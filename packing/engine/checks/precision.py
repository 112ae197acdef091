"""Whether a model can be trained in bfloat16: its gradient in that precision, beside its gradient in float32.

The model stays in host memory. Each layer is copied to the device only while it runs, so any size can be checked on
one GPU, and before the planner needs to know the precision.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from packing.model.devices import autocast, emulated
from packing.model.isolation.instruments import ordinary_ids
from packing.model.isolation.scan_kernels import without_kernels
from packing.model.structure import base_of, layers_of

# Relative to the float32 gradient. docs/benchmarks.md has the figures of real models on both sides of it.
MOST_GRADIENT_ERROR = 0.5
_DOCUMENTS = 8
_DOCUMENT_TOKENS = 48


def bfloat16_gradient_error(model: Any, device: torch.device, seq_len: int) -> float:
    """Return the relative error of the gradient at the embeddings, which has passed through every layer.

    It is the median over the tokens of a few documents, since in any trained model the odd token magnifies rounding.
    """
    model = base_of(model)
    shape = (_DOCUMENTS, min(_DOCUMENT_TOKENS, seq_len))
    ids = torch.from_numpy(np.random.default_rng(0).choice(ordinary_ids(model), shape)).to(device)
    was_training = model.training
    try:
        with without_kernels(model.eval()):
            exact = _gradient_at_embeddings(model, ids, torch.float32)
            rounded = _gradient_at_embeddings(model, ids, torch.bfloat16)
    finally:
        model.train(was_training)
    if not exact.isfinite().all():
        raise ValueError("its float32 gradient is not finite")
    errors = (rounded - exact).norm(dim=-1) / exact.norm(dim=-1)
    reached = exact.any(dim=-1)  # a document's last token has no loss after it
    return errors[reached].nan_to_num(nan=torch.inf).median().item()


def _gradient_at_embeddings(model: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the next-token loss's gradient, [documents, tokens, width], with weights and matmuls in `dtype`."""
    device = ids.device
    embeddings: list[Tensor] = []

    def watch(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()  # some models scale it in place

    in_layers = {id(tensor) for layer in layers_of(model) for _, tensor in _named_tensors(layer)}
    outside_layers = ((name, tensor) for name, tensor in _named_tensors(model) if id(tensor) not in in_layers)
    with (
        _copying_layers_as_they_run(model, device, dtype),
        model.get_input_embeddings().register_forward_hook(watch),
        emulated(device, dtype),
        torch.enable_grad(),
    ):
        with autocast(device, dtype):
            inputs = {"input_ids": ids, "use_cache": False}
            logits = functional_call(model, _copied(outside_layers, device, dtype), kwargs=inputs).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="sum")
        (gradient,) = torch.autograd.grad(loss, embeddings[0])
    return gradient.float()


@contextmanager
def _copying_layers_as_they_run(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Each layer is recomputed in backward, so its copy is not kept from the forward pass."""

    def run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        unwrapped = _OwnForward(layer)
        return functional_call(unwrapped, _copied(_named_tensors(unwrapped), device, dtype), args, kwargs)

    layers = dict.fromkeys(layers_of(model))
    for layer in layers:
        layer.forward = functools.partial(checkpoint, functools.partial(run, layer), use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class _OwnForward(nn.Module):
    """Calls the `forward` of a layer's class, and not the one that is set on the layer."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.layer).forward(self.layer, *args, **kwargs)


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _copied(tensors: Iterable[tuple[str, Tensor]], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Copy tensors to the device, with the weights in `dtype`. Buffers keep their precision, as they do in training."""
    copies = {}
    for name, tensor in tensors:
        if not tensor.is_meta:  # as are the towers of a model that trains on text
            copy = tensor.detach().to(device)
            copies[name] = copy.to(dtype) if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else copy
    return copies
