"""The custom operator `packing::attention`, inside which the kernels run.

The compiler sees a single node whose boundaries are a tensor, so one graph serves any lengths and any number of
segments. Selective recomputation knows the node by its name, and `plan` reads its arguments to cost it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packing.compat.torch_attention import plain_dispatcher
from packing.model.attention.flash import flash2, flash3, torch_varlen_backward, torch_varlen_forward, widen_value
from packing.model.attention.flash4 import flash4_backward, flash4_forward
from packing.model.attention.flex import flex
from packing.model.attention.kernel_calls import (
    CumulativeLengths,
    KernelCall,
    calls_with_gathered_keys,
    calls_within_segments,
)
from packing.model.attention.kernels import AttentionKernel, AttentionOptions, States
from packing.model.attention.sdpa import sdpa
from packing.model.batch import Segments


@dataclass(frozen=True)
class _FlashPair:
    """A forward that also gives the log-sum-exp, and a backward that takes it."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., States]


_FLASH_PAIRS = {
    "flash4": _FlashPair(flash4_forward, flash4_backward),
    "torch_varlen": _FlashPair(torch_varlen_forward, torch_varlen_backward),
}
# These have only autograd's backward, whose graph cannot leave the operator. So backward runs their forward again.
RUN_TWICE: dict[str, AttentionKernel] = {"flex": flex, "sdpa": sdpa}
# These are operators already. They run inside ours only where keys are gathered, as ours does not keep those keys.
_OWN_OPERATORS: dict[str, AttentionKernel] = {"flash3": flash3, "flash": flash2}
_AUTOGRAD_KERNELS = RUN_TWICE | _OWN_OPERATORS

# The operator's inputs. `attend`, this schema and `_Inputs` must list them in the same order.
_INPUT_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor cu_seqlens, Tensor host_cu_seqlens, "
    "Tensor? key_places, Tensor? cu_seqlens_k, Tensor? host_cu_seqlens_k, "
    "str backend, float? scale, float dropout, int? window, float? softcap, bool causal"
)
_TENSOR_INPUTS = 10  # the first ones


def attend(
    backend: str, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Run the kernel of a back end, as one operator. kernels.py has the shapes."""
    if backend in _OWN_OPERATORS and segments.keys is None:
        return _OWN_OPERATORS[backend](query, key, value, segments, options)
    value_size = value.shape[-1]
    if backend in _FLASH_PAIRS:
        value = widen_value(value, query)
    # With its seed as an input, the operator is a pure function, which may be recomputed.
    seed = torch.randint(1 << 31, (), device="cpu") if options.dropout else None
    keys = segments.keys
    output, _lse = torch.ops.packing.attention(
        query,
        key,
        value,
        options.sinks,
        seed,
        segments.cu_seqlens,
        segments.host_cu_seqlens,
        segments.key_places,
        keys.cu_seqlens if keys else None,
        keys.host_cu_seqlens if keys else None,
        backend,
        options.scale,
        options.dropout,
        options.window,
        options.softcap,
        options.causal,
    )
    return output[..., :value_size] if output.shape[-1] != value_size else output


class _Inputs(NamedTuple):
    """The operator's inputs, by name."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    seed: Tensor | None  # of the dropout
    cu_seqlens: Tensor
    host_cu_seqlens: Tensor
    key_places: Tensor | None  # this and the next two are given together, or not at all
    cu_seqlens_k: Tensor | None
    host_cu_seqlens_k: Tensor | None
    backend: str
    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None
    causal: bool

    @property
    def options(self) -> AttentionOptions:
        return AttentionOptions(self.scale, self.dropout, self.window, self.softcap, self.causal, self.sinks)

    def divide_into_calls(self) -> list[KernelCall]:
        queries = CumulativeLengths(self.cu_seqlens, self.host_cu_seqlens)
        if self.key_places is None or self.cu_seqlens_k is None or self.host_cu_seqlens_k is None:
            return calls_within_segments(queries)
        tokens = len(self.key)
        if self.causal and len(self.key_places) <= tokens:
            # A prefix tree in which nothing is shared lists each token once, and needs no gathering.
            return calls_within_segments(queries)
        keys = CumulativeLengths(self.cu_seqlens_k, self.host_cu_seqlens_k)
        return calls_with_gathered_keys(queries, keys, self.key_places, tokens)

    def states_of(self, call: KernelCall) -> States:
        return self.query[call.tokens], call.select_keys(self.key), call.select_keys(self.value)

    def seed_of(self, call: KernelCall) -> int | None:
        """Return a seed that differs from call to call, and is the same in forward and backward."""
        return None if self.seed is None else int(self.seed) + call.tokens.start


class _Gradients(NamedTuple):
    """The gradients of one kernel call."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None


@torch.library.custom_op("packing::attention", mutates_args=(), schema=f"({_INPUT_SCHEMA}) -> (Tensor, Tensor)")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    inputs = _Inputs(*arguments)
    run_call = _flash_forward if inputs.backend in _FLASH_PAIRS else _autograd_forward
    outputs = []
    lses = []
    for call in inputs.divide_into_calls():
        output, lse = run_call(inputs, call)
        outputs.append(output)
        lses.append(lse)
    return _concatenate(outputs, dim=0), _concatenate(lses, dim=1)


def _flash_forward(inputs: _Inputs, call: KernelCall) -> tuple[Tensor, Tensor]:
    output, lse = _FLASH_PAIRS[inputs.backend].forward(inputs.states_of(call), call.segments, inputs.options)
    if inputs.sinks is None:
        return output, lse
    # A sink takes probability and has no value. Given the output and the log-sum-exp that include it, a flash kernel's
    # own backward is exact.
    sinks = inputs.sinks.float()[:, None]
    left_for_keys = torch.sigmoid(lse - sinks)  # [heads, tokens]
    return output.mul_(left_for_keys.T[..., None]), torch.logaddexp(lse, sinks)


def _autograd_forward(inputs: _Inputs, call: KernelCall) -> tuple[Tensor, Tensor]:
    """Run a kernel that gives no log-sum-exp. Its backward needs none, so zeros take the place."""
    kernel = _AUTOGRAD_KERNELS[inputs.backend]
    query, key, value = inputs.states_of(call)
    # The dispatcher and the dropout are as they will be in backward, so that both passes compute the same.
    with plain_dispatcher(), torch.no_grad(), _seeded_dropout(query.device, inputs.seed_of(call)):
        output = kernel(query, key, value, call.segments, inputs.options)
    tokens, heads, _size = output.shape
    return output, output.new_zeros(heads, tokens, dtype=torch.float32)


@torch.library.custom_op(
    "packing::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_output, Tensor output, Tensor lse, {_INPUT_SCHEMA}) -> Tensor[]",
)
def _backward(grad_output: Tensor, output: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the gradients of the query, key and value, and of the sinks if there are any."""
    inputs = _Inputs(*arguments)
    query_gradients = []
    key_gradient = _KeyGradient(inputs.key)
    value_gradient = _KeyGradient(inputs.value)
    sink_gradients = []
    for call in inputs.divide_into_calls():
        tokens = call.tokens
        if inputs.backend in _FLASH_PAIRS:
            gradients = _flash_backward(inputs, call, grad_output[tokens], output[tokens], lse[:, tokens])
        else:
            gradients = _autograd_backward(inputs, call, grad_output[tokens])
        query_gradients.append(gradients.query)
        key_gradient.add(call, gradients.key)
        value_gradient.add(call, gradients.value)
        if gradients.sinks is not None:
            sink_gradients.append(gradients.sinks)
        del gradients  # frees those of the gathered keys before the next call makes its own
    results = [_concatenate(query_gradients, dim=0), key_gradient.total(), value_gradient.total()]
    if sink_gradients:
        results.append(torch.stack(sink_gradients).sum(0))
    return results


def _flash_backward(inputs: _Inputs, call: KernelCall, grad_output: Tensor, output: Tensor, lse: Tensor) -> _Gradients:
    backward = _FLASH_PAIRS[inputs.backend].backward
    states = inputs.states_of(call)
    gradients = backward(grad_output.contiguous(), states, output, lse.contiguous(), call.segments, inputs.options)
    if inputs.sinks is None:
        return _Gradients(*gradients)
    # A higher sink shrinks a query's output in proportion to the probability that the sink has. Both: [heads, tokens].
    output_slopes = (grad_output.float() * output).sum(-1).T
    sink_probabilities = torch.exp(inputs.sinks.float()[:, None] - lse)
    sink_gradient = -(output_slopes * sink_probabilities).sum(1).to(inputs.sinks.dtype)
    return _Gradients(*gradients, sinks=sink_gradient)


def _autograd_backward(inputs: _Inputs, call: KernelCall, grad_output: Tensor) -> _Gradients:
    """Run the kernel's forward again, and differentiate that."""
    kernel = _AUTOGRAD_KERNELS[inputs.backend]
    states = inputs.states_of(call)
    options = inputs.options
    with plain_dispatcher(), torch.enable_grad(), _seeded_dropout(grad_output.device, inputs.seed_of(call)):
        query, key, value = (tensor.detach().requires_grad_() for tensor in states)
        leaves = [query, key, value]
        if options.sinks is not None:
            sinks = options.sinks.detach().requires_grad_()
            options = replace(options, sinks=sinks)
            leaves.append(sinks)
        output = kernel(query, key, value, call.segments, options)
        return _Gradients(*torch.autograd.grad(output, leaves, grad_output))


class _KeyGradient:
    """Collects the gradient of the keys, or of the values, from the calls."""

    def __init__(self, states: Tensor) -> None:
        self.states = states
        self.parts: list[Tensor] = []  # where the calls have consecutive keys
        self.sum: Tensor | None = None  # where they have gathered keys

    def add(self, call: KernelCall, gradient: Tensor) -> None:
        if call.segments.key_places is None:
            self.parts.append(gradient)
            return
        if self.sum is None:  # a shared key has many gradients, so they are added in float32
            self.sum = self.states.new_zeros(self.states.shape, dtype=torch.float32)
        self.sum.index_add_(0, call.segments.key_places, gradient.float())

    def total(self) -> Tensor:
        if self.sum is None:
            return _concatenate(self.parts, dim=0)
        return self.sum.to(self.states.dtype)


def _concatenate(parts: list[Tensor], dim: int) -> Tensor:
    """Join the calls' results into a contiguous tensor, with no copy where there was only one call."""
    joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return joined.contiguous()


@contextmanager
def _seeded_dropout(device: torch.device, seed: int | None) -> Iterator[None]:
    """Draw the device's random numbers from `seed`, and restore its generator afterwards. None: do nothing."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None and gpus:
            torch.cuda.manual_seed(seed)
        elif seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = _Inputs(*arguments)
    tokens, heads, _size = inputs.query.shape
    output = inputs.query.new_empty(tokens, heads, inputs.value.shape[-1])
    lse = inputs.query.new_empty(heads, tokens, dtype=torch.float32)
    return output, lse


@_backward.register_fake
def _backward_shapes(_grad_output: Tensor, _output: Tensor, _lse: Tensor, *arguments: Any) -> list[Tensor]:
    inputs = _Inputs(*arguments)
    differentiable = (inputs.query, inputs.key, inputs.value, inputs.sinks)
    return [tensor.new_empty(tensor.shape) for tensor in differentiable if tensor is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    attention_output, lse = output
    ctx.save_for_backward(attention_output, lse, *inputs[:_TENSOR_INPUTS])
    ctx.other_inputs = inputs[_TENSOR_INPUTS:]
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor, _grad_lse: None) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.packing.attention_backward(grad_output, *ctx.saved_tensors, *ctx.other_inputs)
    no_gradients = [None] * (len(_Inputs._fields) - len(gradients))  # autograd wants an entry for every input
    return (*gradients, *no_gradients)


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
