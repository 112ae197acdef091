"""The row format seam: which columns a format claims, and how its rows become examples.

A part is a file's column under the format's own name for it, such as "prompt". A source's `columns` can map a part to a
column of another name. A record is a row as a dict, after the source's row function.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
import numpy as np
import pyarrow as pa

from packing.core.code_digest import code_digest
from packing.core.columns import (
    ANSWER_ENDS,
    ANY_WIDTH,
    GROUP_KEYS,
    IMAGE_KEYS,
    LABELS,
    LOSS_WEIGHTS,
    OPENS_ROLLOUT,
    RECORD_NUMBERS,
    Column,
)
from packing.core.documents import Documents
from packing.core.errors import PackingError
from packing.core.problems import Problem
from packing.core.ragged import run_starts
from packing.core.user_code import RowFunction, pickle_with_code
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import REFERENCES, Measured, mark_images
from packing.formats.modifiers import IMAGES, OF_CHATS, ROW_WEIGHTS, is_filled, number_of, only_shares_name, row_weight
from packing.formats.prompted import NO_PROMPT, Prompted
from packing.sources.image_files import Reference
from packing.sources.records import BadRow, Record, records_by_row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Converted = TypeVar("Converted")

# Any format may give these, and none declares them.
_COMMON_COLUMNS = (LABELS, LOSS_WEIGHTS, IMAGE_KEYS, ANSWER_ENDS, GROUP_KEYS, OPENS_ROLLOUT)
_IMAGE_COLUMN = re.compile(r"(image|img|picture|photo)s?(_?(path|file|filename|name|url|uri|bytes|base64|\d+)s?)?")


class RowFormat(ABC):
    """A kind of row. A subclass sets `name` and `required`, implements `documents`, and is given to `add_format`.

    This one makes an example of two segments or more from each row, with one number for the example:

        MARGIN = Column("margin", "example", np.float32)

        class Ranked(RowFormat):
            name = "ranked"
            required = ("answers", "margin")
            output_columns = (MARGIN,)

            def documents(self, rows, encoder):
                def example_of(row):
                    return Example([encoder.token_ids(text) for text in row["answers"]], {MARGIN: row["margin"]})

                return Documents.from_examples(rows.map(example_of))

    An example of several segments stays in one pack and one forward pass, and is never cut.
    """

    name: str  # for a source's `format`. It is stored with runs, so it never changes.
    required: tuple[str, ...]  # the parts by which a file is recognised
    optional: tuple[str, ...] = ()
    modifiers: tuple[str, ...] = ROW_WEIGHTS  # optional parts that weigh, mask, divide or rule out a row
    aliases: Mapping[str, tuple[str, ...]] = {}  # by part: other names of its column, of which the first found counts
    notes: tuple[str, ...] = ()  # columns that such files are known to have, and that say nothing about the loss
    output_columns: tuple[Column, ...] = ()  # those that it gives, beside labels, loss weights and images

    only_for_objective = False  # `format: auto` never chooses it. An objective asks for it by its name.
    description = ""  # what its rows are, for a message that says that an objective needs them
    fallback = False  # it is chosen only where no other format fits
    answers: tuple[str, ...] = ()  # the parts that hold what is to be learnt, if others hold a prompt
    has_prompts = False  # its tokens depend on the chat template
    tokenized = False  # its rows hold ids, so the token cache would gain nothing
    keeps_rows_together = False  # if a row gives several examples, they go into one pack as far as they fit
    gives_prompts = False  # it implements `prompts`, so that `group_by: auto` can find its related rows
    lists_answers = False  # a row's examples are answers to one prompt, and `group_by: auto` always makes them a group
    group_part: str | None = None  # the modifier that names a row's group under `group_by: auto`, if a file has it
    compares_rows = False  # a row means nothing without other rows in its group
    prepacked = False  # each row is a whole pack
    cuts_pairs = False  # each example is two segments that share their prefix. Each may have data.seq_len tokens.

    @property
    def parts(self) -> tuple[str, ...]:
        return self.required + self.optional + self.modifiers

    @property
    def has_own_packed_form(self) -> bool:
        """Whether what `pack` writes of it is read back with its columns and examples, and not as plain packs."""
        return self.only_for_objective or bool(self.output_columns)

    @cached_property
    def digest(self) -> str | None:
        """For a format from outside the package, a digest of its code. The token cache and a resume compare it."""
        if type(self).__module__.startswith("packing."):
            return None
        return code_digest(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Send a format from outside the package with its code, to nodes that cannot import it."""
        if self.digest is None:
            return super().__reduce__()
        return _new_format, (pickle_with_code(type(self)),), vars(self)

    def read_cells(self, row: Record, file_format: "FileFormat") -> Record:
        """Bring a row's values, by part, into the form that the format works on. Some may be null or absent."""
        return row

    @abstractmethod
    def documents(self, rows: "RowBatch", encoder: RowEncoder) -> Documents:
        """Tokenize the rows. The result has a row for each record, and a `Problem` for each bad one."""

    def prompts(self, rows: "RowBatch", last_turn: bool) -> list[Prompted]:
        """Divide each record into its prompt and its answers. `last_turn`: only a chat's last answer is a target."""
        return [NO_PROMPT] * len(rows.row_of_record)

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        """Say what the part should hold, if a column of this type will not do. Otherwise give None."""
        return None

    def checked_texts(self, rows: "RowBatch", encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        """Give texts for the check at start-up, on which our ids must equal those of transformers' own tokenizer."""
        return []

    def blank_answers(self, rows: "RowBatch") -> list[set[str]]:
        """List, for each good row, those of `answers` in which it has nothing to learn."""
        return []

    def ignored_keys(self, rows: "RowBatch", encoder: RowEncoder) -> set[str]:
        """Name the keys inside the rows' values that have no effect, for the notice at start-up."""
        return set()


def _new_format(pickled_class: bytes) -> RowFormat:
    return object.__new__(cloudpickle.loads(pickled_class))


@dataclass(frozen=True)
class FileFormat:
    """A row format as one file has it."""

    kind: RowFormat
    columns: dict[str, str]  # the file's column for each required or optional part that it has
    modifiers: dict[str, str] = field(default_factory=dict)  # likewise. These do not count towards a row's size.
    ignored: frozenset[str] = frozenset()  # the columns that are left out on purpose, in lower case
    kept: tuple[str, ...] = ()  # data.keep_columns
    as_chat: bool = False  # a prompt that is text becomes the user's message
    system_prompt: str = ""  # for the chats that have none
    expects_images: bool = False  # the model takes images, so a row is bad if it has one that is not read

    @cached_property
    def named(self) -> dict[str, str]:
        """The file's column for each part that it has."""
        return self.columns | self.modifiers

    @cached_property
    def _read_parts(self) -> dict[str, str]:
        """Like `named`, but without an optional part whose column is mapped to another, as by `{prompt: input}`."""
        columns = list(self.named.values())
        return {
            part: column
            for part, column in self.named.items()
            if part not in self.kind.optional or column.strip().lower() != part or columns.count(column) == 1
        }

    @cached_property
    def _part_by_spelling(self) -> dict[str, str]:
        """Every part of the format, also those that the file's first rows lack, by its column's name in lower case."""
        parts = {self.named.get(part, part).strip().lower(): part for part in self.kind.parts}
        return {spelling: part for spelling, part in parts.items() if spelling not in self.ignored}

    def by_part(self, record: Record) -> Record:
        """Give a record's values under the names of their parts, without those that are missing."""
        row = {part: record[column] for part, column in self._read_parts.items() if column in record}
        if len(row) < len(record):
            # Rows of JSON need not all have the same keys, or spell them alike.
            other_parts = {}
            for key, value in record.items():
                if key not in self.named.values() and (part := self._part_by_spelling.get(str(key).strip().lower())):
                    other_parts[part] = value
            row = other_parts | row

        row = self.kind.read_cells(row, self)
        if self.as_chat and type(row.get("prompt")) in (str, int, float) and not _is_missing(row["prompt"], False):
            row["prompt"] = [{"role": "user", "content": str(row["prompt"])}]

        modifiers = self.kind.modifiers  # in a CSV file, a row that lacks one has an empty cell
        return {part: value for part, value in row.items() if not _is_missing(value, part in modifiers)}

    def ignores(self, column: object, value: object) -> bool:
        """Tell whether this cell has no effect, although the user has not said to ignore it."""
        if column in self.kept or column in self.columns.values():
            return False
        spelling = str(column).strip().lower()
        if spelling in self._part_by_spelling:
            part = self._part_by_spelling[spelling]
            return part in self.kind.modifiers and only_shares_name(part, value)
        return spelling not in self.ignored and spelling not in self.kind.notes

    def is_unread_image(self, column: object) -> bool:
        """Tell whether a column is named as one of images, and is neither read nor ignored on purpose."""
        spelling = str(column).strip().lower()
        is_accounted_for = spelling in self._part_by_spelling or spelling in self.ignored
        return not is_accounted_for and bool(_IMAGE_COLUMN.fullmatch(spelling))

    def unread_image_problem(self, column: object) -> Problem:
        remedy = f"`columns: {{image: {column}}}` reads it"
        if "image" not in self.kind.parts:
            remedy = f"the format {self.kind.name} has no place for one, so make chats of the rows"
        return Problem(
            f"the model takes images, and would be trained without those in '{column}'",
            f"{remedy}; the source's `ignore_columns` leaves it out",
        )


def _is_missing(value: object, blank_is_missing: bool) -> bool:
    if isinstance(value, str):
        return blank_is_missing and not value
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


@dataclass(frozen=True)
class RowBatch:
    """Some rows of one file."""

    batch: pa.RecordBatch
    format: FileFormat
    holds_json: bool  # each row is one cell of JSON
    function: RowFunction | None
    images: Measured | None = None  # None if the source has no images

    @property
    def columnar(self) -> bool:
        """Whether `batch` has the format's columns, so that the rows need not become dicts."""
        return not self.holds_json and self.function is None

    @cached_property
    def records(self) -> list[Record | Problem]:
        """The rows as dicts. A row function may have made several of one row."""
        return [record for records in self._records_by_row for record in records]

    @cached_property
    def row_of_record(self) -> np.ndarray:
        """[records]: the number of the row that each comes from."""
        rows = np.arange(len(self.batch))
        return rows if self.function is None else np.repeat(rows, [len(records) for records in self._records_by_row])

    @cached_property
    def _records_by_row(self) -> list[list[Record | Problem]]:
        return records_by_row(self.batch, self.holds_json, self.function)

    @cached_property
    def _records_by_part(self) -> list[Record | Problem]:
        records = _convert_good(self.format.by_part, self.records)
        return records if self.images is None else _convert_good(mark_images, records)

    def map(self, convert: Callable[[Record], Converted]) -> list[Converted | Problem]:
        """Call `convert` on each record, with its values by part and all required parts present.

        The result has a `Problem` for a record that is bad already, and for one on which `convert` raises `BadRow`.
        """

        def check_and_convert(record: Record) -> Converted:
            for part in self.format.kind.required:
                if part not in record:
                    raise BadRow(f"'{self.format.columns[part]}' is null or missing")
            return convert(record)

        return _convert_good(check_and_convert, self._records_by_part)

    def image_references(self) -> list[list[Reference]]:
        """List each record's images."""
        return [[] if isinstance(row, Problem) else row[REFERENCES].of_both_sides for row in self._records_by_part]

    def documents(self, encoder: RowEncoder) -> Documents:
        """Apply the row format, the rows' weights and data.keep_columns. The result has a row for each of `batch`."""
        documents = self._with_declared_columns(self.format.kind.documents(self, encoder))
        weights, refused = self._read_weights()
        documents = documents.mark_bad(self._unread_images() | refused)
        if self.format.kept:
            documents = self._with_kept_columns(documents)
        if (weights != 1).any():
            documents = documents.scale_weights(np.repeat(weights, documents.row_lengths))
        if len(documents) > len(self.batch):  # the row function has made several records of some row
            documents = documents.with_columns({RECORD_NUMBERS: documents.rows[run_starts(documents.examples)]})
            documents = documents.merge_rows(np.array([len(records) for records in self._records_by_row]))
        return documents

    def _with_declared_columns(self, documents: Documents) -> Documents:
        """Check the format's columns against its declaration, and fill in those that it has not given."""
        row_format = self.format.kind
        for column, values in documents.columns.items():
            gives = f"The row format '{row_format.name}' gives the column '{column.name}'"
            if column not in _COMMON_COLUMNS and column not in row_format.output_columns:
                raise PackingError(f"{gives}, which is not in its `output_columns`.")
            value_shape = values.shape[-1:] if column.shape == ANY_WIDTH else column.shape
            shape = (documents.count(column.level), *value_shape)
            if values.shape != shape or values.dtype != column.dtype:
                raise PackingError(f"{gives} as {values.dtype} {values.shape}, and not as {column.dtype} {shape}.")
        return documents.with_columns({column: documents.column(column) for column in row_format.output_columns})

    def _unread_images(self) -> dict[int, Problem]:
        """Find the records whose only images are under a key that is not read. A table's columns are checked before."""
        if self.columnar or not self.format.expects_images:
            return {}
        problems = {}
        for number, (record, row) in enumerate(zip(self.records, self._records_by_part, strict=True)):
            if isinstance(record, Problem) or isinstance(row, Problem):
                continue
            if REFERENCES in row and row[REFERENCES].references:
                continue
            for key, value in record.items():
                if self.format.is_unread_image(key) and is_filled(value):
                    problems[number] = self.format.unread_image_problem(key)
        return problems

    def _read_weights(self) -> tuple[np.ndarray, dict[int, Problem]]:
        """Give each record's weight in the loss, and the records that a modifier rules out."""
        row_format = self.format.kind
        parts = set(OF_CHATS if row_format.has_prompts else (*ROW_WEIGHTS, *IMAGES)) & set(row_format.modifiers)
        if self.images is not None:  # images are taken, and so rule out no row
            parts -= set(IMAGES)

        weights = np.ones(len(self.batch if self.columnar else self.records))
        rows = self
        if self.columnar:  # only these columns need to become dicts
            columns = [column for part, column in self.format.modifiers.items() if part in parts]
            if not columns:
                return weights, {}
            rows = replace(self, batch=self.batch.select(columns))

        refused = {}
        for number, record in enumerate(rows._records_by_part):
            if isinstance(record, Problem) or parts.isdisjoint(record):
                continue
            modifiers = {part: value for part, value in record.items() if part in parts}
            try:
                weights[number] = row_weight(modifiers, self.format.named)
            except BadRow as bad:
                refused[number] = bad.problem
        return weights, refused

    def _with_kept_columns(self, documents: Documents) -> Documents:
        """Add a token column for each name in data.keep_columns."""
        names = self.format.kept
        mask_column = self.format.named.get("attention_mask")
        rows = self
        if self.columnar:  # only these columns need to become dicts
            read_columns = dict.fromkeys([*names, mask_column] if mask_column else names)
            rows = replace(self, batch=self.batch.select(list(read_columns)))
        is_target = documents.is_target
        columns = {Column(name, "token", np.float32): np.zeros(len(documents.ids), np.float32) for name in names}
        offsets = documents.row_offsets
        problems = {}
        for number, record in enumerate(rows.records):
            if isinstance(record, Problem) or number in documents.problems:
                continue
            start, stop = offsets[number : number + 2]
            for column, values in columns.items():
                cell = record.get(column.name)
                numbers = _numbers_by_token(cell, is_target[start:stop], record.get(mask_column or ""))
                if numbers is None:
                    reason = (
                        f"'{column.name}', in data.keep_columns, is neither a finite number nor one for each token or "
                        "each target"
                    )
                    problems[number] = Problem(reason, f"{cell!r:.40}")
                else:
                    values[start:stop] = numbers
        return documents.with_columns(columns).mark_bad(problems)


def _numbers_by_token(cell: object, is_target: np.ndarray, attention_mask: object) -> np.ndarray | None:
    """Read a cell as one number, or as a list with one for each token or each target. Give None if it is none of those.

    A token row may have padding, which its list then has too.
    """
    if isinstance(cell, list) and isinstance(attention_mask, list) and len(cell) == len(attention_mask):
        cell = list(compress(cell, attention_mask))
    items = cell if isinstance(cell, list) else [cell]
    if not set(map(type, items)) <= {float}:
        items = [number_of(item) for item in items]
    numbers = np.array(items, float)  # None becomes NaN
    if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
        return None
    return spread_over_tokens(numbers, is_target) if isinstance(cell, list) else numbers


def spread_over_tokens(numbers: np.ndarray, is_target: np.ndarray) -> np.ndarray | None:
    """Turn a number for each token, or for each target, into [tokens]. Give None for any other length.

    A first token is never a target, so the two kinds of list never have the same length.
    """
    if len(numbers) == len(is_target):
        return numbers
    if len(numbers) != is_target.sum():
        return None
    by_token = np.zeros(len(is_target))
    by_token[is_target] = numbers
    return by_token


def _convert_good(
    convert: Callable[[Record], Converted], records: Sequence[Record | Problem]
) -> list[Converted | Problem]:
    """Convert the records that are not bad already. A `BadRow` from `convert` becomes that record's `Problem`."""
    results: list[Converted | Problem] = []
    for record in records:
        try:
            results.append(record if isinstance(record, Problem) else convert(record))
        except BadRow as bad:
            results.append(bad.problem)
    return results
