"""Rows that are already tokenized."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.core.tokens import IGNORE, REJECTED, WEIGHTS, Documents, Problem, offsets_of, ranges, sums
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat import RowEncoder
from packing.formats.modifiers import HEAVIEST, ROW_WEIGHTS
from packing.formats.placeholders import REFERENCES, looked_up, with_image_keys
from packing.sources.base import BadRow, Record, integers, is_list, parse_json

_MASKS = ("assistant_masks", "assistant_mask", "completion_mask", "loss_mask", "label_mask")
_WEIGHTS = (*_MASKS, "loss_scale", WEIGHTS)  # each multiplies a token's part in the loss
_OF_ROWS = (*ROW_WEIGHTS, "images", REFERENCES)


class TokenIds(RowFormat):
    name, tokenized = "tokens", True
    required: tuple[str, ...] = ("input_ids",)
    optional: tuple[str, ...] = ("labels", "attention_mask")
    modifiers: tuple[str, ...] = (*ROW_WEIGHTS, *_WEIGHTS, "position_ids", "seq_lengths")

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        named = {part: column for part, column in rows.format.named.items() if part not in _OF_ROWS}
        lists, problems = (
            ({part: rows.batch[each] for part, each in named.items()}, {}) if rows.columnar else _lists(rows)
        )
        for part in self.required + self.optional if rows.columnar else ():
            for row in np.flatnonzero(integers(lists[part].is_null())).tolist() if part in lists else ():
                problems.setdefault(row, Problem(f"'{named[part]}' is null"))
        reader = _Reader(lists, {part: f"'{named.get(part, part)}'" for part in lists}, problems)
        documents = reader.documents(encoder.text.tokenizer.vocab_size)
        if rows.images and (processor := encoder.processor):
            images = rows.map(lambda row: looked_up(row[REFERENCES][0], rows.images or {}))
            documents = documents.without({row: each for row, each in enumerate(images) if isinstance(each, Problem)})
            images = [[] if isinstance(each, Problem) else each for each in images]
            documents = with_image_keys(documents, images, processor.token, processor.frame)
        if not self.segmented:
            return documents
        columns = dict(documents.token_columns)
        columns["marks"] = documents.segment_ends(columns.pop("starts", np.zeros(len(documents.ids), bool)))
        return replace(documents, token_columns=columns)

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        item = kind.value_type if is_list(kind) else pa.string()
        flags = item == pa.bool_() and part in (*_WEIGHTS, "attention_mask", REJECTED)
        if pa.types.is_integer(item) or item == pa.null() or flags or part in _OF_ROWS:
            return None
        return (
            "lists of integers" if part not in _WEIGHTS else None if pa.types.is_floating(item) else "lists of numbers"
        )


class Packed(TokenIds):
    """What `pack` writes."""

    name, optional = "packed", ("labels",)
    required: tuple[str, ...] = ("input_ids", "seq_lengths")
    modifiers = (*ROW_WEIGHTS, *_WEIGHTS, "position_ids", "attention_mask", "images")
    notes = ("sources", "files", "rows", "continues")
    segmented = prepacked = True


class _Reader:
    """Each part becomes an array with a value for each id. A bad row's values mean nothing, and go at the end."""

    def __init__(self, lists: dict[str, pa.Array], names: dict[str, str], problems: dict[int, Problem]) -> None:
        self.lists, self.names, self.problems = lists, names, problems
        self.ids, self.lengths, _ = self._flat("input_ids")
        self.offsets = offsets_of(self.lengths)

    def documents(self, vocab_size: int) -> Documents:
        """`input_ids` as they are, less the tokens that `attention_mask` marks as padding."""
        real, numbers = np.ones(len(self.ids), bool), self._segment_numbers()
        values = {"input_ids": self.ids} | {
            part: self._aligned(part, self.ids) for part in {"labels"} & set(self.lists)
        }
        if "attention_mask" in self.lists:
            mask = self._aligned("attention_mask", real)
            self._flag("attention_mask", mask, (mask < 0) | (mask > 1), "is not all 0 or 1")
            real = mask != 0
        for part, each in values.items():
            outside = real & ((each < 0) | (each >= vocab_size)) & ((each != IGNORE) | (part != "labels"))
            self._flag(part, each, outside, f"has an id outside the vocabulary of {vocab_size}")
        weights = self._weights(real)
        if "position_ids" in self.lists:
            numbers = (0 if numbers is None else numbers) + self._restarts(real).cumsum()
        if self.problems:
            real &= np.repeat(~np.isin(np.arange(len(self.lengths)), list(self.problems)), self.lengths)
        kept, lengths = (slice(None), self.lengths) if real.all() else (real, sums(real, self.offsets))
        columns = {"labels": values["labels"][kept].astype(np.int32)} if "labels" in values else {}
        if REJECTED in self.lists:
            columns[REJECTED] = self._aligned(REJECTED, ~real)[kept] != 0
        if numbers is not None:
            starts = np.diff(numbers[kept], prepend=0) != 0
            starts[offsets_of(lengths)[:-1][lengths > 0]] = False
            columns |= {"starts": starts} if starts.any() else {}
        documents = Documents(self.ids[kept].astype(np.int32), lengths, columns, problems=self.problems)
        return documents if weights is None else documents.weighed(weights[kept])

    def _weights(self, real: np.ndarray) -> np.ndarray | None:
        weights = None
        for part in [part for part in _WEIGHTS if part in self.lists]:
            each = self._aligned(part, np.ones(len(self.ids)))
            self._flag(part, each, real & ~((each >= 0) & (each <= HEAVIEST)), f"is not all from 0 to {HEAVIEST:,.0f}")
            weights = each if weights is None else weights * each
        return weights

    def _segment_numbers(self) -> np.ndarray | None:
        if "seq_lengths" not in self.lists:
            return None
        sizes, counts, given = self._flat("seq_lengths")
        edges = offsets_of(counts)
        wrong = given & ((sums(sizes, edges) != self.lengths) | (sums(sizes < 1, edges) > 0))
        for row in np.flatnonzero(wrong).tolist():
            self._bad(row, "seq_lengths", "does not add up to the row's length")
        places = offsets_of(sizes)[:-1] + np.repeat(self.offsets[:-1] - offsets_of(sizes)[edges[:-1]], counts)
        return np.bincount(places[np.repeat(~wrong, counts)], minlength=len(self.ids)).cumsum()

    def _restarts(self, real: np.ndarray) -> np.ndarray:
        """Where a document's positions begin. Within one they must count up, since the model will be given such."""
        row = np.repeat(np.arange(len(self.lengths)), self.lengths)
        positions = self._aligned("position_ids", real.cumsum())
        at = np.flatnonzero(real)
        first = np.diff(row[at], prepend=-1) != 0
        jumps = ~first & (np.diff(positions[at], prepend=0) != 1)
        restarts, strange = np.zeros((2, len(real)), bool)
        restarts[at] = jumps
        strange[at] = jumps & (positions[at] > positions[at[first]][first.cumsum() - 1])
        self._flag("position_ids", positions, strange, "neither counts up nor starts again")
        return restarts

    def _flat(self, part: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values, how many each row has, and whether it has the part at all."""
        lists = self.lists[part]
        lists = lists.cast(pa.list_(pa.int64())) if lists.type == pa.null() else lists
        sizes, items, given = integers(pc.list_value_length(lists)), lists.flatten(), integers(lists.is_valid()) > 0
        for row in (
            np.flatnonzero(sums(integers(items.is_null()), offsets_of(sizes))).tolist() if items.null_count else ()
        ):
            self._bad(row, part, "holds a null")
        return items.fill_null(0).to_numpy() if pa.types.is_floating(items.type) else integers(items), sizes, given

    def _aligned(self, part: str, default: np.ndarray) -> np.ndarray:
        values, sizes, given = self._flat(part)
        fits = given & (sizes == self.lengths)
        if fits.all():
            return values
        for row in np.flatnonzero(given & ~fits).tolist():
            reason = f"has another length than {self.names['input_ids']}"
            self._bad(row, part, reason, f"{sizes[row]} against {self.lengths[row]}")
        aligned = default.astype(np.result_type(default, values))
        aligned[ranges(self.offsets[:-1][fits], sizes[fits])] = values[np.repeat(fits, sizes)]
        return aligned

    def _flag(self, part: str, values: np.ndarray, bad: np.ndarray, reason: str) -> None:
        at = np.flatnonzero(bad)
        rows, firsts = np.unique(np.searchsorted(self.offsets, at, side="right") - 1, return_index=True)
        for row, token in zip(rows.tolist(), at[firsts].tolist(), strict=True):
            self._bad(row, part, reason, f"{values[token]} at index {token - self.offsets[row]}")

    def _bad(self, row: int, part: str, reason: str, detail: str = "") -> None:
        self.problems.setdefault(row, Problem(f"{self.names[part]} {reason}", detail))


def _lists(rows: RowBatch) -> tuple[dict[str, pa.Array], dict[int, Problem]]:
    """Every part that any row has. It is null in the others."""

    def arrays_of(row: Record) -> dict[str, np.ndarray]:
        given = {part: each for part, each in row.items() if part not in _OF_ROWS}
        return {part: _numbers(each, part, rows.format.named.get(part, part)) for part, each in given.items()}

    arrays = rows.map(arrays_of)
    problems = {index: each for index, each in enumerate(arrays) if isinstance(each, Problem)}
    arrays = [{} if index in problems else each for index, each in enumerate(arrays)]
    kinds = {part: pa.float64() if part in _WEIGHTS else pa.int64() for row in [["input_ids"], *arrays] for part in row}
    return {part: pa.array([row.get(part) for row in arrays], pa.large_list(kinds[part])) for part in kinds}, problems


def _numbers(value: object, part: str, column: str) -> np.ndarray:
    try:
        array = np.asarray(parse_json(value, f"'{column}'") if isinstance(value, str) else value)
        if array.ndim == 1 and (array.dtype.kind in "iub" + "f" * (part in _WEIGHTS) or not len(array)):
            return array.astype(np.float64 if part in _WEIGHTS else np.int64)
    except ValueError:
        pass
    raise BadRow(f"'{column}' is not a list of {'numbers' if part in _WEIGHTS else 'integers'}")
