"""What `score` writes of KTO's rows. Each also has another row's answer, scored after this row's prompt."""

import numpy as np
import pyarrow as pa

from packing.core.columns import MISMATCHED_COLUMNS, MISMATCHED_LOG_PROBS, STORED_REFERENCE
from packing.core.documents import Documents
from packing.core.mismatched import NO_ANSWER, Answer, answers_as_columns
from packing.core.problems import Problem
from packing.core.ragged import count_equal
from packing.core.tokens import IGNORE
from packing.formats.base import RowBatch, RowFormat
from packing.formats.rows.scored import ScoredExamples

_PARTS = tuple(column.name for column in MISMATCHED_COLUMNS)
_NO_ANSWER = Problem(
    "it has no whole mismatched answer, which KTO needs for its KL",
    "it was not scored as a labelled answer, or has been edited since",
)


class ScoredAnswers(ScoredExamples):
    def __init__(self, original: RowFormat) -> None:
        super().__init__(original)
        self.required += _PARTS
        self.output_columns += MISMATCHED_COLUMNS

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        if part in _PARTS:
            part = STORED_REFERENCE.name if part == MISMATCHED_LOG_PROBS.name else "labels"
        return super().expected_type(part, arrow_type)

    def _lists_of_columns(self, rows: RowBatch) -> tuple[dict[str, pa.Array], dict[int, Problem]]:
        lists, problems = super()._lists_of_columns(rows)
        return {part: values for part, values in lists.items() if part not in _PARTS}, problems

    def _read(self, rows: RowBatch, vocab_size: int) -> Documents:
        documents = super()._read(rows, vocab_size)
        cells = (rows.batch[rows.format.columns[part]].to_pylist() for part in _PARTS)
        answer_of_row = [_read_answer(*row_cells) for row_cells in zip(*cells, strict=True)]
        answers = [answer_of_row[row] for row in documents.rows.tolist()]
        has_targets = count_equal(documents.labels, IGNORE, documents.offsets) < documents.lengths
        lacks_answer = has_targets & np.array([answer is NO_ANSWER for answer in answers], bool)
        problems = dict.fromkeys(documents.rows[lacks_answer].tolist(), _NO_ANSWER)
        return documents.with_columns(answers_as_columns(answers)).mark_bad(problems | documents.problems)


def _read_answer(ids: list | None, labels: list | None, log_probs: list | None) -> Answer:
    """Give `NO_ANSWER` for cells that are empty or damaged. The row's digest vouches for the ids and labels."""
    if not ids or not labels or not log_probs or not len(ids) == len(labels) == len(log_probs):
        return NO_ANSWER
    values = np.array([ids, labels, log_probs], float)  # None becomes NaN
    if not np.isfinite(values).all():
        return NO_ANSWER
    return Answer(values[0].astype(np.int32), values[1].astype(np.int32), values[2].astype(np.float32))
