"""The one attention function that transformers calls, and the custom operator `packing::attention` beneath it.

The compiler sees a single node whose boundaries are a tensor, so one graph serves any lengths and any number of
segments. Selective recomputation knows the node by its name, and `plan` costs it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from transformers import AttentionInterface

from packing.errors import PackingError
from packing.model.kernels import (
    Options,
    States,
    flash2,
    flash3,
    flash4_backward,
    flash4_forward,
    flex,
    sdpa,
    torch_backward,
    torch_forward,
    widened,
)
from packing.model.packed import Segments
from packing.tokens import WEIGHTS

# transformers treats a name that holds "flash", "sdpa" or "/" specially. No mask function is registered
# under this one, so transformers builds no mask.
NAME = "packing_varlen"
# A forward that also gives the log-sum-exp, and a backward that takes it.
_FLASH = {
    "flash4": (flash4_forward, flash4_backward),
    "torch_varlen": (torch_forward, torch_backward),
}
# These have only autograd's backward, whose graph cannot leave the operator. So backward runs them again.
RUN_TWICE: dict[str, Callable[..., Tensor]] = {"flex": flex, "sdpa": sdpa}
# These are operators already. Only shared prefixes take them inside ours, which does not keep the gathered keys.
OPERATORS: dict[str, Callable[..., Tensor]] = {"flash3": flash3, "flash": flash2}
_TENSORS = 10  # among the operator's inputs


NO_BOUNDARIES = (
    "The layers were not given the segments' boundaries. Pass the whole batch to the model; "
    "to generate, call model.set_attn_implementation('sdpa') first."
)
# Tensors that models hand to every attention function, and that none has a use for on a pack.
_HARMLESS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "seq_idx", "cu_seq_lens_q"}
_HARMLESS |= {"cu_seq_lens_k", "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", WEIGHTS}


class NotVarlen(PackingError):
    """An attention module asks for what no varlen kernel does."""

    module: nn.Module


@dataclass(eq=False)
class Carrier:
    """Holds the boundaries while a model runs that does not pass them on as a keyword."""

    config: Any  # the decoder's
    segments: Segments | None = None
    inside: bool = False  # a module is running on a group of rows


@dataclass(frozen=True)
class LayerSetting:
    """Set on each attention module as `packing_setting`."""

    backend: str
    window: int | None
    carrier: Carrier | None = None
    both_ways: bool = False  # an image's tokens see each other so


def unknown_tensors(keywords: dict[str, Any]) -> list[str]:
    """Such as the keys that an indexer has chosen. Left out, sparse attention would turn dense."""
    return [key for key, each in keywords.items() if isinstance(each, Tensor) and key not in {*_HARMLESS, "s_aux"}]


def varlen_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, kv_heads, tokens, size]
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    segments: Segments | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    setting: Any = getattr(module, "packing_setting", None)
    if setting and setting.carrier:
        segments = setting.carrier.segments
    if segments is None:
        raise PackingError(NO_BOUNDARIES)
    if unknown := unknown_tensors(others) + ["a mask or bias of its own"] * (attention_mask is not None):
        error = NotVarlen(
            f"{type(module).__name__} gives its attention {unknown[0]}, which varlen kernels cannot apply."
        )
        error.module = module
        raise error
    device = query.device.type
    # Rotary embeddings and norms leave float32 behind under autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    options = Options(scaling, dropout, setting.window, softcap, sinks=s_aux)
    kernel = KERNELS[setting.backend]
    kernel = functools.partial(with_blocks, kernel) if setting.both_ways and segments.blocks else kernel
    attend = functools.partial(across_ranks, kernel) if segments.group else kernel
    return attend(query, key, value, segments, options)[None], None


AttentionInterface.register(NAME, varlen_attention)


def with_blocks(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options
) -> Tensor:
    """No flash kernel takes such a mask, but each takes both of its halves."""
    blocks: Any = segments.blocks
    again = kernel(query.index_select(0, blocks.queries), key, value, blocks.segments, replace(options, causal=False))
    return torch.cat([kernel(query, key, value, segments, options), again]).index_select(0, blocks.outputs)


def attend(backend: str, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    if backend in OPERATORS and segments.keys is None:
        return OPERATORS[backend](query, key, value, segments, options)
    states = (query, key, widened(value, query) if backend in _FLASH else value)
    # With its seed as an input, the operator is a pure function, which may be recomputed.
    seed = torch.randint(1 << 31, (), device="cpu") if options.dropout else None
    keys = (segments.keys.cu_seqlens, segments.keys.host_cu_seqlens) if segments.keys else (None, None)
    tensors = (options.sinks, seed, segments.cu_seqlens, segments.host_cu_seqlens, segments.key_places, *keys)
    settings = (backend, options.scale, options.dropout, options.window, options.softcap, options.causal)
    output, _ = torch.ops.packing.attention(*states, *tensors, *settings)
    return output[..., : value.shape[-1]] if output.shape[-1] != value.shape[-1] else output


KERNELS: dict[str, Callable[..., torch.Tensor]] = {  # fastest first
    name: functools.partial(attend, name) for name in ("flash4", "flash3", "flash", "torch_varlen", "flex", "sdpa")
}

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor cu_seqlens, Tensor host_cu_seqlens, "
    "Tensor? key_places, Tensor? cu_seqlens_k, Tensor? host_cu_seqlens_k, "
    "str backend, float? scale, float dropout, int? window, float? softcap, bool causal"
)


def _unpack(inputs: tuple[Any, ...]) -> tuple[str, States, Tensor | None, Segments, Options]:
    """With the keys and values of each branch gathered."""

    def bounded(on_device: Tensor, on_host: Tensor, **more: Any) -> Segments:
        return Segments(on_device, on_host, max(int(on_host.diff().max()), 2), **more)

    query, key, value, sinks, seed, cu_seqlens, host_cu_seqlens, places, *key_bounds = inputs[:_TENSORS]
    (backend, *settings), keys = inputs[_TENSORS:], {}
    options = replace(Options(*settings), sinks=sinks)
    if places is not None and (len(places) > len(key) or not options.causal):
        key, value = key.index_select(0, places), value.index_select(0, places)
        keys = {"key_places": places, "keys": bounded(*key_bounds)}
    segments = bounded(cu_seqlens, host_cu_seqlens, **keys)
    return backend, (query, key, value), seed, segments, options


@torch.library.custom_op("packing::attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    backend, states, seed, segments, options = _unpack(inputs)
    query = states[0]
    if backend not in _FLASH:
        with torch.no_grad(), _repeatable(query.device, seed):
            output = (RUN_TWICE | OPERATORS)[backend](*states, segments, options)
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
    if backend not in _FLASH:
        autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd_on, torch.enable_grad(), _repeatable(outer.device, seed):
            leaves = [each.detach().requires_grad_() for each in (*states, options.sinks) if each is not None]
            options = replace(options, sinks=None if options.sinks is None else leaves[3])
            again = (RUN_TWICE | OPERATORS)[backend](*leaves[:3], segments, options)
            gradients = list(torch.autograd.grad(again, leaves, outer))
    else:
        gradients = list(_FLASH[backend][1](outer.contiguous(), states, output, lse, segments, options))
        if options.sinks is not None:
            pull = (outer.float() * output).sum(-1).T * torch.exp(options.sinks.float()[:, None] - lse)
            gradients.append(-pull.sum(1).to(options.sinks.dtype))
    if segments.key_places is not None:
        for index in (1, 2):  # a shared key has many, so they are added in float32
            sums = torch.zeros(inputs[index].shape, dtype=torch.float32, device=outer.device)
            gradients[index] = sums.index_add_(0, segments.key_places, gradients[index].float()).to(inputs[index].dtype)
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
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, outer: Tensor, _lse: None) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.packing.attention_backward(outer, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (_TENSORS + len(ctx.settings) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_keep)


def across_ranks(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options
) -> Tensor:
    """Sequence parallelism, Ulysses style: a rank has a slice of the tokens, and for attention a slice of the heads.

    `query` is [this rank's tokens, heads, size], and `segments` covers the tokens of the whole group."""
    group, heads, kv_heads = segments.group, query.shape[1], key.shape[1]
    ranks = group.size()
    # Key-value heads are repeated until they divide by the ranks. If the query heads do not, idle ones are added.
    idle = -heads % ranks
    times = heads // kv_heads if idle else ranks // math.gcd(ranks, kv_heads)
    key, value = (each.repeat_interleave(times, dim=1) if times > 1 else each for each in (key, value))
    query, key, value = (
        _to_heads(F.pad(each, (0, 0, 0, idle)) if idle else each, group) for each in (query, key, value)
    )
    if options.sinks is not None:
        options = replace(options, sinks=F.pad(options.sinks, (0, idle)).chunk(ranks)[group.rank()])
    output = kernel(query, key, value, segments, options)
    return _exchange(output.unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)[:, :heads]


def _to_heads(states: Tensor, group: Any) -> Tensor:
    """[tokens / ranks, heads, size] → [tokens, heads / ranks, size]"""
    return _exchange(states.unflatten(1, (group.size(), -1)).transpose(0, 1), group).flatten(0, 1)


def _exchange(parts: Tensor, group: Any) -> Tensor:
    """Sends slice i of the first dimension to rank i. A functional collective, so that it can be compiled."""
    return wait_tensor(all_to_all_single_autograd(parts.contiguous(), None, None, group))
