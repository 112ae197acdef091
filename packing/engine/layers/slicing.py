"""Running a layer's MLP on a slice of the tokens at a time, forward and backward.

An MLP's activations are most of a layer's. Here only its input is saved, and backward computes each slice again. Of a
mixture, the experts are sliced and the router is not, so its auxiliary loss is the same. Norms that
are not compiled run in slices too.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing.compat.weights import is_stacked_experts
from packing.engine.layers.compiler import Compiler
from packing.engine.settings import EngineSettings
from packing.model.devices import autocast, random_states, replaying_random_states
from packing.model.isolation.regroup import regrouped
from packing.model.weights.experts.forward import experts_of
from packing.model.weights.matmuls import FLOAT8_ALIGNMENT
from packing.model.weights.subclassing import replace_forward

SLICES = 8  # of the largest pass. A dense MLP's backward then takes less memory than attention's.
_LEAST_SLICE_TOKENS = 4  # so that no slice is a single token, which would compile a graph of its own
_MLP_CLASS = re.compile("MLP|FeedForward|FFN", re.IGNORECASE)

_NORM_CLASS = re.compile("(RMS|Layer)Norm$")
_A_TENSOR = object()  # in a tensor's place among a call's arguments

_Method = Callable[..., Any]


@dataclass(frozen=True)
class _Slicing:
    """How one module runs in slices. It is set on the module as `packing_slicing`."""

    most_tokens: int  # in a slice
    multiple: int  # each slice begins at a multiple of this
    call: Callable[..., Any]  # `_call`, perhaps compiled

    def bounds(self, tokens: int) -> list[slice]:
        """Divide the tokens evenly."""
        count = math.ceil(tokens / self.most_tokens)
        starts = sorted({tokens * number // count // self.multiple * self.multiple for number in range(count)})
        return list(map(slice, starts, [*starts[1:], tokens]))


class _NotByToken(Exception):
    """The module's output is not one tensor with a row for each token."""


def slice_mlps(layers: list[nn.Module], settings: EngineSettings, compiler: Compiler | None) -> None:
    """Make the MLPs, experts and norms of these layers run in slices. The model must have passed its checks."""
    most_tokens = max(math.ceil(settings.most_rank_tokens / SLICES), _LEAST_SLICE_TOKENS)
    multiple = FLOAT8_ALIGNMENT if settings.float8 else 1
    dense = _Slicing(most_tokens, multiple, compiler.compile(_call, in_one_graph=False) if compiler else _call)
    eager = _Slicing(most_tokens, multiple, _call)
    module: Any
    for layer in dict.fromkeys(layers):
        for module in _sliceable_modules(layer):
            has_experts = bool(experts_of(module))
            if has_experts and settings.expert_parallel > 1:
                continue  # each call is a collective, and the ranks would make different numbers of them
            if not hasattr(module, "packing_slicing"):
                replace_forward(module, _norm_forward if _is_norm(module) else _forward_in_slices)
            module.packing_slicing = eager if has_experts or _is_norm(module) else dense


def _sliceable_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost MLPs, stacks of experts and norms.

    Such a module is given no boundaries. So if it mixed tokens, the isolation check would have regrouped or refused it.
    """
    if getattr(module, "packing_regrouping", None):
        return
    inner = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]
    if is_stacked_experts(inner) or _is_dense_mlp(module) or _is_norm(module):
        yield module
        return
    for child in module.children():
        yield from _sliceable_modules(child)


def _is_dense_mlp(module: nn.Module) -> bool:
    """Some families give a whole mixture, or a layer with attention, such a name too."""
    if not _MLP_CLASS.search(type(module).__name__) or regrouped(module) or experts_of(module):
        return False
    return not any(isinstance(part, nn.ModuleList) or hasattr(part, "packing_setting") for part in module.modules())


def _is_norm(module: nn.Module) -> bool:
    """One with a weight for each head is left out, since heads and tokens could not be told apart."""
    return bool(_NORM_CLASS.search(type(module).__name__)) and all(weight.ndim == 1 for weight in module.parameters())


def _call(former: _Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return former(module, *args, **kwargs)


def _norm_forward(former: _Method, norm: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a norm in slices, where no compiler fuses away its float32 copies of the whole input."""
    if torch.compiler.is_compiling():
        return former(norm, *args, **kwargs)
    return _forward_in_slices(former, norm, *args, **kwargs)


@torch.compiler.disable  # in one graph, the compiler would keep all slices at once
def _forward_in_slices(former: _Method, module: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    is_training = torch.is_grad_enabled()
    if not _has_rows_of_tokens(module, inputs) or (is_training and not inputs[0].requires_grad):
        return former(module, *args, **kwargs)
    slicing: _Slicing = module.packing_slicing
    sizes = inputs[0].shape[:-1]
    sliced = _SlicedCall(
        function=functools.partial(slicing.call if is_training else _call, former, module),
        args=tuple(map(_without_tensor, args)),
        kwargs={name: _without_tensor(value) for name, value in kwargs.items()},
        dim=sizes.index(max(sizes)),
        slices=slicing.bounds(max(sizes)),
    )
    try:
        if not is_training:
            return sliced.forward(inputs)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return _InSlices.apply(sliced, [_SaveInputs.apply(*inputs)], *inputs, *weights)
    except _NotByToken:
        return former(module, *args, **kwargs)


def _has_rows_of_tokens(module: nn.Module, inputs: list[Tensor]) -> bool:
    """Whether the inputs differ only in their last dimension, their width."""
    if not inputs or inputs[0].ndim < 2 or not inputs[0].numel():
        return False
    if len(inputs) == 1 and experts_of(module):
        return False  # with no routing beside them, the rows are laid out by expert, as Llama 4's are
    return all(tensor.shape[:-1] == inputs[0].shape[:-1] for tensor in inputs)


def _without_tensor(value: Any) -> Any:
    return _A_TENSOR if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class _SlicedCall:
    """One call of a module. It lives until backward, so it holds none of the call's tensors."""

    function: Callable[[tuple[Any, ...], dict[str, Any]], Any]  # of the arguments and the keywords
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dim: int  # the tokens', in each input and in the output
    slices: list[slice]

    def forward(self, inputs: list[Tensor]) -> Tensor:
        output = None
        for tokens in self.slices:
            parts = self._copy_slices(inputs, tokens)
            result = self._run(parts)
            if not isinstance(result, Tensor) or result.shape[:-1] != parts[0].shape[:-1]:
                raise _NotByToken
            if output is None:
                output = result.new_empty(*inputs[0].shape[:-1], result.shape[-1])
            self._slice(output, tokens).copy_(result.detach())
        assert output is not None
        return output

    def backward(
        self, inputs: list[Tensor], weights: list[Tensor], output_gradient: Tensor, dtype: torch.dtype
    ) -> list[Tensor | None]:
        """Run each slice forward in `dtype`, and backward. Return the inputs' gradients, and then the weights'."""
        input_gradients = [torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in inputs]
        wanted = [gradient for gradient in input_gradients if gradient is not None]
        weight_sums: list[Tensor | None] = [None] * len(weights)  # in float32, whatever the weights are in
        for tokens in self.slices:
            parts = self._copy_slices(inputs, tokens)
            with torch.enable_grad(), autocast(output_gradient.device, dtype):
                result = self._run(parts)
            sources = [part for part in parts if part.requires_grad] + weights
            gradients = torch.autograd.grad(result, sources, self._slice(output_gradient, tokens), allow_unused=True)
            for whole, gradient in zip(wanted, gradients, strict=False):
                if gradient is not None:
                    self._slice(whole, tokens).copy_(gradient)
            weight_sums = list(map(_add_in_float32, weight_sums, gradients[len(wanted) :]))
            del result, gradients  # before the next slice makes its own
        return input_gradients + weight_sums

    def _run(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        args = tuple(next(remaining) if value is _A_TENSOR else value for value in self.args)
        kwargs = {name: next(remaining) if value is _A_TENSOR else value for name, value in self.kwargs.items()}
        return self.function(args, kwargs)

    def _slice(self, tensor: Tensor, tokens: slice) -> Tensor:
        return tensor.narrow(self.dim, tokens.start, tokens.stop - tokens.start)

    def _copy_slices(self, inputs: list[Tensor], tokens: slice) -> list[Tensor]:
        """A view would make a compiled graph depend on its offset."""
        copies = []
        for tensor in inputs:
            copy = self._slice(tensor.detach(), tokens).clone(memory_format=torch.contiguous_format)
            copies.append(copy.requires_grad_(tensor.requires_grad))
        return copies


def _add_in_float32(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return total
    return gradient.to(torch.float32, copy=True) if total is None else total.add_(gradient)


class _SaveInputs(torch.autograd.Function):
    """Saves its inputs, for whoever holds its output. It has no backward pass.

    A checkpoint stops recomputing at the last tensor that is saved. An autograd function saves only after its forward
    pass, so if `_InSlices` saved for itself, the layer's recomputation would run the whole MLP for nothing.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(0)


class _InSlices(torch.autograd.Function):
    """A `_SlicedCall`. Each weight gets one gradient for all slices, as DDP and FSDP expect."""

    @staticmethod
    def forward(ctx: Any, sliced: _SlicedCall, saver: list[Any], *inputs_and_weights: Tensor) -> Tensor:
        """`saver` holds the output of `_SaveInputs`. In a list, autograd does not see it."""
        count = len(saver[0].grad_fn.needs_input_grad)
        device = inputs_and_weights[0].device
        has_autocast = torch.is_autocast_enabled(device.type)
        ctx.sliced = sliced
        ctx.saver = saver
        ctx.weights = list(inputs_and_weights[count:])
        ctx.dtype = torch.get_autocast_dtype(device.type) if has_autocast else torch.float32
        ctx.random_states = random_states(device)
        # With gradients on, this is the very code that backward runs, and so draws the same dropout. Nothing is saved.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_forget, _forget):
            return sliced.forward(list(inputs_and_weights[:count]))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        device = output_gradient.device
        inputs = list(ctx.saver[0].grad_fn.saved_tensors)
        ctx.saver.clear()
        with replaying_random_states(device, ctx.random_states):
            gradients = ctx.sliced.backward(inputs, ctx.weights, output_gradient, ctx.dtype)
        return None, None, *gradients


def _forget(_saved: Any) -> Any:
    return None
