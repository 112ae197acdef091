"""Telling from a model's stored weights whether quantizing them to NF4 would erase a fine-tune.

Ordinary weights lie anywhere between NF4's 16 levels. An update moves some of them over a boundary, by a whole level,
and so survives the rounding on average. Weights that have been dequantized lie on the levels. A small update, such as a
merged adapter, moves none of them as far as a boundary, and rounding takes them all back.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from packing.model.weights.quantized import NF4, import_bitsandbytes

_MATRICES_OF_A_KIND = 8
_VALUES_OF_A_MATRIX = 1 << 16
_FEWEST_IN_A_GAP = 8
_NEAR_ZERO = 0.1  # of a block's largest weight. Beside an outlier all weights crowd there, whatever their history.
_TOLERATED_NEARNESS = 0.05  # at this nearness, rounding takes about a tenth of the update
_STANDARD_ERRORS = 5


def lies_near_nf4_levels(file: str) -> bool:
    """Whether any kind of matrix in a safetensors file, such as the layers' `q_proj`, crowds around NF4's levels."""
    for blocks in _sample_blocks(file):
        nearness, standard_error = _measure_nearness(blocks)
        if nearness > _TOLERATED_NEARNESS + _STANDARD_ERRORS * standard_error:
            return True
    return False


def _measure_nearness(blocks: Tensor) -> tuple[float, float]:
    """How near the weights [blocks, block size] are to the levels, and the standard error of that figure.

    A weight counts 1 on a level and -1 halfway between two, so ordinary weights give 0. The median over the gaps
    between levels is taken, since one gap may be crowded for other reasons.
    """
    levels = import_bitsandbytes("model.quantize").functional.get_4bit_type(NF4.code, device="cpu")
    scaled = blocks / blocks.abs().amax(dim=1, keepdim=True)
    scaled = scaled[(scaled.abs() > _NEAR_ZERO) & (scaled.abs() < 1)]  # a block's largest is always on a level
    gaps = torch.bucketize(scaled, levels) - 1
    places = (scaled - levels[gaps]) / (levels[gaps + 1] - levels[gaps])
    scores = torch.cos(2 * math.pi * places)

    is_whole_gap = torch.minimum(levels[:-1].abs(), levels[1:].abs()) > _NEAR_ZERO
    counts = torch.bincount(gaps, minlength=len(is_whole_gap))
    totals = torch.bincount(gaps, weights=scores, minlength=len(is_whole_gap))
    is_measured = is_whole_gap & (counts >= _FEWEST_IN_A_GAP)
    if is_measured.sum() < is_whole_gap.sum() / 2:
        return 0, 0
    means = totals[is_measured] / counts[is_measured]
    return means.median().item(), counts[is_measured].sum().item() ** -0.5


def _sample_blocks(file: str) -> Iterator[Tensor]:
    """Yield blocks of weights [blocks, block size] for each kind of matrix: as it is stored, and transposed."""
    with safe_open(file, "pt") as tensors:
        matrices_by_kind = defaultdict(list)
        for name in tensors.keys():  # noqa: SIM118
            matrix = tensors.get_slice(name)
            is_float = matrix.get_dtype() in ("F32", "BF16", "F16")
            if name.endswith(".weight") and is_float and len(matrix.get_shape()) == 2:
                matrices_by_kind[re.sub(r"\d+", "", name)].append(matrix)

        for matrices in matrices_by_kind.values():
            chosen = matrices[:: math.ceil(len(matrices) / _MATRICES_OF_A_KIND)]
            for transposed in (False, True):  # GPT-2's `Conv1D` is quantized transposed
                yield torch.cat([_first_blocks(matrix, transposed) for matrix in chosen])


def _first_blocks(matrix: Any, transposed: bool) -> Tensor:
    """The first blocks of a safetensors slice, in float32."""
    rows, columns = matrix.get_shape()
    if transposed:
        values = matrix[:, : min(math.ceil(_VALUES_OF_A_MATRIX / rows), columns)].T.flatten()
    else:
        values = matrix[: min(math.ceil(_VALUES_OF_A_MATRIX / columns), rows)].flatten()
    whole_blocks = len(values) // NF4.block_size
    return values[: whole_blocks * NF4.block_size].view(whole_blocks, NF4.block_size).float()
