"""The table of row formats, and telling from a file's columns which one it has."""

import pyarrow as pa

from packing.config.schema import SourceConfig
from packing.core.errors import PackingError, suggestion
from packing.formats.alpaca import Alpaca
from packing.formats.base import FileFormat, RowFormat
from packing.formats.messages import Messages
from packing.formats.modifiers import REJECTED
from packing.formats.preference import PREFERENCE, PackedPairs, Preference, RejectedResponse
from packing.formats.prompt_completion import PromptCompletion
from packing.formats.text import PlainText, Segments
from packing.formats.tokens import Packed, TokenIds

FORMATS: list[RowFormat] = [
    PlainText(),
    TokenIds(),
    Packed(),
    Messages("messages", "messages"),
    Messages("sharegpt", "conversations"),
    Messages("pairs", "conversation"),
    Alpaca("alpaca", "instruction", "output"),
    PromptCompletion(),
    Alpaca("query_response", "query", "response", fallback=True),
    Segments(),
    Preference(),
    RejectedResponse(),
    PackedPairs(),
]
_NEED_OBJECTIVE = "need train.objective=dpo or its like"


def fitting_formats(present: list[str], source: SourceConfig) -> list[FileFormat]:
    """Names match whatever their case, though an exact match wins. So does a format that requires all of another's."""
    ignored = {name.strip().lower() for name in source.ignore_columns}
    mapped = {name.strip().lower() for name in source.columns.values()}
    one_side = any(name.startswith(("chosen", "rejected")) for name in mapped)  # of a preference pair, on purpose
    if one_side and source.format != PREFERENCE:
        ignored |= set(REJECTED) - mapped
    present = [name for name in present if name.strip().lower() not in ignored]
    by_name = {name.strip().lower(): name for name in present} | {name: name for name in present}
    wanted = {part: part for part in _parts()} | source.columns
    columns = {part: by_name.get(name) or by_name.get(name.lower()) for part, name in wanted.items()}
    if not all(columns[part] for part in source.columns):
        return []
    kinds = [
        kind
        for kind in _allowed(source)
        if all(columns[part] for part in kind.required) and set(source.columns) <= set(kind.parts)
    ]
    kinds = [kind for kind in kinds if not kind.fallback] or kinds

    def of_file(kind: RowFormat) -> FileFormat:
        own = {part: column for part in kind.required + kind.optional if (column := columns[part])}
        taken = {*own.values(), *(columns[part] for part in source.columns)}
        free = [part for part in kind.modifiers if part in source.columns or columns[part] not in taken]
        return FileFormat(
            kind,
            own,
            {part: column for part in free if (column := columns[part])},
            frozenset(ignored),
            as_chat=source.as_chat,
        )

    return [of_file(kind) for kind in kinds if not any(set(kind.required) < set(other.required) for other in kinds)]


def find_format(where: str, present: list[str], source: SourceConfig) -> FileFormat:
    for part in set(source.columns) - _parts():
        hint = suggestion(part, _parts()) or f" The keys are: {', '.join(sorted(_parts()))}."
        raise PackingError(f"Unknown key '{part}' in the columns of {source.path}.{hint}")
    fitting = fitting_formats(present, source)
    if len(fitting) > 1:
        names = " and ".join(each.kind.name for each in fitting)
        raise PackingError(f"The columns of {where} fit the formats {names}. Set the source's `format` to one.")
    lower = {name.strip().lower() for name in present} - {name.lower() for name in source.ignore_columns}
    if {"seq_lengths", "continues", "rejected"} <= lower and source.format != PREFERENCE:
        raise PackingError(f"{where} holds packed preference pairs, which {_NEED_OBJECTIVE}.")
    if fitting:
        return fitting[0]
    listing = f"Its columns are: {', '.join(name[:60] for name in present[:40]) or 'none'}."
    for column in source.columns.values():
        if column.lower() in (name.lower() for name in source.ignore_columns):
            raise PackingError(f"The column '{column}' of {where} is in both `columns` and `ignore_columns`.")
        if column.lower() not in (name.strip().lower() for name in present):
            raise PackingError(f"{where} has no column '{column}'. {listing}")
    if source.format == PREFERENCE:
        raise PackingError(
            f"{where} lacks the columns of preference pairs, chosen + rejected, which this train.objective needs. "
            f"{listing} Say which to use in the source's `columns`, such as {{chosen: good, rejected: bad}}."
        )
    if {"chosen", "rejected"} <= lower and not source.columns:
        raise PackingError(
            f"{where} holds preference pairs, in 'chosen' and 'rejected', which {_NEED_OBJECTIVE}. For the "
            "chosen answers alone, set the source's `columns`, such as to {completion: chosen} or {messages: chosen}."
        )
    needs = "; ".join(" + ".join(kind.required) for kind in _allowed(source))
    raise PackingError(
        f"{where} lacks the columns of a known format ({needs}). {listing} Say which to use in the "
        "source's `columns`, such as {text: body} or {prompt: question, completion: answer}."
    )


def check_types(where: str, schema: pa.Schema, file_format: FileFormat) -> None:
    for part, column in file_format.named.items():
        if schema.names.count(column) > 1:
            raise PackingError(f"{where} has two columns named '{column}'.")
        kind = schema.field(column).type
        if kind != pa.null() and (wanted := file_format.kind.expected_type(part, kind)):
            raise PackingError(f"The column '{column}' of {where} holds {kind}, but {part} needs {wanted}.")


def _allowed(source: SourceConfig) -> list[RowFormat]:
    if source.format == "auto":
        return [kind for kind in FORMATS if kind.name != PREFERENCE]
    if kinds := [kind for kind in FORMATS if kind.name == source.format]:
        return kinds
    names = ", ".join(dict.fromkeys(kind.name for kind in FORMATS))
    raise PackingError(f"The `format` of {source.path} should be auto or one of {names}, not '{source.format}'.")


def _parts() -> set[str]:
    return {part for kind in FORMATS for part in kind.parts}
