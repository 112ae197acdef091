"""The custom operator `packing::attention`, inside which the kernels run.

The compiler sees a single node whose boundaries are a tensor, so one graph serves any lengths and any number of
segments. Selective recomputation knows the node by its name, and `plan` reads its arguments to cost it.

The flash kernels and `torch_varlen` give a log-sum-exp. So they can merge a prefix tree's stems, and their backward
starts from the saved output. With gathered keys, `sdpa` on a CPU does the same, unless the layer has soft-capping, a
narrower value or a window shorter than a document. All other cases take no stems, and repeat the forward pass in
backward. Gathered keys are never kept for backward.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packing.compat.torch_attention import plain_dispatcher
from packing.model.attention import flash
from packing.model.attention.cpu_flash import cpu_flash_backward, cpu_flash_forward
from packing.model.attention.flash4 import flash4_backward, flash4_forward
from packing.model.attention.flex import flex
from packing.model.attention.kernel_calls import KernelCall, StemCall, calls_with_gathered_keys, calls_within_segments
from packing.model.attention.kernels import AttentionKernel, AttentionOptions, States, merge_by_lse
from packing.model.attention.sdpa import sdpa
from packing.model.batch import Segments


@dataclass(frozen=True)
class _FlashPair:
    """A forward that also gives the log-sum-exp, and a backward that takes it.

    Given the output and the log-sum-exp of all that a query sees, the backward is exact for any part of its keys.
    """

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., States]


_FLASH_PAIRS = {
    "flash4": _FlashPair(flash4_forward, flash4_backward),
    "flash3": _FlashPair(flash.flash3_forward, flash.flash3_backward),
    "flash": _FlashPair(flash.flash2_forward, flash.flash2_backward),
    "torch_varlen": _FlashPair(flash.torch_varlen_forward, flash.torch_varlen_backward),
}
_CPU_PAIR = _FlashPair(cpu_flash_forward, cpu_flash_backward)  # it serves sdpa where keys are gathered
# These have only autograd's backward, whose graph cannot leave the operator. So backward runs their forward again.
RUN_TWICE: dict[str, AttentionKernel] = {"flex": flex, "sdpa": sdpa}
# These are operators already. Ours takes their place only where keys are gathered, as ours does not keep those keys.
OWN_OPERATORS: dict[str, AttentionKernel] = {"flash3": flash.flash3, "flash": flash.flash2}
_AUTOGRAD_KERNELS = RUN_TWICE | OWN_OPERATORS

# The operator's inputs. `attend`, this schema and `_Inputs` must list them in the same order.
_INPUT_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, Tensor cu_seqlens, Tensor host_cu_seqlens, "
    "Tensor? key_places, Tensor? host_cu_seqlens_k, "
    "str backend, float? scale, float dropout, int? window, float? softcap, bool causal"
)
_TENSOR_INPUTS = 9  # the first ones


def attend(
    backend: str, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Run the kernel of a back end, as one operator. kernels.py has the shapes."""
    if backend in OWN_OPERATORS and segments.keys is None:
        return OWN_OPERATORS[backend](query, key, value, segments, options)
    value_size = value.shape[-1]
    if backend in _FLASH_PAIRS:
        value = flash.widen_value(value, query)
    # With its seed as an input, the operator is a pure function, which may be recomputed.
    seed = torch.randint(1 << 31, (), device="cpu") if options.dropout else None
    keys = segments.keys
    output = torch.ops.packing.differentiable_attention(
        query,
        key,
        value,
        options.sinks,
        seed,
        segments.cu_seqlens,
        segments.host_cu_seqlens,
        segments.key_places,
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
    key_places: Tensor | None  # this and the next are given together, or not at all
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

    def flash_pair(self) -> _FlashPair | None:
        """Return the kernels that give and take a log-sum-exp, or None if only autograd can differentiate this."""
        if self.dropout:
            return None
        if self.backend != "sdpa":
            return _FLASH_PAIRS.get(self.backend)
        if self.host_cu_seqlens_k is None or self.query.device.type != "cpu":
            return None
        has_window = self.window is not None and self.window < int(self.host_cu_seqlens_k.diff().max())
        if has_window or self.softcap is not None or self.value.shape[-1] != self.query.shape[-1]:
            return None
        return _CPU_PAIR

    def divide_into_calls(self, can_merge: bool) -> tuple[list[KernelCall], list[StemCall]]:
        """Return the calls that have each query once, and with `can_merge` any whose results are merged into those."""
        tokens = self.key.shape[0]
        # A prefix tree in which nothing is shared lists each token once, and needs no gathering.
        if (
            self.key_places is None
            or self.host_cu_seqlens_k is None
            or (self.causal and self.key_places.shape[0] <= tokens)
        ):
            return calls_within_segments(self.cu_seqlens, self.host_cu_seqlens), []
        is_tree = self.causal  # the others are image blocks
        return calls_with_gathered_keys(
            self.host_cu_seqlens,
            self.host_cu_seqlens_k,
            self.key_places,
            tokens,
            window=self.window,
            query_cost=self.query.shape[1] / self.key.shape[1] if can_merge and is_tree else None,
        )

    def states_of(self, call: KernelCall) -> States:
        return call.select_tokens(self.query), call.select_keys(self.key), call.select_keys(self.value)

    def stem_states_of(self, call: StemCall) -> States:
        return self.query.index_select(0, call.queries), call.select_keys(self.key), call.select_keys(self.value)

    @property
    def stem_options(self) -> AttentionOptions:
        return AttentionOptions(scale=self.scale, softcap=self.softcap, causal=False)

    def seed_of(self, call: KernelCall) -> int | None:
        """Return a seed that differs from call to call, and is the same in forward and backward."""
        return None if self.seed is None else int(self.seed) + call.tokens.start


class _Gradients(NamedTuple):
    """The gradients of one kernel call."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    inputs = _Inputs(*arguments)
    pair = inputs.flash_pair()
    calls, stem_calls = inputs.divide_into_calls(can_merge=pair is not None)
    if pair is None:
        return _join([_autograd_forward(inputs, call) for call in calls])

    output, lse = _join([pair.forward(inputs.states_of(call), call.segments, inputs.options) for call in calls])
    for stem_call in stem_calls:
        _merge_stems(pair, inputs, stem_call, output, lse)
    if inputs.sinks is None:
        return output, lse
    # A sink is one more key, which takes probability and has no value.
    sinks = inputs.sinks.float()[:, None]
    left_for_keys = torch.sigmoid(lse - sinks)  # [heads, tokens]
    return output.mul_(left_for_keys.T[..., None]), torch.logaddexp(lse, sinks)


def _join(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the outputs and the log-sum-exps of consecutive calls."""
    outputs, lses = zip(*results, strict=True)
    return _concatenate(outputs, dim=0), _concatenate(lses, dim=1)


def _merge_stems(pair: _FlashPair, inputs: _Inputs, call: StemCall, output: Tensor, lse: Tensor) -> None:
    """Attend to some stems, and merge the result into the tails' `output` and `lse`, in place."""
    on_stems = pair.forward(inputs.stem_states_of(call), call.segments, inputs.stem_options)
    on_tails = (output.index_select(0, call.queries), lse.index_select(1, call.queries))
    merged_output, merged_lse = merge_by_lse(on_stems, on_tails)
    output.index_copy_(0, call.queries, merged_output)
    lse.index_copy_(1, call.queries, merged_lse)


def _autograd_forward(inputs: _Inputs, call: KernelCall) -> tuple[Tensor, Tensor]:
    """Run a kernel that gives no log-sum-exp. Its backward needs none, so zeros take the place."""
    kernel = _AUTOGRAD_KERNELS[inputs.backend]
    query, key, value = inputs.states_of(call)
    # The dispatcher and the dropout are as they will be in backward, so that both passes compute the same.
    with plain_dispatcher(), torch.no_grad(), _seeded_dropout(query.device, inputs.seed_of(call)):
        output = kernel(query, key, value, call.segments, inputs.options)
    tokens, heads, _size = output.shape
    return output, output.new_zeros(heads, tokens, dtype=torch.float32)


def _backward(grad_output: Tensor, output: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the gradients of the query, key and value, and of the sinks if there are any."""
    inputs = _Inputs(*arguments)
    pair = inputs.flash_pair()
    calls, stem_calls = inputs.divide_into_calls(can_merge=pair is not None)
    query_gradients = []
    key_gradient = _KeyGradient(inputs.key)
    value_gradient = _KeyGradient(inputs.value)
    sink_gradients = []
    for call in calls:
        call_grad_output = call.select_tokens(grad_output)
        if pair:
            call_lse = call.select_tokens(lse, dim=1)
            gradients = _flash_backward(pair, inputs, call, call_grad_output, call.select_tokens(output), call_lse)
        else:
            gradients = _autograd_backward(inputs, call, call_grad_output)
        query_gradients.append(gradients.query)
        key_gradient.add(call.segments.key_places, gradients.key)
        value_gradient.add(call.segments.key_places, gradients.value)
        if gradients.sinks is not None:
            sink_gradients.append(gradients.sinks)
        del gradients  # frees those of the gathered keys before the next call makes its own
    query_gradient = _concatenate(query_gradients, dim=0)
    del query_gradients

    for stem_call in stem_calls:
        assert pair is not None
        gradients = _stem_backward(pair, inputs, stem_call, grad_output, output, lse)
        query_gradient.index_add_(0, stem_call.queries, gradients.query)
        key_gradient.add(stem_call.segments.key_places, gradients.key)
        value_gradient.add(stem_call.segments.key_places, gradients.value)
        del gradients

    results = [query_gradient, key_gradient.total(), value_gradient.total()]
    if sink_gradients:
        results.append(torch.stack(sink_gradients).sum(0))
    return results


def _flash_backward(
    pair: _FlashPair, inputs: _Inputs, call: KernelCall, grad_output: Tensor, output: Tensor, lse: Tensor
) -> _Gradients:
    states = inputs.states_of(call)
    gradients = pair.backward(grad_output.contiguous(), states, output, lse.contiguous(), call.segments, inputs.options)
    if inputs.sinks is None:
        return _Gradients(*gradients)
    # A higher sink shrinks a query's output in proportion to the probability that the sink has. Both: [heads, tokens].
    output_slopes = (grad_output.float() * output).sum(-1).T
    sink_probabilities = torch.exp(inputs.sinks.float()[:, None] - lse)
    sink_gradient = -(output_slopes * sink_probabilities).sum(1).to(inputs.sinks.dtype)
    return _Gradients(*gradients, sinks=sink_gradient)


def _stem_backward(
    pair: _FlashPair, inputs: _Inputs, call: StemCall, grad_output: Tensor, output: Tensor, lse: Tensor
) -> _Gradients:
    """Differentiate attention to some stems. The last three arguments are those of the whole micro-batch."""
    gradients = pair.backward(
        grad_output.index_select(0, call.queries),
        inputs.stem_states_of(call),
        output.index_select(0, call.queries),
        lse.index_select(1, call.queries),
        call.segments,
        inputs.stem_options,
    )
    return _Gradients(*gradients)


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

    def add(self, key_places: Tensor | None, gradient: Tensor) -> None:
        if key_places is None:
            self.parts.append(gradient)
            return
        if self.sum is None:  # a shared key has many gradients, so they are added in float32
            self.sum = self.states.new_zeros(self.states.shape, dtype=torch.float32)
        self.sum.index_add_(0, key_places, gradient.float())

    def total(self) -> Tensor:
        if self.sum is None:
            return _concatenate(self.parts, dim=0)
        return self.sum.to(self.states.dtype)


def _concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Join the calls' results into a contiguous tensor, with no copy where there was only one call."""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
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


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = _Inputs(*arguments)
    tokens, heads, _size = inputs.query.shape
    output = inputs.query.new_empty(tokens, heads, inputs.value.shape[-1])
    lse = inputs.query.new_empty(heads, tokens, dtype=torch.float32)
    return output, lse


def _backward_shapes(_grad_output: Tensor, _output: Tensor, _lse: Tensor, *arguments: Any) -> list[Tensor]:
    inputs = _Inputs(*arguments)
    differentiable = (inputs.query, inputs.key, inputs.value, inputs.sinks)
    return [tensor.new_empty(tensor.shape) for tensor in differentiable if tensor is not None]


class _Attention(torch.autograd.Function):
    """Joins the forward operator to the backward one. It returns the output alone."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output, lse = torch.ops.packing.attention.default(*inputs)
        ctx.save_for_backward(output, lse, *inputs[:_TENSOR_INPUTS])
        ctx.other_inputs = inputs[_TENSOR_INPUTS:]
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.packing.attention_backward.default(grad_output, *ctx.saved_tensors, *ctx.other_inputs)
        no_gradients = [None] * (len(_Inputs._fields) - len(gradients))  # autograd wants an entry for every input
        return (*gradients, *no_gradients)


def _define_kernel_operator(name: str, schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """Define an operator that autograd passes by, so that a compiled graph's call goes straight to `kernel`.

    `torch.library.custom_op` would put five Python functions and a second dispatch before it, in every layer.
    """
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"packing::{name}", shapes, lib=_LIBRARY)


_LIBRARY = torch.library.Library("packing", "FRAGMENT")
_define_kernel_operator("attention", f"({_INPUT_SCHEMA}) -> (Tensor, Tensor)", _forward, _forward_shapes)
_define_kernel_operator(
    "attention_backward",
    f"(Tensor grad_output, Tensor output, Tensor lse, {_INPUT_SCHEMA}) -> Tensor[]",
    _backward,
    _backward_shapes,
)
# The compiler takes this one apart into the two above. A graph that called `_Attention` itself would not be cached.
_LIBRARY.define(f"differentiable_attention({_INPUT_SCHEMA}) -> Tensor")
_LIBRARY.impl("differentiable_attention", _Attention.apply, "CompositeImplicitAutograd")
