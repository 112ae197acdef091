"""Grouped matmuls in Triton. Each is one launch, and the experts' runs of rows are read on the GPU.

The tiles take at most 64 KB of shared memory, which every card since Ampere has.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, import-not-found"

import torch
import triton
import triton.language as tl
from torch import Tensor

_INNER_TILE = 32
_SMALLEST_TILE = 16  # that `tl.dot` takes
_STAGES = 4


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of `rows` [rows, in] by its one of `matrices` [experts, in, out]."""
    experts, inner, outer = matrices.shape
    output = rows.new_empty(len(rows), outer)
    row_tile = _largest_tile(rows)
    column_tile = _tile_for(outer, rows)
    most_row_tiles = triton.cdiv(len(rows), row_tile) + experts  # each expert's last tile may be short
    with torch.cuda.device_of(rows):
        _multiply[(most_row_tiles * triton.cdiv(outer, column_tile),)](
            rows.contiguous(),
            matrices,
            ends.contiguous(),
            output,
            *matrices.stride(),
            EXPERTS=experts,
            PADDED_EXPERTS=triton.next_power_of_2(experts),
            INNER=inner,
            OUTER=outer,
            ROW_TILE=row_tile,
            COLUMN_TILE=column_tile,
            INNER_TILE=_INNER_TILE,
            num_stages=_STAGES,
        )
    return output


def outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return `left.T @ right` over each expert's run of rows. An expert with no row gets zeros."""
    height = left.shape[1]
    width = right.shape[1]
    output = left.new_empty(len(ends), height, width)
    height_tile = _tile_for(height, left)
    width_tile = _tile_for(width, left)
    with torch.cuda.device_of(left):
        _outer_products[(triton.cdiv(height, height_tile) * triton.cdiv(width, width_tile), len(ends))](
            left.contiguous(),
            right.contiguous(),
            ends.contiguous(),
            output,
            HEIGHT=height,
            WIDTH=width,
            HEIGHT_TILE=height_tile,
            WIDTH_TILE=width_tile,
            INNER_TILE=_INNER_TILE,
            num_stages=_STAGES,
        )
    return output


def _largest_tile(operand: Tensor) -> int:
    return 128 if operand.itemsize == 2 else 64


def _tile_for(size: int, operand: Tensor) -> int:
    return min(max(triton.next_power_of_2(size), _SMALLEST_TILE), _largest_tile(operand))


@triton.jit
def _multiply(
    rows,
    matrices,
    ends,
    output,
    expert_stride,
    inner_stride,
    outer_stride,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    INNER_TILE: tl.constexpr,
):
    """Make one tile of the output. No tile has rows of two experts."""
    column_tiles = (OUTER + COLUMN_TILE - 1) // COLUMN_TILE
    row_tile = tl.program_id(0) // column_tiles
    columns = tl.program_id(0) % column_tiles * COLUMN_TILE + tl.arange(0, COLUMN_TILE)

    experts = tl.arange(0, PADDED_EXPERTS)
    run_ends = tl.load(ends + experts, mask=experts < EXPERTS, other=0)
    run_starts = tl.load(ends + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    tile_counts = (run_ends - run_starts + ROW_TILE - 1) // ROW_TILE
    tile_ends = tl.cumsum(tile_counts, axis=0)
    expert = tl.sum((tile_ends <= row_tile).to(tl.int32), axis=0)
    if expert < EXPERTS:
        first_rows = run_starts + (row_tile - (tile_ends - tile_counts)) * ROW_TILE
        first_row = tl.sum(tl.where(experts == expert, first_rows, 0), axis=0)
        row_numbers = first_row.to(tl.int64) + tl.arange(0, ROW_TILE)
        has_row = row_numbers[:, None] < tl.load(ends + expert)
        has_column = columns[None, :] < OUTER

        inner = tl.arange(0, INNER_TILE)
        left = rows + row_numbers[:, None] * INNER + inner[None, :]
        matrix = matrices + expert.to(tl.int64) * expert_stride
        right = matrix + inner[:, None] * inner_stride + columns[None, :] * outer_stride
        total = tl.zeros((ROW_TILE, COLUMN_TILE), dtype=tl.float32)
        for start in range(0, INNER, INNER_TILE):
            left_tile = tl.load(left, mask=has_row & (inner[None, :] < INNER - start), other=0.0)
            right_tile = tl.load(right, mask=has_column & (inner[:, None] < INNER - start), other=0.0)
            total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
            left += INNER_TILE
            right += INNER_TILE * inner_stride
        places = output + row_numbers[:, None] * OUTER + columns[None, :]
        tl.store(places, total.to(output.dtype.element_ty), mask=has_row & has_column)


@triton.jit
def _outer_products(
    left,
    right,
    ends,
    output,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    INNER_TILE: tl.constexpr,
):
    """Make one tile of one expert's matrix."""
    width_tiles = (WIDTH + WIDTH_TILE - 1) // WIDTH_TILE
    lines = tl.program_id(0) // width_tiles * HEIGHT_TILE + tl.arange(0, HEIGHT_TILE)
    columns = tl.program_id(0) % width_tiles * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    has_line = lines[:, None] < HEIGHT
    has_column = columns[None, :] < WIDTH

    expert = tl.program_id(1)
    run_start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    run_end = tl.load(ends + expert)
    total = tl.zeros((HEIGHT_TILE, WIDTH_TILE), dtype=tl.float32)
    for start in range(run_start, run_end, INNER_TILE):
        rows = start + tl.arange(0, INNER_TILE).to(tl.int64)
        left_places = left + rows[None, :] * HEIGHT + lines[:, None]
        right_places = right + rows[:, None] * WIDTH + columns[None, :]
        left_tile = tl.load(left_places, mask=has_line & (rows[None, :] < run_end), other=0.0)
        right_tile = tl.load(right_places, mask=has_column & (rows[:, None] < run_end), other=0.0)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
    places = output + expert.to(tl.int64) * HEIGHT * WIDTH + lines[:, None] * WIDTH + columns[None, :]
    tl.store(places, total.to(output.dtype.element_ty), mask=has_line & has_column)
