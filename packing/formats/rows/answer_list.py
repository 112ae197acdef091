"""One prompt with a list of answers, and perhaps a reward or a label for each."""

from collections.abc import Sequence

import numpy as np

from packing.core.columns import Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.formats.base import FileFormat, RowBatch
from packing.formats.chat.cells import as_list
from packing.formats.chat.conversation import Chat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_segments import segments_of
from packing.formats.modifiers import number_of
from packing.formats.rows.messages import refuse_omissions
from packing.formats.rows.prompt_completion import PromptCompletion
from packing.sources.records import BadRow, Record

REWARD = Column("reward", "example", np.float32)
LABEL = Column("label", "example", bool, fill=True)  # whether the answer is a good one

_COLUMN_OF_PART = {"rewards": REWARD, "labels": LABEL}
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_ONE_ANSWER = PromptCompletion()


class AnswerList(PromptCompletion):
    """Each answer is an example: the one that a row of the prompt and that completion would give.

    There is a format for each set of `value_parts`, so that an objective finds only the columns that the rows have.
    """

    name = "answers"
    aliases = {  # noqa: RUF012
        "prompt": ("instruction", "question", "problem", "query"),
        "completions": ("responses", "answers", "outputs", "generations"),
        "rewards": ("reward", "scores"),
        "labels": ("label",),
    }
    text_or_chat = ("prompt",)
    answers = ("completions",)
    fallback = True
    lists_answers = True
    keeps_rows_together = False  # their group does that

    def __init__(self, value_parts: Sequence[str] = ()) -> None:
        self.value_parts = tuple(value_parts)
        self.required = ("prompt", "completions", *value_parts)
        self.output_columns = tuple(_COLUMN_OF_PART[part] for part in value_parts)
        # A row of JSON may have a list that the file's first rows lack. As a modifier it is seen, and refused.
        self._absent_parts = tuple(part for part in _COLUMN_OF_PART if part not in value_parts)
        self.modifiers = (*(part for part in _ONE_ANSWER.modifiers if part != "label"), *self._absent_parts)

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        row = super().read_cells(row, file_format)
        for part in self._absent_parts:
            if row.get(part) is not None:
                raise BadRow(f"the row has '{part}', which the first rows of its file lack")
        if row.get("completions") is None:
            return row

        column = file_format.columns["completions"]
        answers = as_list(row["completions"], column)
        if not answers:
            raise BadRow(f"'{column}' is an empty list")
        for number, answer in enumerate(answers):
            if answer is None or answer == []:
                raise BadRow(f"'{column}' has a null or an empty list among its answers", f"at index {number}")
        row["completions"] = [self.parse_cell(row | {"completion": answer}, "completion", column) for answer in answers]
        for part in self.value_parts:
            if row.get(part) is not None:
                row[part] = _read_values(row[part], part, file_format, answer_count=len(answers))
        return row

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """Give the prompt with each answer."""
        return [chat for answer in row["completions"] for chat in _ONE_ANSWER.chats(row | {"completion": answer})]

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[tuple[Rendered, list[float]]]:
            """List the row's segments, each with its answer's values. data.reasoning may make several of one."""
            with_values = []
            for number, chat in enumerate(self.chats(row)):
                segments = [chat] if isinstance(chat, Rendered) else segments_of(encoder, chat)
                values = [row[part][number] for part in self.value_parts]
                with_values += [(segment, values) for segment in refuse_omissions(encoder, segments)]
            return with_values

        no_values = [0.0] * len(self.value_parts)
        by_row = [[(row, no_values)] if isinstance(row, Problem) else row for row in rows.map(render)]
        entries = [entry for row in by_row for entry in row]
        documents = encoder.documents([segment for segment, _ in entries], rows.images)
        columns = {
            column: np.array([values[index] for _, values in entries], column.dtype)
            for index, column in enumerate(self.output_columns)
        }
        return documents.with_columns(columns).merge_rows(np.array([len(row) for row in by_row], np.int64))


def read_list(cell: object, column: str, answers_column: str, answer_count: int) -> list:
    """Read a list that has an entry for each answer."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.count("[") == 1:
        cell = cell.strip().strip("[]").replace(",", " ").split()  # a CSV cell: JSON, Python, or numpy's with no commas
    items = as_list(cell, column)
    if len(items) != answer_count:
        reason = f"'{column}' and '{answers_column}' differ in length"
        raise BadRow(reason, f"{len(items)} values for {answer_count} answers")
    return items


def _read_values(cell: object, part: str, file_format: FileFormat, answer_count: int) -> list[float]:
    """Read a list of rewards or of labels, with one for each answer."""
    column = file_format.columns[part]
    items = read_list(cell, column, file_format.columns["completions"], answer_count)
    values = []
    for index, item in enumerate(items):
        value = number_of(item)
        if part == "labels" and value not in (0, 1):
            raise BadRow(f"'{column}' has a value that is neither true nor false", f"{item!r} at index {index}")
        if value is None or not abs(value) <= _LARGEST_REWARD:
            raise BadRow(f"'{column}' has a value that is not a finite number", f"{item!r} at index {index}")
        values.append(value)
    return values
