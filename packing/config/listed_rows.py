"""A source that is a list of dicts. It is written as JSON lines, since its rows need not have the same keys."""

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from packing.config.data import SourceConfig
from packing.config.foreign_keys import foreign_hint
from packing.core.errors import PackingError, brief
from packing.core.json_cells import as_json_cell

_USUAL_COLUMNS = {"text", "messages", "conversations", "prompt", "instruction", "chosen", "input_ids"}
_COLUMN_NAME = re.compile(r"[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class ListedRows:
    """Holds the list, so that nothing takes it for a part of the config's tree."""

    rows: Sequence[Any]

    def write(self, sink: IO[bytes], key: str) -> None:
        """Write a line for each row. `key` is the source's place in the config, for errors."""
        if not self.rows:
            raise PackingError(f"{key} is a list with no rows.")
        for number, row in enumerate(self.rows):
            if not isinstance(row, Mapping):
                raise PackingError(
                    f"{key}, row {number}: a row should be a dict, such as {{'text': ...}}, and this is "
                    f"{row!r:.60}. To read several files, make each a source, or name them with a glob."
                )
            try:
                sink.write(_json_line(row))
            except (TypeError, ValueError, RecursionError) as error:
                raise PackingError(f"{key}, row {number}: {_name_bad_cell(row)}{brief(error)}.") from None


def hold_listed_rows(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's tree with each source that is a list of rows as `ListedRows`. `tree` is not changed."""
    data = tree.get("data")
    if not isinstance(data, Mapping):
        return dict(tree)
    held = {key: _hold_sources(data[key]) for key in ("sources", "eval") if key in data}
    return {**tree, "data": {**data, **held}}


def _hold_sources(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return _hold_source(given)
    if given and _is_row(given[0]):
        return [ListedRows(given)]
    return [_hold_source(entry) for entry in given]


def _hold_source(entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return ListedRows(entry)
    if isinstance(entry, Mapping) and isinstance(entry.get("path"), list | tuple):
        return {**entry, "path": ListedRows(entry["path"])}
    return entry


def _is_row(entry: Any) -> bool:
    """Tell a row from a source's keys, also if those are misspelt or another trainer's."""
    if not isinstance(entry, Mapping):
        return False
    keys = [str(key) for key in entry]
    usual_cells = [entry[key] for key in _USUAL_COLUMNS.intersection(keys)]
    # {path: a.jsonl, text: body} is a source that lacks `columns`. As a row, it would train on the word "body".
    names_columns = "path" in keys and all(
        isinstance(cell, str) and _COLUMN_NAME.fullmatch(cell) for cell in usual_cells
    )
    if usual_cells and not names_columns:
        return True
    if difflib.get_close_matches("path", keys, cutoff=0.75):
        return False
    return any(key not in SourceConfig.model_fields and not foreign_hint(key) for key in keys)


def _json_line(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=_as_json_value).encode() + b"\n"


def _as_json_value(value: Any) -> Any:
    # The file is written elsewhere, so a relative path would no longer lead to the user's file.
    return os.path.abspath(value) if isinstance(value, os.PathLike) else as_json_cell(value)


def _name_bad_cell(row: Mapping[str, Any]) -> str:
    for column, cell in row.items():
        try:
            _json_line(cell)
        except (TypeError, ValueError, RecursionError):
            return f"in '{column}', "
    return ""
