"""From the config's sources to their files and formats."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from packing.config.schema import DataConfig, SourceConfig
from packing.core.errors import PackingError, brief
from packing.core.tokens import Problem
from packing.core.user_code import RowFunction, load_row_function
from packing.formats import check_types, find_format, fitting_formats
from packing.formats.base import FileFormat
from packing.sources.base import DataFile, Record, records_by_row
from packing.sources.index import Columns, Files, Index
from packing.sources.lines import LineFile
from packing.sources.listing import Listing, list_files
from packing.sources.opening import Opener, kind_of
from packing.storage.location import Location, scratch_folder
from packing.stream.read.selection import selecting
from packing.stream.read.source import SOURCES, Holdout, Source

_FIRST_ROWS = 100  # good rows whose keys stand for the columns of a file that has no schema
_SEARCHED_ROWS = 100_000
_MANY_SHARDS, _PROBED_SHARDS = 1000, 32
_SOURCES_AT_ONCE, _LOCAL_FILES_AT_ONCE, _REMOTE_FILES_AT_ONCE = 4, 4, 64  # a local path may be a network's


def open_sources(
    data: DataConfig,
    configs: Sequence[SourceConfig] | None = None,
    count_rows: bool = False,
    index: Location | None = None,
) -> tuple[Source, ...]:
    """`count_rows`: read large files of lines once, so that every row knows its number.

    `index`: where a run keeps what it has learnt of each file.
    """
    configs = data.sources if configs is None else configs
    holdout = Holdout(data.holdout, data.seed, by_content=data.version > 1) if data.holdout else None
    functions = [load_row_function(each.transform) if each.transform else None for each in configs]

    def open_one(config: SourceConfig, name: str, function: RowFunction | None) -> Source:
        try:
            return replace(
                selecting(_open(data, config, name, function, count_rows, index), data.seed), holdout=holdout
            )
        except OSError as error:
            raise PackingError(f"Cannot read {config.path}: {brief(error)}") from None

    threads = 1 if any(functions) else _SOURCES_AT_ONCE  # a row function need not bear threads
    return tuple(in_threads(open_one, list(zip(configs, _names(configs), functions, strict=True)), threads))


def in_threads(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], threads: int) -> Iterator[Any]:
    """The results in order. A few calls are queued at a time, so that an error or an interrupt ends the rest."""
    if threads == 1 or len(calls) == 1:
        yield from (function(*each) for each in calls)
        return
    with ThreadPoolExecutor(threads) as pool:
        for at in range(0, len(calls), 16 * threads):
            yield from pool.map(lambda each: function(*each), calls[at : at + 16 * threads])


def evaluation_sources(
    data: DataConfig, training: Sequence[Source], index: Location | None = None
) -> tuple[Source, ...]:
    """data.eval and the held-out rows of each training source. Every row counts once, so they have no weights."""
    held = [replace(each, holdout=replace(each.holdout, held=True)) for each in training if each.holdout]
    configured = [replace(each, holdout=None) for each in open_sources(data, data.eval, index=index)]
    names = [each.name for each in configured]
    held = [replace(each, name=f"{each.name}-holdout") if each.name in names else each for each in held]
    once = {"weight": None, "max_epochs": None}
    return tuple(replace(each, config=each.config.model_copy(update=once)) for each in configured + held)


def _open(
    data: DataConfig,
    config: SourceConfig,
    name: str,
    function: RowFunction | None,
    count_rows: bool,
    index_folder: Location | None,
) -> Source:
    listing, scratch = list_files(config, data.version), scratch_folder(data.cache_dir) / "converted"
    opener = Opener(config, scratch, lambda names: bool(fitting_formats(names, config)), True, data.version > 1)
    options = [data.version, bool(function), config.encoding, config.text_unit, config.token_dtype, config.eos_token_id]
    index = Index(index_folder, listing, options)
    opened = _alike_shards(listing, opener, name, bool(function)) if data.version > 1 else []
    if not opened:
        opened = _open_files(listing, opener, known := index.load(), name, bool(function))
        if any(file.name not in known for file, _ in opened):
            index.save(opened)
    if len({isinstance(file, LineFile) for file, _ in opened if any(file.groups)}) > 1:
        # A source's places are all rows or all bytes.
        opened = _open_files(listing, replace(opener, in_place=False), {}, name, bool(function))
    opened = [(file, columns) for file, columns in opened if columns is not None]
    files = [file.counted() if count_rows and isinstance(file, LineFile) else file for file, _ in opened]
    if function:  # what it returns is taken to be alike for every file
        keys = _first_keys(name, files, function)
        formats = [] if keys is None else [find_format(f"what {function.name} returns", list(keys), config)]
        formats = [replace(each, kept=data.keep_columns) for each in formats] * len(files)
    else:
        formats = list(_formats(opened, config, data.keep_columns))
    if not formats:
        raise PackingError(f"The source {config.path} is empty: it has no rows.")
    named = not config.name and not function and all(SOURCES in file.schema.names for file in files)
    packed_from = listing.packed_from if named and formats[0].kind.prepacked and data.version > 1 else ()
    if config.as_chat and not all("prompt" in each.kind.parts for each in formats):
        raise PackingError(
            f"`as_chat` is for rows with a prompt, and {config.path} has the format {formats[0].kind.name}."
        )
    compact = Files.of(listing.folder, files)
    return Source(name, config, compact, tuple(formats), function, listing.commit, packed_from=packed_from)


def _alike_shards(listing: Listing, opener: Opener, source: str, transformed: bool) -> list[tuple[DataFile, Columns]]:
    """Files of lines have no footer. So if many have one ending and a sample is alike, no more are opened."""
    names = list(listing.files)
    endings = {(kind_of(name), name.rpartition(".")[2]) for name in names}
    if len(names) < _MANY_SHARDS or len(endings) > 1 or kind_of(names[0]) not in ("json", "text"):
        return []
    some = replace(listing, files={name: listing.files[name] for name in names[:: len(names) // _PROBED_SHARDS]})
    probed = [(file, keys) for file, keys in _open_files(some, opener, {}, source, transformed) if keys is not None]
    kinds = [
        (type(e), getattr(e, "compression", None), fitting_formats(list(keys), opener.source)) for e, keys in probed
    ]
    if not probed or not isinstance(first := probed[0][0], LineFile) or kinds.count(kinds[0]) < len(kinds):
        return []
    shards = (first.like(listing.folder / name, name, info.size) for name, info in listing.files.items())
    return [(each, probed[0][1] if each.size else None) for each in shards]


def _open_files(
    listing: Listing, opener: Opener, known: dict[str, tuple[DataFile, Columns]], source: str, transformed: bool
) -> list[tuple[DataFile, Columns]]:
    schemas: dict[pa.Schema, pa.Schema] = {}

    def open_file(name: str) -> tuple[DataFile, Columns]:
        file = opener(listing.folder / name, name, listing.files[name].size)
        file = replace(file, schema=schemas.setdefault(file.schema, file.schema))  # shards share one
        if not any(file.groups):
            return file, None
        if file.holds_json and not transformed:
            return file, _first_keys(source, [file], None)
        blank = isinstance(file, LineFile) and len(file.groups) == 1 and not transformed
        return file, None if blank and not next(file.read(0, []), None) else tuple(file.schema.names)

    new = [name for name in listing.files if name not in known]
    threads = _LOCAL_FILES_AT_ONCE if listing.folder.is_local else _REMOTE_FILES_AT_ONCE
    opened = known | dict(zip(new, in_threads(open_file, [(name,) for name in new], threads), strict=True))
    return [opened[name] for name in listing.files]


def _formats(
    opened: list[tuple[DataFile, Columns]], config: SourceConfig, kept: tuple[str, ...]
) -> Iterator[FileFormat]:
    alike: dict[tuple[int, Columns], FileFormat] = {}
    for file, columns in opened:
        if (key := (id(file.schema), columns)) not in alike:
            alike[key] = replace(find_format(str(file.location), list(columns or ()), config), kept=kept)
            if not file.holds_json:
                check_types(str(file.location), file.schema, alike[key])
                for name in set(kept) - set(file.schema.names):
                    raise PackingError(f"{file.location} has no column '{name}', which data.keep_columns names.")
        yield alike[key]


def _first_keys(source: str, files: Sequence[DataFile], function: RowFunction | None) -> Columns:
    def records() -> Iterator[tuple[DataFile, int, Record | Problem]]:
        for file in files:
            for rows in (rows for group in range(len(file.groups)) for rows in file.read(group, file.schema.names)):
                for at in range(0, len(rows.batch), _FIRST_ROWS):
                    converted = records_by_row(rows.batch.slice(at, _FIRST_ROWS), file.holds_json, function)
                    yield from ((file, int(rows.numbers[at + i]), e) for i, own in enumerate(converted) for e in own)

    keys: dict[str, None] = {}
    good, first = 0, None
    for file, number, record in islice(records(), _SEARCHED_ROWS):
        if isinstance(record, Problem):
            first = first or f"{file.where(number)}: {record}"
            continue
        keys |= dict.fromkeys(map(str, record))
        good += 1
        if good == _FIRST_ROWS:
            break
    if first and not good:
        raise PackingError(f"The source '{source}' yields nothing: none of its first rows can be used. {first}.")
    return tuple(keys) if good else None


def _names(configs: Sequence[SourceConfig]) -> list[str]:
    """The names given, else the last plain part of each path, numbered where two are alike."""
    taken = [config.name for config in configs if config.name]
    for name in taken:
        if taken.count(name) > 1:
            raise PackingError(f"Two sources have the name '{name}'.")
    names = []
    for config in configs:
        name = config.name or ""
        if not name:
            path = Location.of(config.path)
            while set(path.name) & set("*?"):
                path = path.parent
            name = stem = path.name.partition("@")[0].partition(".")[0] or "source"
            copies = 1
            while name in taken:
                copies += 1
                name = f"{stem}-{copies}"
            taken.append(name)
        names.append(name)
    return names
