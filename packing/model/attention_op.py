"""Attention as one custom operator, `packing::attention`.

The compiler sees a single node whose boundaries are a tensor, so one graph serves any lengths and any number of
segments. Selective recomputation knows the node by its name, and `plan` costs it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packing.model import flash, flex, kernels
from packing.model.batch import Segments
from packing.model.kernels import Options

# A forward that also gives the log-sum-exp, and a backward that takes it.
_FLASH = {
    "flash4": (flash.flash4_forward, flash.flash4_backward),
    "torch_varlen": (flash.torch_forward, flash.torch_backward),
}
# These have only autograd's backward, whose graph cannot leave the operator. So backward runs them again.
RUN_TWICE: dict[str, Callable[..., Tensor]] = {"flex": flex.flex, "sdpa": kernels.sdpa}


def attend(backend: str, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    states = (query, key, flash.widened(value, query) if backend in _FLASH else value)
    # With its seed as an input, the operator is a pure function, which may be recomputed.
    seed = torch.randint(1 << 31, (), device="cpu") if options.dropout else None
    tensors = (options.sinks, seed, segments.cu_seqlens, segments.host_cu_seqlens)
    settings = (backend, options.scale, options.dropout, options.window, options.softcap)
    output, _ = torch.ops.packing.attention(*states, *tensors, *settings)
    return output[..., : value.shape[-1]] if output.shape[-1] != value.shape[-1] else output


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor cu_seqlens, Tensor host_cu_seqlens, "
    "str backend, float? scale, float dropout, int? window, float? softcap"
)


def _unpack(inputs: tuple[Any, ...]) -> tuple[str, flash.States, Tensor | None, Segments, Options]:
    query, key, value, sinks, seed, cu_seqlens, host_cu_seqlens, backend, *settings = inputs
    segments = Segments(cu_seqlens, host_cu_seqlens, max(int(host_cu_seqlens.diff().max()), 2))
    return backend, (query, key, value), seed, segments, replace(Options(*settings), sinks=sinks)


@torch.library.custom_op("packing::attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    backend, states, seed, segments, options = _unpack(inputs)
    query = states[0]
    if backend in RUN_TWICE:
        with torch.no_grad(), _repeatable(query.device, seed):
            output = RUN_TWICE[backend](*states, segments, options)
        return output.contiguous(), query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    output, lse = _FLASH[backend][0](states, segments, options)
    if options.sinks is not None:
        # A sink takes probability and has no value. Given the output and the sum that include it, a flash kernel's
        # own backward is exact.
        sinks = options.sinks.float()[:, None]
        output, lse = output.mul_(torch.sigmoid(lse - sinks).T[..., None]), torch.logaddexp(lse, sinks)
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op(
    "packing::attention_backward",
    mutates_args=(),
    schema=f"(Tensor outer, Tensor output, Tensor lse, {_INPUTS}) -> Tensor[]",
)
def _backward(outer: Tensor, output: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    """The gradients of the query, key and value, and of the sinks if there are any."""
    backend, states, seed, segments, options = _unpack(inputs)
    if backend in RUN_TWICE:
        autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd_on, torch.enable_grad(), _repeatable(outer.device, seed):
            leaves = [each.detach().requires_grad_() for each in (*states, options.sinks) if each is not None]
            options = replace(options, sinks=None if options.sinks is None else leaves[3])
            gradients = list(torch.autograd.grad(RUN_TWICE[backend](*leaves[:3], segments, options), leaves, outer))
    else:
        gradients = list(_FLASH[backend][1](outer.contiguous(), states, output, lse, segments, options))
        if options.sinks is not None:
            pull = (outer.float() * output).sum(-1).T * torch.exp(options.sinks.float()[:, None] - lse)
            gradients.append(-pull.sum(1).to(options.sinks.dtype))
    return [each.contiguous() for each in gradients]


@contextmanager
def _repeatable(device: torch.device, seed: Tensor | None) -> Iterator[None]:
    """Forward and backward may differ in autocast and in random state, and must compute the same."""
    gpus = [device] if device.type == "cuda" else []
    with torch.autocast(device.type, enabled=False), torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            (torch.cuda if gpus else torch.default_generator).manual_seed(int(seed))
        yield


@_forward.register_fake
def _forward_shapes(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(tokens, heads, value.shape[-1]), query.new_empty(heads, tokens, dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(_outer: Tensor, _output: Tensor, _lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs[:4] if each is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, outer: Tensor, _lse: None) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.packing.attention_backward(outer, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (7 + len(ctx.settings) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_keep)
