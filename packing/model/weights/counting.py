"""Counting a model's parameters, however they are stored."""

import math
from typing import NamedTuple

from torch import nn

from packing.model.weights.experts.nf4 import QuantizedStack
from packing.model.weights.quantized import Quantized
from packing.model.weights.towers import parked_tensors


class ParameterCount(NamedTuple):
    trainable: int
    total: int  # with any adapter's

    def __str__(self) -> str:
        return f"{self.trainable:,} of {self.total:,} ({self.trainable / self.total:.2%})"


def count_parameters(model: nn.Module) -> ParameterCount:
    """Count those of the whole model, also if this rank has only a shard. A 4-bit weight counts as one."""
    weights = {id(weight): weight for weight in model.parameters()}
    total = sum(tensor.numel() for tensor in parked_tensors(model).values())
    for module in model.modules():
        if isinstance(module, Quantized | QuantizedStack):
            matrices = len(module.codes) if isinstance(module, QuantizedStack) else 1
            total += matrices * math.prod(module.matrix_shape)
            del weights[id(module.codes)]
            del weights[id(module.scales)]
    total += sum(weight.numel() for weight in weights.values())
    return ParameterCount(sum(weight.numel() for weight in weights.values() if weight.requires_grad), total)
