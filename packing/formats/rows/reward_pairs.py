"""Preference pairs for a reward model: with the margin by which the chosen side should win, and perhaps no prompt."""

import numpy as np

from packing.core.columns import REJECTED, Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import run_starts
from packing.formats.base import FileFormat, RowBatch
from packing.formats.chat.encoder import RowEncoder
from packing.formats.modifiers import number_of
from packing.formats.rows.preference import PackedPairs, PreferencePairs, RejectedResponse
from packing.sources.records import BadRow, Record

REWARD_PAIRS = "reward_pairs"  # the name of all formats in this file
MARGIN = Column("margin", "example", np.float32)

_LARGEST_MARGIN = float(np.finfo(np.float32).max)


class RewardPairs(PreferencePairs):
    """A row with no margin has one of 0."""

    name = REWARD_PAIRS
    optional = (*PreferencePairs.optional, "margin")
    output_columns = (REJECTED, MARGIN)
    needs_prompt = False  # a whole text gets the score

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        cell = row.pop("margin", None)
        if cell is not None and cell != "" and cell == cell:  # a CSV file has an empty cell, and pandas writes NaN
            margin = number_of(cell)
            if margin is None or not abs(margin) <= _LARGEST_MARGIN:
                raise BadRow(f"'{file_format.named.get('margin', 'margin')}' is not a finite number", f"{cell!r:.40}")
            row["margin"] = margin
        return super().read_cells(row, file_format)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        documents = super().documents(rows, encoder)
        results = rows.map(lambda row: row.get("margin", 0.0))
        margins = np.array([0.0 if isinstance(result, Problem) else result for result in results], MARGIN.dtype)
        return documents.with_columns({MARGIN: margins[documents.rows[run_starts(documents.examples)]]})


class RewardRejectedResponse(RewardPairs, RejectedResponse):
    optional = (*RejectedResponse.optional, "margin")


class PackedRewardPairs(PackedPairs):
    """What `pack` writes of pairs. They have margins if they were packed for a reward model."""

    name = REWARD_PAIRS

    def __init__(self, has_margins: bool) -> None:
        if has_margins:
            self.required = (*PackedPairs.required, MARGIN.name)
            self.output_columns = (REJECTED, MARGIN)
