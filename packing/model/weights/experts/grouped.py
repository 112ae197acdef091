"""One matmul for all of a layer's experts, each on its own run of rows.

torch has a kernel for that only in bfloat16, on Hopper and on Blackwell's data-center cards. Elsewhere it waits for the
GPU and loops over the experts. There a Triton kernel runs, once it has been checked against such a loop.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packing.core.errors import brief
from packing.model.failures import is_out_of_gpu_memory

ALIGNMENT = 8  # torch's kernel needs widths that are multiples of 16 bytes
TORCH_KERNEL_GENERATIONS = (9, 10)  # of compute capability
_CHECKED_ENDS = (0, 150, 151, 151, 290)  # empty experts, one row, and more than a tile
_CHECKED_WIDTHS = (144, 176)
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}  # relative to the largest value


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply `rows` [rows, in], sorted by expert, by `matrices` [experts, in, out].

    `ends` [experts], in int32, has the row at which each expert's run ends. The last is the number of rows.
    """
    if uses_torch_kernel(rows.device, rows.dtype, matrices.shape[1:]):
        return F.grouped_mm(rows, matrices, offs=ends)
    return _grouped_mm(rows, matrices, ends)


def uses_torch_kernel(device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> bool:
    if dtype != torch.bfloat16 or any(width % ALIGNMENT for width in widths):
        return False
    if device.type != "cuda":
        return True
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] in TORCH_KERNEL_GENERATIONS


@functools.cache
def why_triton_fails(device: torch.device, dtype: torch.dtype) -> str | None:
    """Build the Triton kernels and compare them with the loop. Return None if they can be used."""
    generator = torch.Generator().manual_seed(0)
    inner, outer = _CHECKED_WIDTHS

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    rows = draw(_CHECKED_ENDS[-1], inner)
    gradient = draw(_CHECKED_ENDS[-1], outer)
    matrices = draw(len(_CHECKED_ENDS), outer, inner)
    ends = torch.tensor(_CHECKED_ENDS, dtype=torch.int32, device=device)
    try:
        from packing.model.weights.experts import triton_kernels

        pairs = [
            (triton_kernels.multiply(rows, matrices.mT, ends), multiply_in_a_loop(rows, matrices.mT, ends)),
            (triton_kernels.multiply(gradient, matrices, ends), multiply_in_a_loop(gradient, matrices, ends)),
            (triton_kernels.outer_products(rows, gradient, ends), outer_products_in_a_loop(rows, gradient, ends)),
        ]
    except Exception as error:  # Triton is missing, or its compiler is, or it does not support this GPU
        if is_out_of_gpu_memory(error):
            raise
        return brief(error)
    for result, expected in pairs:
        if not (result - expected).abs().max() <= _TOLERANCE[dtype] * expected.abs().max():
            return "its results differ from a loop's"
    return None


def multiply_in_a_loop(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    output = rows.new_empty(len(rows), matrices.shape[2])
    for expert, run in _runs(ends):
        torch.mm(rows[run], matrices[expert], out=output[run])
    return output


def outer_products_in_a_loop(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    output = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    for expert, run in _runs(ends):
        torch.mm(left[run].T, right[run], out=output[expert])
    return output


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, with those rows. This waits for the GPU."""
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if end > start:
            yield expert, slice(start, end)


def _uses_triton(rows: Tensor) -> bool:
    return rows.is_cuda and rows.dtype in _TOLERANCE and why_triton_fails(rows.device, rows.dtype) is None


@torch.library.custom_op("packing_experts::grouped_mm", mutates_args=())
def _grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not _uses_triton(rows):
        return multiply_in_a_loop(rows, matrices, ends)
    from packing.model.weights.experts import triton_kernels

    return triton_kernels.multiply(rows, matrices, ends)


@torch.library.custom_op("packing_experts::grouped_mm_outer", mutates_args=())
def _grouped_mm_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return `left.T @ right` over each expert's rows: [experts, left's width, right's width]."""
    if not _uses_triton(left):
        return outer_products_in_a_loop(left, right, ends)
    from packing.model.weights.experts import triton_kernels

    return triton_kernels.outer_products(left, right, ends)


@_grouped_mm.register_fake
def _product_shape(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_grouped_mm_outer.register_fake
def _outer_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, matrices, ends = inputs
    ctx.save_for_backward(rows if matrices.requires_grad else None, matrices, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    rows_gradient = _grouped_mm(gradient, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return rows_gradient, None, None
    if matrices.stride(2) == 1:
        return rows_gradient, _grouped_mm_outer(rows, gradient, ends), None
    return rows_gradient, _grouped_mm_outer(gradient, rows, ends).mT, None  # laid out as the weight is


_grouped_mm.register_autograd(_backward, setup_context=_save_operands)
