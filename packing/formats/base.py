"""The row format seam: which columns a format recognises, and how its rows become documents."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.tokens import Documents, Problem
from packing.core.user_code import RowFunction
from packing.formats.chat import RowEncoder
from packing.formats.modifiers import IMAGES, OF_CHATS, ROW_WEIGHTS, number_of, only_shares_name, row_weight
from packing.formats.placeholders import REFERENCES, Measured, with_marks
from packing.sources.base import BadRow, Record, records_by_row


class RowFormat(ABC):
    """A part is a column under the format's own name for it. A source's `columns` maps parts to other names."""

    name: str  # for a source's `format`. It is stored with runs, so it never changes.
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    modifiers: tuple[str, ...] = ROW_WEIGHTS  # optional parts that weigh, mask, divide or rule out a row
    notes: tuple[str, ...] = ()  # columns that it is known to have, and that say nothing about the loss
    fallback = False  # it is taken only where no other format fits
    has_prompts = False  # its documents depend on the chat template and on data.targets
    tokenized = False  # its rows hold ids, so the token cache would gain nothing
    segmented = False  # a row is an example of several segments, which stay in one pack. `marks` ends each.
    prepacked = False  # and that pack holds nothing else

    @property
    def parts(self) -> tuple[str, ...]:
        return self.required + self.optional + self.modifiers

    @abstractmethod
    def documents(self, rows: "RowBatch", encoder: RowEncoder) -> Documents:
        """One for each row. A bad row gets an empty one, and a `Problem`."""

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        """What the part should hold, if a column of this type will not do."""
        return None

    def checked_texts(self, rows: "RowBatch", encoder: RowEncoder, reference: Any) -> list[str]:
        """For the check at start-up: texts on which our ids must equal those of transformers' tokenizer `reference`."""
        return []

    def ignored_keys(self, rows: "RowBatch", encoder: RowEncoder) -> set[str]:
        """Those inside the rows' values, for the notice at start-up."""
        return set()


@dataclass(frozen=True)
class FileFormat:
    """A row format as one file has it."""

    kind: RowFormat
    columns: dict[str, str]  # part → the file's column
    modifiers: dict[str, str] = field(default_factory=dict)  # likewise. They do not count towards a row's size.
    ignored: frozenset[str] = frozenset()  # on purpose; in lower case
    kept: tuple[str, ...] = ()  # data.keep_columns
    as_chat: bool = False  # a prompt that is text becomes the user's message

    @cached_property
    def named(self) -> dict[str, str]:
        return self.columns | self.modifiers

    @cached_property
    def _spellings(self) -> dict[str, str]:
        spellings = {self.named.get(part, part).strip().lower(): part for part in self.kind.parts}
        return {name: part for name, part in spellings.items() if name not in self.ignored}

    def by_part(self, record: Record) -> Record:
        """Rows of JSON need not all have the same keys, or spell them alike."""
        row = {part: record[column] for part, column in self.named.items() if column in record}
        if len(row) < len(record):
            others = (key for key in record if key not in self.named.values())
            row = {part: record[key] for key in others if (part := self._spellings.get(str(key).strip().lower()))} | row
        if self.as_chat and type(row.get("prompt")) in (str, int, float) and not _is_missing(row["prompt"], False):
            row["prompt"] = [{"role": "user", "content": str(row["prompt"])}]
            row |= {"completion": str(row["completion"])} if type(row.get("completion")) in (int, float) else {}
        blank = self.kind.modifiers  # in a table, a row that has none has an empty cell
        return {part: each for part, each in row.items() if not _is_missing(each, part in blank)}

    def ignores(self, column: Any, value: Any) -> bool:
        """Other than on purpose."""
        name = str(column).strip().lower()
        if column in self.kept:
            return False
        if name in self._spellings:
            return only_shares_name(self._spellings[name], value)
        return name not in self.ignored and name not in self.kind.notes


def _is_missing(value: Any, if_blank: bool) -> bool:
    if isinstance(value, str):
        return if_blank and not value
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


@dataclass(frozen=True)
class RowBatch:
    """Some rows of one file."""

    batch: pa.RecordBatch
    format: FileFormat
    holds_json: bool
    function: RowFunction | None
    images: Measured | None = None  # by what the rows call them. None: their source has none.

    @property
    def columnar(self) -> bool:
        """Whether `batch` has the format's columns, so that the rows need not become dicts."""
        return not self.holds_json and self.function is None

    @cached_property
    def records(self) -> list[Record | Problem]:
        """A row function may have made several of a row."""
        return [record for each in self._by_row for record in each]

    @cached_property
    def _by_row(self) -> list[list[Record | Problem]]:
        return records_by_row(self.batch, self.holds_json, self.function)

    @cached_property
    def _by_part(self) -> list[Record | Problem]:
        rows = _each(self.format.by_part, self.records)
        return rows if self.images is None else _each(with_marks, rows)

    def references(self) -> list[list[Any]]:
        """To each row's images."""
        return [[] if isinstance(row, Problem) else row[REFERENCES][0] for row in self._by_part]

    def documents(self, encoder: RowEncoder) -> Documents:
        documents, (weights, refused) = self.format.kind.documents(self, encoder), self.weights()
        documents = documents.without(refused) if refused else documents
        documents = self._with_kept_columns(documents) if self.format.kept else documents
        documents = documents.weighed(np.repeat(weights, documents.lengths)) if (weights != 1).any() else documents
        several = len(documents) > len(self.batch)
        return documents.by_row(np.array(list(map(len, self._by_row)))) if several else documents

    def _with_kept_columns(self, documents: Documents) -> Documents:
        """Each becomes a token column."""
        kept, offsets, problems = self.format.kept, documents.offsets, {}
        records = (replace(self, batch=self.batch.select(kept)) if self.columnar else self).records
        columns = {name: np.zeros(len(documents.ids), np.float32) for name in kept}
        for row, record in enumerate(records):
            for name in () if isinstance(record, Problem) or row in documents.problems else kept:
                if (values := _numbers(record.get(name), documents.lengths[row])) is None:  # type: ignore[union-attr]
                    reason = f"'{name}', in data.keep_columns, is neither a finite number nor one for each token"
                    problems[row] = Problem(reason, f"{record.get(name)!r:.40}")  # type: ignore[union-attr]
                else:
                    columns[name][offsets[row] : offsets[row + 1]] = values
        documents = replace(documents, token_columns=documents.token_columns | columns)
        return documents.without(problems) if problems else documents

    def map(self, convert: Callable[[Record], Any]) -> list[Any]:
        """`convert` gets each row by part, with all that are required. A `BadRow` that it raises gives a `Problem`."""

        def checked(row: Record) -> Any:
            for part in self.format.kind.required:
                if part not in row:
                    raise BadRow(f"'{self.format.columns[part]}' is null or missing")
            return convert(row)

        return _each(checked, self._by_part)

    def weights(self) -> tuple[np.ndarray, dict[int, Problem]]:
        """Each row's weight in the loss, and the rows that a modifier rules out."""
        kind, named = self.format.kind, self.format.named
        parts = set(OF_CHATS if kind.has_prompts else (*ROW_WEIGHTS, *IMAGES)) & set(kind.modifiers)
        parts -= set() if self.images is None else set(IMAGES)
        weights, refused, rows = np.ones(len(self.batch if self.columnar else self.records)), {}, self
        if self.columnar:
            columns = [column for part, column in self.format.modifiers.items() if part in parts]
            if not columns:
                return weights, {}
            rows = replace(self, batch=self.batch.select(columns))
        for index, row in enumerate(rows._by_part):
            if not isinstance(row, Problem) and not parts.isdisjoint(row):
                try:
                    weights[index] = row_weight({part: each for part, each in row.items() if part in parts}, named)
                except BadRow as bad:
                    refused[index] = bad.problem
        return weights, refused


def _numbers(value: Any, tokens: int) -> np.ndarray | None:
    given = [number_of(each) for each in (value if isinstance(value, list) else [value])]
    values = np.array(given, float)  # None becomes NaN
    fits = len(values) == tokens or not isinstance(value, list)
    return values if fits and (np.abs(values) <= np.finfo(np.float32).max).all() else None


def _each(convert: Callable[[Record], Any], rows: list[Record | Problem]) -> list[Any]:
    results: list[Any] = []
    for row in rows:
        try:
            results.append(row if isinstance(row, Problem) else convert(row))
        except BadRow as bad:
            results.append(bad.problem)
    return results
