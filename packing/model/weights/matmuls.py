"""Running a layer's matmuls in float8, through torchao."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packing.core.errors import PackingError, missing_extra
from packing.model.devices import Capability
from packing.model.weights import subclassing

# Every dimension of a float8 matmul must divide by this. In a weight's gradient, the token count is one of them.
FLOAT8_ALIGNMENT = 16
_FIRST_FLOAT8_CAPABILITY = (8, 9)


def use_float8(layers: Iterable[nn.Module], dtype: torch.dtype, gpu: Capability) -> None:
    """Train the layers' linear modules with float8 matmuls. Call this before sharding.

    The weights and their names stay as they are. Without a GPU, float8 is emulated. Scales are by row, so in the
    forward pass no token's rounding depends on another token or document.
    """
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise missing_extra("train.float8", library="torchao", extra="float8") from None
    if gpu and gpu < _FIRST_FLOAT8_CAPABILITY:
        raise PackingError("train.float8 needs a GPU with float8 matmuls: an L40S, an H100 or newer.")
    if gpu and dtype != torch.bfloat16:
        raise PackingError("train.float8 needs model.dtype=bfloat16.")
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=gpu is None)

    converted: list[nn.Module] = []
    for layer in layers:
        names = [name for name, module in layer.named_modules() if _suits_float8(module, name)]
        convert_to_float8_training(layer, module_filter_fn=_suits_float8, config=config)
        converted += [layer.get_submodule(name) for name in names]
    if not converted:
        raise PackingError(f"train.float8: the model has no linear layer whose sizes divide by {FLOAT8_ALIGNMENT}.")
    for linear in converted:
        vars(linear)["always_float8"] = False
        subclassing.replace_forward(linear, _float8_only_in_training)


@contextmanager
def float8_as_in_training(model: nn.Module) -> Iterator[None]:
    """Make passes with no gradient use the float8 matmuls too, for results that are compared with a training pass's."""
    linears: list[Any] = [module for module in model.modules() if "always_float8" in vars(module)]
    for linear in linears:
        linear.always_float8 = True
    try:
        yield
    finally:
        for linear in linears:
            linear.always_float8 = False


def _suits_float8(module: nn.Module, name: str) -> bool:
    is_adapter = "lora_" in name
    is_router = name.rpartition(".")[2] in ("gate", "router")
    if type(module) is not nn.Linear or is_adapter or is_router:  # those two are narrow, and gain nothing
        return False
    return all(size % FLOAT8_ALIGNMENT == 0 for size in module.weight.shape)


def _float8_only_in_training(float8_forward: Callable[..., Tensor], linear: nn.Linear, states: Tensor) -> Tensor:
    """Use a plain matmul outside training, so that the isolation check and evaluation see the model as exported."""
    if not (linear.training and torch.is_grad_enabled()) and not linear.always_float8:
        return F.linear(states, linear.weight, linear.bias)
    device_type = states.device.type
    if torch.is_autocast_enabled(device_type):
        states = states.to(torch.get_autocast_dtype(device_type))
    return float8_forward(linear, states)
