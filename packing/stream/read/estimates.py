"""What a source's sample says of the whole source. Files hold no token counts, so everything here is an estimate.

Rows are told apart by their size in bytes, in bins that are a quarter of an octave wide. The tokens that a byte
gives depend on that size: truncation, filters and a chat template's own tokens all follow it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# [bins - 1] the size at which each bin but the first begins: 5, 6, 7, 8, 10, 12, 14, 16, 20, ...
BIN_EDGES = np.array([quarters << octave for octave in range(30) for quarters in range(4, 8)][1:])
BIN_COUNT = len(BIN_EDGES) + 1
RATE_UNIT = 1 << 16  # rates are stored as whole multiples of 1 / RATE_UNIT, so that they are the same on every machine


def size_bins(sizes: np.ndarray) -> np.ndarray:
    """Return [rows]: the bin of each row size."""
    return np.searchsorted(BIN_EDGES, sizes, "right")


def sum_by_size_bin(sizes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return [bins]: the sum of `values` [rows] over the rows whose `sizes` [rows] fall in each bin."""
    return np.bincount(size_bins(sizes), weights=values, minlength=BIN_COUNT)


@dataclass(frozen=True)
class SourceEstimate:
    """How much one pass over a source holds. It decides schedules and warnings, and never the stream."""

    bytes: float
    rows: float
    tokens: float  # those that are left after the policy for long documents
    packs: float
    examples_per_row: float = 1  # more only where a row lists answers


@dataclass(frozen=True)
class TokenRates:
    """All of the sample that decides the stream. A run stores it, under these field names, and keeps it on a resume."""

    place_bytes: float  # the bytes of rows that one place of the source holds, on average
    per_byte: tuple[int, ...]  # [bins] the tokens that are packed for each byte of a row, times `RATE_UNIT`

    @cached_property
    def _tokens_per_byte(self) -> np.ndarray:
        return np.array(self.per_byte) / RATE_UNIT

    def tokens(self, sizes: np.ndarray) -> np.ndarray:
        """Return [rows]: the tokens that rows of these sizes are expected to give."""
        return sizes * self._tokens_per_byte[size_bins(sizes)]
