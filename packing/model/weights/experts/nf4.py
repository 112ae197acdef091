"""A mixture's stacked experts in 4 bits, for QLoRA. Each expert's matrix is quantized as a linear layer's would be."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from packing.compat.weights import is_stacked_experts
from packing.model.weights.experts.grouped import grouped_matmul
from packing.model.weights.quantized import NF4, QuantizedBytes, dequantize_matrix, import_bitsandbytes, quantize_matrix
from packing.model.weights.towers import towers_of

_STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_MOST_VALUES = 2**31 - 2**16  # of one call, since bitsandbytes' kernels count in int32
_VALUES_QUANTIZED_AT_ONCE = 1 << 26
_LOADED_EARLY = "stacks_quantized_while_loading"  # an attribute of the experts' module, until `quantize_experts`


class QuantizedStack(QuantizedBytes):
    """Takes the place of a parameter that has one matrix for each expert.

    `codes` is [experts, passes, blocks, block size / 2] and `scales` is [experts, passes, blocks, 4], both in bytes.
    """

    def __init__(self, matrices: Tensor, passes: int, device: torch.device | None = None) -> None:
        """Quantize `matrices` [experts, out, in], a few experts at a time. `device` is a faster one to do that on."""
        super().__init__()
        import_bitsandbytes("model.quantize")
        self.matrix_shape = (matrices.shape[1], matrices.shape[2])
        values = math.prod(self.matrix_shape)
        blocks = math.ceil(values / NF4.block_size)
        codes = matrices.new_empty(len(matrices), passes, blocks, NF4.block_size // 2, dtype=torch.uint8)
        scales = matrices.new_empty(len(matrices), passes, blocks, 4, dtype=torch.uint8)
        if not matrices.is_meta:
            step = max(_VALUES_QUANTIZED_AT_ONCE // values, 1)
            for first in range(0, len(matrices), step):
                some = slice(first, first + step)
                codes[some], scales[some] = _quantize(matrices[some].detach().to(device), passes, blocks)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix. The arguments are as in `grouped_matmul`."""
        return _QuantizedGroupedMatmul.apply(
            rows, ends, held_here(self.codes), held_here(self.scales), self.matrix_shape
        )


def _quantize(matrices: Tensor, passes: int, blocks: int) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of `matrices` [experts, out, in], laid out as in `QuantizedStack`."""
    values = matrices.flatten(1)
    padded = F.pad(values, (0, blocks * NF4.block_size - values.shape[1]))  # so no block has values of two experts
    codes, scales = quantize_matrix(padded, NF4._replace(passes=passes))

    def by_expert(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).view(passes, len(matrices), blocks, -1).transpose(0, 1)

    return by_expert(codes), by_expert(scales)


def held_here(weight: Tensor) -> Tensor:
    """Return this rank's experts of a weight, which under expert parallelism are not all."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


class _QuantizedGroupedMatmul(torch.autograd.Function):
    """Backward dequantizes the matrices again, so that they are never kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(ends, codes, scales)
        ctx.shape = shape
        return grouped_matmul(rows, _dequantize(codes, scales, shape, rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ends, codes, scales = ctx.saved_tensors
        matrices = _dequantize(codes, scales, ctx.shape, gradient.dtype, in_backward=True)
        return grouped_matmul(gradient.contiguous(), matrices, ends), None, None, None, None


def _dequantize(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype, in_backward: bool = False
) -> Tensor:
    """Return the matrices, [experts, out, in]."""
    experts, passes, blocks, _ = codes.shape
    padded_values = blocks * NF4.block_size
    step = max(_MOST_VALUES // padded_values, 1)
    parts = []
    for first in range(0, experts, step):
        some_codes = codes[first : first + step].transpose(0, 1).contiguous()
        some_scales = scales[first : first + step].transpose(0, 1).contiguous()
        count = some_codes.shape[1]
        # In forward's own shape, the compiler would take this for the same computation, and keep forward's result.
        flat_shape = (1, count, padded_values) if in_backward else (count, padded_values)
        part = dequantize_matrix(some_codes, some_scales, NF4.code, NF4.block_size, passes, flat_shape, dtype)
        parts.append(part.view(count, padded_values))
    padded = parts[0] if len(parts) == 1 else torch.cat(parts)
    return padded[:, : shape[0] * shape[1]].reshape(experts, *shape)


def quantizable_stacks(model: Any) -> dict[str, tuple[Any, str]]:
    """The full-precision stacks outside the towers, by their names, each as its experts' module and its attribute."""
    spared = {module for tower in towers_of(model).values() for module in tower.modules()}
    return {
        f"{prefix}.{name}": (module, name)
        for prefix, module in model.named_modules()
        if is_stacked_experts(module) and module not in spared
        for name, _ in module.named_parameters(recurse=False)
        if name in _STACK_NAMES
    }


def quantize_experts(model: Any, passes: int, device: torch.device | None = None) -> None:
    """Quantize the stacks in place, except those that train. `device` is a faster one to do the work on."""
    for experts, name in quantizable_stacks(model).values():
        weight = getattr(experts, name)
        if weight.requires_grad:
            continue
        stack = vars(experts).get(_LOADED_EARLY, {}).pop(name, None)
        if stack is None:
            stack = QuantizedStack(_out_by_in(experts, weight), passes, device)
        delattr(experts, name)
        experts.add_module(name, stack)


@contextmanager
def quantizing_experts_as_they_load(passes: int, device: torch.device | None) -> Iterator[None]:
    """Quantize each stack as soon as `from_pretrained` has put it together, so that the host never holds them all.

    peft needs parameters to adapt. So until `quantize_experts`, each stack is a parameter of one NaN, expanded.
    """

    def swap(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.is_meta or name not in _STACK_NAMES or not is_stacked_experts(module):
            return None
        if not weight.is_floating_point() or weight.itemsize == 1:  # still in the form that it is stored in
            return None
        vars(module).setdefault(_LOADED_EARLY, {})[name] = QuantizedStack(_out_by_in(module, weight), passes, device)
        placeholder = nn.Parameter(weight.new_full((), math.nan).expand(weight.shape))
        vars(placeholder).update(vars(weight))  # transformers marks what it has loaded, and initializes the rest
        return placeholder

    with register_module_parameter_registration_hook(swap):  # type: ignore[arg-type]
        yield


def round_stack_to_nf4(experts: nn.Module, weight: Tensor, passes: int) -> Tensor:
    """What one of the experts' stacks becomes, in float32, when it is quantized."""
    stack = QuantizedStack(_out_by_in(experts, weight), passes)
    return _out_by_in(experts, _dequantize(stack.codes, stack.scales, stack.matrix_shape, torch.float32)).contiguous()


def _out_by_in(experts: Any, weight: Tensor) -> Tensor:
    """Go between the module's own layout and [experts, out, in]."""
    return weight.mT if experts.is_transposed else weight
