"""float8 products in the layers, through torchao."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packing.errors import PackingError
from packing.model.backends import Capability
from packing.model.patching import replace_forward

ALIGNMENT = 16  # of every dimension of a float8 product; in a weight's gradient, the token count is one of them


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
        return type(module) is nn.Linear and not narrow and all(size % ALIGNMENT == 0 for size in module.weight.shape)

    converted: list[nn.Module] = []
    for layer in layers:
        names = {name for name, module in layer.named_modules() if suits(module, name)}
        convert_to_float8_training(layer, module_filter_fn=suits, config=config)
        converted += map(layer.get_submodule, names)
    if not converted:
        raise PackingError(f"train.float8: the model has no linear layer whose sizes divide by {ALIGNMENT}.")
    for linear in converted:
        replace_forward(linear, _only_in_training)


def _only_in_training(in_float8: Any, linear: Any, states: Tensor) -> Tensor:
    """The isolation check and evaluation see the model as it is exported."""
    if not (linear.training and torch.is_grad_enabled()):
        return F.linear(states, linear.weight, linear.bias)
    device = states.device.type
    states = states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states
    return in_float8(linear, states)
