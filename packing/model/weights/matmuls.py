"""Changing how a layer's products run: grouped, for a mixture's stacked experts; or in float8, through torchao."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import grouped_mm_experts_forward

from packing.core.errors import PackingError
from packing.model.attention.backends import Capability

FLOAT8_ALIGNMENT = 16  # of every dimension of a float8 product; in a weight's gradient, the token count is one of them


def experts_of(module: nn.Module) -> list[Any]:
    """These two attributes come from transformers' `use_experts_implementation`."""
    return [each for each in module.modules() if {"has_gate", "is_transposed"} <= vars(each).keys()]


def use_grouped_products(model: nn.Module, dtype: torch.dtype) -> None:
    """One grouped product for all experts, in the compute precision. Autocast does not reach that product."""
    for experts in experts_of(model):
        if can_group(experts, dtype):
            experts.compute_dtype = dtype
            replace_forward(experts, _grouped)


def can_group(experts: nn.Module, dtype: torch.dtype) -> bool:
    """The kernel wants rows that are multiples of 16 bytes."""
    return all(size * dtype.itemsize % 16 == 0 for each in experts.parameters() for size in each.shape[1:])


def _grouped(_former: Any, experts: Any, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    dtype = experts.compute_dtype
    return grouped_mm_experts_forward(_Cast(experts, dtype), hidden.to(dtype), *routing, **named).to(hidden.dtype)


class _Cast:
    """Stands for the experts' module, with this rank's weights in another precision."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self.experts, self.dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.experts, name)
        if isinstance(value, DTensor):  # under expert parallelism
            value = value.to_local()
        return value.to(self.dtype) if isinstance(value, Tensor) else value


def use_float8(layers: Iterable[nn.Module], dtype: torch.dtype, gpu: Capability) -> None:
    """Call it before sharding. The weights and their names stay as they are. Without a GPU, float8 is emulated.

    Scales are by row, so in the forward pass no token's rounding depends on another token or document.
    """
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise PackingError("train.float8 needs torchao: install this package with its `float8` extra.") from None
    if gpu and gpu < (8, 9):
        raise PackingError("train.float8 needs a GPU with float8 products: an L40S, an H100 or newer.")
    if gpu and dtype != torch.bfloat16:
        raise PackingError("train.float8 needs model.dtype=bfloat16.")
    config = Float8LinearConfig.from_recipe_name("rowwise")
    config = type(config)(**vars(config) | {"emulate": gpu is None})

    def suits(module: Any, name: str) -> bool:
        """Not an adapter or a router, which are narrow and gain nothing."""
        narrow = "lora_" in name or name.rpartition(".")[2] in ("gate", "router")
        return (
            type(module) is nn.Linear
            and not narrow
            and all(size % FLOAT8_ALIGNMENT == 0 for size in module.weight.shape)
        )

    converted: list[nn.Module] = []
    for layer in layers:
        names = {name for name, module in layer.named_modules() if suits(module, name)}
        convert_to_float8_training(layer, module_filter_fn=suits, config=config)
        converted += map(layer.get_submodule, names)
    if not converted:
        raise PackingError(f"train.float8: the model has no linear layer whose sizes divide by {FLOAT8_ALIGNMENT}.")
    for linear in converted:
        replace_forward(linear, _only_in_training)


def _only_in_training(in_float8: Any, linear: Any, states: Tensor) -> Tensor:
    """The isolation check and evaluation see the model as it is exported."""
    if not (linear.training and torch.is_grad_enabled()):
        return F.linear(states, linear.weight, linear.bias)
    device = states.device.type
    states = states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states
    return in_float8(linear, states)


def replace_forward(module: nn.Module, forward: Callable[..., Any], method: str = "forward") -> None:
    """`forward` gets the module's former one, the module and the arguments.

    It goes on a subclass. Set on the instance, it would be compared by identity, and every layer would compile anew.
    """
    module.__class__ = _subclass(type(module), forward, method)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: Any, replacement: Callable[..., Any], method: str) -> type:
    former = getattr(base, method)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(former, self, *args, **kwargs)

    forward.__signature__ = inspect.signature(former)  # type: ignore[attr-defined]  # `generate` reads it
    return type(base.__name__, (base,), {method: forward, "__module__": base.__module__})
