"""The experts of a mixture, which transformers holds as stacked weights: [experts, rows, columns]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import grouped_mm_experts_forward

from packing.model.patching import replace_forward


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
