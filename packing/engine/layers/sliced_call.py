"""Calling a function a slice of the tokens at a time. Only its inputs are saved: backward computes each slice again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packing.model.devices import autocast, random_states, replaying_random_states

_A_TENSOR = object()  # in a tensor's place among a call's arguments

_Function = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # of the arguments and the keywords


class NotByToken(Exception):
    """The function's output is not one tensor with a row for each token."""


def call_in_slices(
    function: _Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    weights: list[Tensor],
    dim: int,
    slices: list[slice],
) -> Tensor:
    """Return `function(args, kwargs)`. `weights` are all that it trains.

    Every tensor among the arguments has the tokens in dimension `dim`, and so has the output.
    """
    inputs = tensors_among(args, kwargs)
    sliced = _SlicedCall(
        function=function,
        args=tuple(map(_without_tensor, args)),
        kwargs={name: _without_tensor(value) for name, value in kwargs.items()},
        dim=dim,
        slices=slices,
    )
    if not torch.is_grad_enabled():
        return sliced.forward(inputs)
    return _InSlices.apply(sliced, [_SaveInputs.apply(*inputs)], *inputs, *weights)


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def _without_tensor(value: Any) -> Any:
    return _A_TENSOR if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class _SlicedCall:
    """One call. It lives until backward, so it holds none of the call's tensors."""

    function: _Function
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
                raise NotByToken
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
