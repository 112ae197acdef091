"""The one attention function that transformers calls, and the custom operator `packing::attention` beneath it.

The compiler sees a single node whose boundaries are a tensor, so one graph serves any lengths and any number of
segments. Selective recomputation knows the node by its name, and `plan` costs it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface

from packing.core.errors import PackingError
from packing.core.tokens import WEIGHTS
from packing.model.attention.flash4 import flash4_backward, flash4_forward
from packing.model.attention.kernel_calls import Boundaries, KernelCall, calls_with_gathered_keys, calls_within_segments
from packing.model.attention.kernels import (
    Options,
    States,
    flash2,
    flash3,
    flex,
    sdpa,
    torch_backward,
    torch_forward,
    widened,
)
from packing.model.packed import Segments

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


@dataclass(frozen=True)
class _Inputs:
    """The operator's arguments."""

    backend: str
    query: Tensor
    key: Tensor
    value: Tensor
    seed: Tensor | None
    options: Options
    calls: list[KernelCall]

    @classmethod
    def unpack(cls, inputs: tuple[Any, ...]) -> "_Inputs":
        query, key, value, sinks, seed, cu_seqlens, host_cu_seqlens, key_places, *key_bounds = inputs[:_TENSORS]
        backend, *settings = inputs[_TENSORS:]
        options = replace(Options(*settings), sinks=sinks)
        queries = Boundaries(cu_seqlens, host_cu_seqlens)
        # A prefix tree in which nothing is shared lists each token once, and needs no gathering.
        if key_places is not None and (len(key_places) > len(key) or not options.causal):
            calls = calls_with_gathered_keys(queries, Boundaries(*key_bounds), key_places, len(key))
        else:
            calls = calls_within_segments(queries)
        return cls(backend, query, key, value, seed, options, calls)

    def states_of(self, call: KernelCall) -> States:
        return self.query[call.tokens], call.keys_of(self.key), call.keys_of(self.value)

    def seed_of(self, call: KernelCall) -> int | None:
        return None if self.seed is None else int(self.seed) + call.tokens.start


@torch.library.custom_op("packing::attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    inputs = _Inputs.unpack(arguments)
    outputs, sums = zip(*(_forward_call(inputs, call) for call in inputs.calls), strict=True)
    return _joined(outputs, dim=0), _joined(sums, dim=1)


def _forward_call(inputs: _Inputs, call: KernelCall) -> tuple[Tensor, Tensor]:
    states = inputs.states_of(call)
    options = inputs.options
    if inputs.backend not in _FLASH:
        with _as_outside_an_operator(), torch.no_grad(), _repeatable(inputs.query.device, inputs.seed_of(call)):
            output = (RUN_TWICE | OPERATORS)[inputs.backend](*states, call.segments, options)
        return output, output.new_zeros(output.shape[1], len(output), dtype=torch.float32)
    output, lse = _FLASH[inputs.backend][0](states, call.segments, options)
    if options.sinks is None:
        return output, lse
    # A sink takes probability and has no value. Given the output and the sum that include it, a flash kernel's own
    # backward is exact.
    sinks = options.sinks.float()[:, None]
    return output.mul_(torch.sigmoid(lse - sinks).T[..., None]), torch.logaddexp(lse, sinks)


@torch.library.custom_op(
    "packing::attention_backward",
    mutates_args=(),
    schema=f"(Tensor outer, Tensor output, Tensor lse, {_INPUTS}) -> Tensor[]",
)
def _backward(outer: Tensor, output: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the query, key and value, and of the sinks if there are any."""
    inputs = _Inputs.unpack(arguments)
    d_query: list[Tensor] = []
    d_key = _KeyGradient(inputs.key)
    d_value = _KeyGradient(inputs.value)
    d_sinks: list[Tensor] = []
    for call in inputs.calls:
        gradients = _backward_call(inputs, call, outer[call.tokens], output[call.tokens], lse[:, call.tokens])
        d_query.append(gradients[0])
        d_key.add(call, gradients[1])
        d_value.add(call, gradients[2])
        d_sinks += gradients[3:]
        del gradients  # before the next call makes its own
    of_states = [_joined(d_query, dim=0), d_key.total(), d_value.total()]
    return [*of_states, torch.stack(d_sinks).sum(0)] if d_sinks else of_states


def _backward_call(inputs: _Inputs, call: KernelCall, outer: Tensor, output: Tensor, lse: Tensor) -> list[Tensor]:
    states = inputs.states_of(call)
    options = inputs.options
    if inputs.backend not in _FLASH:
        with _as_outside_an_operator(), torch.enable_grad(), _repeatable(outer.device, inputs.seed_of(call)):
            leaves = [each.detach().requires_grad_() for each in (*states, options.sinks) if each is not None]
            options = replace(options, sinks=None if options.sinks is None else leaves[3])
            again = (RUN_TWICE | OPERATORS)[inputs.backend](*leaves[:3], call.segments, options)
            return list(torch.autograd.grad(again, leaves, outer))
    backward = _FLASH[inputs.backend][1]
    gradients = list(backward(outer.contiguous(), states, output, lse.contiguous(), call.segments, options))
    if options.sinks is not None:
        pull = (outer.float() * output).sum(-1).T * torch.exp(options.sinks.float()[:, None] - lse)
        gradients.append(-pull.sum(1).to(options.sinks.dtype))
    return gradients


class _KeyGradient:
    """Collects the gradient of the keys, or of the values, from the calls."""

    def __init__(self, states: Tensor) -> None:
        self.states = states
        self.parts: list[Tensor] = []
        self.sum: Tensor | None = None

    def add(self, call: KernelCall, gradient: Tensor) -> None:
        if call.segments.key_places is None:
            self.parts.append(gradient)
            return
        if self.sum is None:  # a shared key has many gradients, so they are added in float32
            self.sum = self.states.new_zeros(self.states.shape, dtype=torch.float32)
        self.sum.index_add_(0, call.segments.key_places, gradient.float())

    def total(self) -> Tensor:
        return _joined(self.parts, dim=0) if self.sum is None else self.sum.to(self.states.dtype)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Contiguous, and with no copy where there was only one call."""
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)).contiguous()


@contextmanager
def _as_outside_an_operator() -> Iterator[None]:
    """Put torch's dispatcher in its plain state, with autocast off, so that forward and backward compute the same.

    Inside an operator autograd is switched off. Under a dispatch mode, as in a compiled graph's first call and in
    selective recomputation, so are `vmap` and `torch.compile`, and FlexAttention needs both.
    """
    keys, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    included = key_set(keys.BackendSelect) | key_set(keys.ADInplaceOrView)
    excluded = key_set(keys.AutocastCPU) | key_set(keys.AutocastCUDA)
    with _disable_current_modes(), torch._C._ForceDispatchKeyGuard(included, excluded):
        yield


@contextmanager
def _repeatable(device: torch.device, seed: int | None) -> Iterator[None]:
    """Draw the same dropout in forward and backward."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            (torch.cuda if gpus else torch.default_generator).manual_seed(seed)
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
