"""Judging single modules by their values: each runs a second time on the same inputs, so no rounding builds up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from packing.model.attention.backends import autocast
from packing.model.attention.varlen import Carrier
from packing.model.failures import is_machine_failure
from packing.model.isolation.groups import last_tokens, token_dim
from packing.model.isolation.regroup import carrying, regrouped
from packing.model.packed import Batch, PackedModel, make_batch
from packing.model.structure import base_of, path_to_layers
from packing.model.weights.matmuls import experts_of

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def find_leaks(packed: PackedModel, carrier: Carrier, batch: Batch, dtype: torch.dtype) -> list[nn.Module]:
    """The innermost modules that give the pack's last document another output than they give it alone."""
    model, tokens, count = base_of(packed.model), batch.input_ids.shape[1], batch.segments.lengths[-1]
    alone = make_batch(np.zeros(count), np.zeros(count), np.array([count]), batch.input_ids.device).segments
    inputs: dict[nn.Module, Any] = {}
    leaks: list[nn.Module] = []

    def keep(module: nn.Module, args: Any, kwargs: Any) -> None:
        if carrier.segments is batch.segments and _by_token((args, kwargs), tokens):
            inputs[module] = last_tokens((args, kwargs), tokens, count)  # first, as it may change them in place

    def judge(module: nn.Module, _args: Any, output: Any) -> None:
        if carrier.segments is not batch.segments or module not in inputs:
            return
        args, kwargs = inputs.pop(module)
        kwargs.pop("packing_segments", None)
        with carrying(carrier, alone):
            expected = _by_token(_tried(module, *args, **kwargs), count)
        for found, right in zip(_by_token(output, tokens)[:1], expected, strict=False):
            part = found.narrow(token_dim(found, tokens) or 0, tokens - count, count)
            if part.shape == right.shape and _differ(part, right, dtype):
                leaks.append(module)
                part.copy_(right)  # so that the modules around it are not blamed too

    # A rounding may send a token to another expert. And each layer's weights are gathered only while it runs.
    outer = path_to_layers(model)
    with ExitStack() as stack:
        for module in model.modules():
            if module not in outer and type(module) is not nn.Linear and not experts_of(module):
                stack.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(judge, prepend=True))
        _run(packed, batch, dtype)
    return list(dict.fromkeys(leaks))


def find_native(packed: PackedModel, candidates: list[nn.Module], batch: Batch, dtype: torch.dtype) -> list[nn.Module]:
    """Those regrouped modules whose kernels, given the boundaries, give the same output with no groups."""
    ways, native = regrouped(packed), []

    def judge(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        with _regrouping(module, replace(ways[module], native=True)):
            found = tree_leaves(_tried(module, *args, **kwargs))[0]
        if found is not None and not _differ(found, tree_leaves(output)[0], dtype):
            native.append(module)

    with ExitStack() as stack:
        for module in candidates:
            stack.enter_context(module.register_forward_hook(judge, with_kwargs=True))
        _run(packed, batch, dtype)
    return native


@contextmanager
def _regrouping(module: Any, way: Any) -> Iterator[None]:
    before, module.packing_regrouping = module.packing_regrouping, way
    try:
        yield
    finally:
        module.packing_regrouping = before


def _run(packed: PackedModel, batch: Batch, dtype: torch.dtype) -> None:
    with torch.no_grad(), autocast(batch.input_ids.device, dtype):
        packed.eval()(batch)


def _tried(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """None if it does not take these arguments. The check that follows has the last word."""
    try:
        return type(module).forward(module, *args, **kwargs)
    except Exception as error:  # a model may raise anything
        if is_machine_failure(error):
            raise
        return None


def _by_token(values: Any, tokens: int) -> list[Tensor]:
    return [each for each in tree_leaves(values) if token_dim(each, tokens) is not None]


def _differ(found: Tensor, right: Tensor, dtype: torch.dtype) -> bool:
    found, right = (each if each.is_complex() else each.float() for each in (found, right))
    return not (found - right).norm() <= _TOLERANCE[dtype] * right.norm()
