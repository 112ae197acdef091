"""Rows that the caller holds in memory, as data files that the row formats can read. Nothing is written."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError, brief
from packing.core.json_cells import as_json_cell
from packing.sources.base import DataFile, Rows
from packing.sources.column_types import is_list
from packing.sources.records import JSON_COLUMN, BadRow
from packing.storage.location import Location

ROWS = "rows"  # what messages call them
_ACCEPTED = "a list of dicts, a pandas or Arrow table, or a datasets.Dataset"
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


@dataclass(frozen=True)
class MemoryFile(DataFile):
    """It has one group."""

    batch: pa.RecordBatch
    numbers: np.ndarray  # [rows]: the place of each among all that the caller gave

    @classmethod
    def of(cls, batch: pa.RecordBatch, numbers: np.ndarray, holds_json: bool = False) -> "MemoryFile":
        return cls(
            location=Location("", ROWS),
            name=ROWS,
            size=0,
            digest="",
            schema=batch.schema,
            groups=(len(numbers),),
            holds_json=holds_json,
            batch=batch,
            numbers=numbers,
        )

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        yield Rows(self.batch.select(columns), np.arange(len(self.numbers)), self.numbers)

    def where(self, number: int, exact: bool = False) -> str:
        return name_row(number)


def name_row(number: int) -> str:
    return f"{ROWS}[{number}]"


class AlikeRows(ABC):
    """Those of the caller's rows that have the same columns, and so the same row format."""

    columns: tuple[str, ...]
    numbers: np.ndarray  # as in `MemoryFile`

    @abstractmethod
    def as_columns(self, columns: list[str]) -> MemoryFile | None:
        """Return these columns as an Arrow table, or None if the cells of one are not all of a type."""

    @abstractmethod
    def as_file(self, columns: list[str]) -> MemoryFile:
        """Return these columns in the form that leaves every cell as it is."""

    @abstractmethod
    def cells(self, column: str) -> Iterator[Any]:
        """Yield each row's cell, with any array or tensor as a list or a number."""

    def first_cell(self, column: str) -> Any:
        """Return the first cell that is not null."""
        return next((cell for cell in self.cells(column) if cell is not None), None)


class _Table(AlikeRows):
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.columns = tuple(table.column_names)
        self.numbers = np.arange(len(table))

    def as_columns(self, columns: list[str]) -> MemoryFile:
        arrays = [_in_usual_type(self._table[column].combine_chunks()) for column in columns]
        return MemoryFile.of(pa.record_batch(arrays, columns), self.numbers)

    def as_file(self, columns: list[str]) -> MemoryFile:
        return self.as_columns(columns)

    def cells(self, column: str) -> Iterator[Any]:
        return (cell.as_py() for cell in self._table[column])


def _in_usual_type(array: pa.Array) -> pa.Array:
    """Cast the types that tables have in memory, and that no parquet file gives."""
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if is_list(array.type) and pa.types.is_float16(array.type.value_type):
        return array.cast(pa.large_list(pa.float32()))
    return array


class _Dicts(AlikeRows):
    def __init__(self, columns: tuple[str, ...], rows: list[Mapping[str, Any]], numbers: list[int]) -> None:
        self._rows = rows
        self.columns = columns
        self.numbers = np.array(numbers)

    def as_columns(self, columns: list[str]) -> MemoryFile | None:
        try:
            arrays = [pa.array([_off_device(row[column]) for row in self._rows]) for column in columns]
        except _CONVERSION_ERRORS:
            return None
        return MemoryFile.of(pa.record_batch(arrays, columns), self.numbers)

    def as_file(self, columns: list[str]) -> MemoryFile:
        """Write lines of JSON. Arrow would give every message, and every tool call, the keys of all the others."""
        lines = []
        for number, row in zip(self.numbers.tolist(), self._rows, strict=True):
            try:
                lines.append(json.dumps({column: row[column] for column in columns}, default=as_json_cell).encode())
            except (TypeError, ValueError, RecursionError) as error:
                raise PackingError(f"{name_row(number)} cannot be read: {brief(error)}.") from None
        batch = pa.record_batch([pa.array(lines, pa.large_binary())], [JSON_COLUMN])
        return MemoryFile.of(batch, self.numbers, holds_json=True)

    def cells(self, column: str) -> Iterator[Any]:
        for row in self._rows:
            cell = _off_device(row[column])
            yield cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def _is_a(value: Any, module: str, class_name: str) -> bool:
    """Tell whether a value is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _off_device(cell: Any) -> Any:
    """Turn a torch tensor into an array or a number, and leave any other cell as it is."""
    if not _is_a(cell, "torch", "Tensor"):
        return cell
    tensor = cell.detach().cpu()
    array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return array if array.ndim else array.item()


def as_plain(value: Any) -> Any:
    """Give a value in JSON's types, whatever tuples, arrays and tensors it has. Raises `BadRow` if it has none."""
    try:
        return json.loads(json.dumps(value, default=as_json_cell, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow("it cannot be read", brief(error)) from None


def list_rows(table: Any, name: str) -> Any:
    """Give the rows of a table, or of a dict of lists, as dicts, and any other value as it is. `name` is for errors."""
    if _is_a(table, "pandas", "DataFrame"):
        return _from_pandas(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return table.to_pylist()
    return _from_columns(table, name) if isinstance(table, Mapping) else table


def sort_by_columns(rows: Any) -> list[AlikeRows]:
    """Divide the caller's rows into those that have the same columns. A dict's key whose value is None is none."""
    if _is_a(rows, "datasets", "Dataset"):
        rows = _from_dataset(rows)
    elif _is_a(rows, "pandas", "DataFrame"):
        rows = _from_pandas(rows)
    if isinstance(rows, pa.RecordBatch):
        rows = pa.Table.from_batches([rows])
    if isinstance(rows, pa.Table):
        return [_Table(rows)] if len(rows) else []
    if isinstance(rows, Mapping):
        rows = _from_columns(rows, ROWS)
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise PackingError(f"`{ROWS}` should be {_ACCEPTED}, not {type(rows).__name__}.")

    by_columns: dict[tuple[str, ...], tuple[list[Mapping[str, Any]], list[int]]] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise PackingError(f"{name_row(number)} should be a dict of columns, not {type(row).__name__}.")
        columns = tuple(sorted(key for key, cell in row.items() if cell is not None and isinstance(key, str)))
        alike, numbers = by_columns.setdefault(columns, ([], []))
        alike.append(row)
        numbers.append(number)
    return [_Dicts(columns, alike, numbers) for columns, (alike, numbers) in by_columns.items()]


def _from_dataset(dataset: Any) -> pa.Table | list[dict[str, Any]]:
    """Give the rows that indexing it gives. Another format would discard its transform and its choice of columns."""
    view = dataset.format
    if view["type"] == "custom":
        return list(dataset)
    table = dataset.with_format("arrow")[:]
    return table if view["output_all_columns"] else table.select(view["columns"])


def _from_pandas(frame: Any) -> list[dict[str, Any]]:
    """Give dicts, since a cell may hold any object. A frame has NaN where a row lacks a cell."""
    is_sparse = {column for column in frame.columns if frame[column].dtype.kind not in "iufb"}
    present = frame.notna().to_dict("records")
    return [
        {column: cell for column, cell in row.items() if has_cell[column] or column not in is_sparse}
        for row, has_cell in zip(frame.to_dict("records"), present, strict=True)
    ]


def _from_columns(columns: Mapping[str, Any], name: str) -> Sequence[dict[str, Any]]:
    """Read a dict of equally long lists, such as a slice of a `datasets.Dataset`."""
    are_lists = all(hasattr(cells, "__len__") and not isinstance(cells, str | bytes) for cells in columns.values())
    if not are_lists or len({len(cells) for cells in columns.values()}) > 1:
        raise PackingError(f"`{name}` should be {_ACCEPTED}. For a single row, give [row].")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
