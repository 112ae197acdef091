"""Which row format a file has, and which column plays which part in it."""

from dataclasses import dataclass

import pyarrow as pa

from packing.config import SourceConfig
from packing.data.files import DataFile
from packing.errors import PackingError, suggestion

# For each format: the parts that it needs, then those that it can use.
_PARTS = {
    "text": (("text",), ()),
    "tokens": (("input_ids",), ("labels", "attention_mask")),
}


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: dict[str, str]  # part → the file's column


def find_format(file: DataFile, source: SourceConfig) -> RowFormat:
    present = file.schema.names
    listing = f"Its columns are: {', '.join(present)}."
    known = {part for needed, usable in _PARTS.values() for part in needed + usable}
    for part, column in source.columns.items():
        if part not in known:
            hint = suggestion(part, known) or f" The keys are: {', '.join(sorted(known))}."
            raise PackingError(f"Unknown key '{part}' in the columns of {source.path}.{hint}")
        if column not in present:
            raise PackingError(f"{file.location} has no column '{column}'. {listing}")
    columns = {part: part for part in known if part in present} | source.columns
    names = [
        name
        for name, (needed, usable) in _PARTS.items()
        if source.format in ("auto", name) and set(needed) <= set(columns) and set(source.columns) <= {*needed, *usable}
    ]
    if not names:
        wanted = [needed[0] for name, (needed, _) in _PARTS.items() if source.format in ("auto", name)]
        raise PackingError(
            f"{file.location} has no column {' or '.join(map(repr, wanted))}. {listing} "
            f"Name the one to use, such as `columns: {{{wanted[0]}: {present[0] if present else 'body'}}}`."
        )
    if len(names) > 1:
        raise PackingError(
            f"The columns of {file.location} fit the formats {' and '.join(names)}. Set the source's `format` to one."
        )
    needed, usable = _PARTS[names[0]]
    found = RowFormat(names[0], {part: columns[part] for part in needed + usable if part in columns})
    _check_types(file, found)
    return found


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
    )


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _check_types(file: DataFile, found: RowFormat) -> None:
    for part, column in found.columns.items():
        if file.schema.names.count(column) > 1:
            raise PackingError(f"{file.location} has two columns named '{column}'.")
        kind = file.schema.field(column).type
        if found.name == "text":
            fits, wanted = is_text(kind), "text"
        else:
            item = kind.value_type if is_list(kind) else pa.string()
            fits = pa.types.is_integer(item) or item == pa.null() or (item == pa.bool_() and part == "attention_mask")
            wanted = "lists of integers"
        if not fits and kind != pa.null():
            raise PackingError(f"The column '{column}' of {file.location} holds {kind}, but {part} needs {wanted}.")
