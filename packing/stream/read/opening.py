"""Opening the config's sources: listing their files, and finding each file's row format."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeVar

import pyarrow as pa

from packing.config.data import DataConfig, SourceConfig
from packing.core.console import notice
from packing.core.errors import PackingError, brief, suggestion
from packing.core.problems import Problem
from packing.core.user_code import RowFunction, load_row_function
from packing.formats import check_types, find_format, fitting_formats
from packing.formats.base import FileFormat
from packing.sources.base import DataFile
from packing.sources.index import Columns, Files, Index
from packing.sources.listing import Listing, list_files
from packing.sources.opening import Opener, kind_of
from packing.sources.records import Record, records_by_row
from packing.sources.text.lines import LineFile
from packing.storage.location import Location
from packing.stream.read.grouping import with_known_grouping
from packing.stream.read.overlap import EvaluationFiles, is_on_purpose, refuse_overlaps
from packing.stream.read.selection import select_rows
from packing.stream.read.source import SOURCES, Holdout, Source
from packing.stream.settings import NEW_STREAM, Conventions

Item = TypeVar("Item")
Result = TypeVar("Result")
OpenedFile = tuple[DataFile, Columns]  # the columns are None if the file has no rows

# The keys of so many good rows stand for the columns of a file with no schema. They are sought among so many rows.
_ROWS_FOR_KEYS = 100
_MAX_SEARCHED_ROWS = 100_000
# Of at least so many shards of lines, only about so many are opened, provided that those are alike.
_MANY_SHARDS = 1000
_PROBED_SHARDS = 32

_SOURCES_AT_ONCE = 4
_LOCAL_FILES_AT_ONCE = 4  # more than one, since a local path may be on a network filesystem
_REMOTE_FILES_AT_ONCE = 64
_QUEUED_CALLS_PER_THREAD = 16


def open_sources(
    data: DataConfig,
    configs: Sequence[SourceConfig] | None = None,
    count_rows: bool = False,
    index: Location | None = None,
    conventions: Conventions = NEW_STREAM,
) -> tuple[Source, ...]:
    """Open `configs` to train on, which are data.sources by default. The files of data.eval are left out of them.

    `count_rows` reads large files of lines once, so that every row knows its number. `index` is the folder in which
    a run keeps what it has learnt of each file, so that resuming need not open them all again.
    """
    configs = data.sources if configs is None else configs
    sources = _open_all(data, configs, data.eval, count_rows=count_rows, index=index, conventions=conventions)
    holdout = Holdout(data.holdout, data.seed, by=conventions.holdout_by) if data.holdout else None
    return tuple(replace(source, holdout=holdout) for source in sources)


def open_eval_sources(
    data: DataConfig, index: Location | None = None, conventions: Conventions = NEW_STREAM
) -> tuple[Source, ...]:
    """Open data.eval."""
    return _open_all(data, data.eval, eval_entries=[], count_rows=False, index=index, conventions=conventions)


def evaluation_sources(
    data: DataConfig, training: Sequence[Source], index: Location | None = None, conventions: Conventions = NEW_STREAM
) -> tuple[Source, ...]:
    """Open data.eval, and add the held-out rows of each training source. Refuses rows that are also trained on."""
    sources = list(open_eval_sources(data, index, conventions))
    if conventions.strict_splits:
        refuse_overlaps(training, sources)
    configured_names = {source.name for source in sources}
    for source in training:
        if source.holdout:
            name = f"{source.name}-holdout" if source.name in configured_names else source.name
            sources.append(replace(source, name=name, holdout=replace(source.holdout, held=True)))
    every_row_once = {"weight": None, "max_epochs": None}
    return tuple(replace(source, config=source.config.model_copy(update=every_row_once)) for source in sources)


def _open_all(
    data: DataConfig,
    configs: Sequence[SourceConfig],
    eval_entries: Sequence[SourceConfig],
    *,
    count_rows: bool,
    index: Location | None,
    conventions: Conventions,
) -> tuple[Source, ...]:
    """Open `configs`, without the files of `eval_entries`."""
    functions = [load_row_function(config.transform) if config.transform else None for config in configs]
    names = _source_names(configs)
    evaluated = [(entry, EvaluationFiles.of(entry)) for entry in eval_entries if conventions.strict_splits]

    def open_source(number: int) -> Source:
        config = configs[number]
        to_leave_out = [files for entry, files in evaluated if not is_on_purpose(config, entry)]

        def is_evaluated(location: Location, size: int) -> bool:
            return any(files.includes(location, size) for files in to_leave_out)

        try:
            source = _open_source(
                data,
                config,
                listing=list_files(config, is_evaluated if to_leave_out else None, conventions.strict_splits),
                name=names[number],
                function=functions[number],
                count_rows=count_rows,
                index_folder=index,
                conventions=conventions,
            )
            return with_known_grouping(select_rows(source, data.seed), conventions)
        except OSError as error:
            raise PackingError(f"Cannot read {config.path}: {brief(error)}") from None

    threads = 1 if any(functions) else _SOURCES_AT_ONCE  # a row function need not be thread-safe
    return tuple(map_in_threads(open_source, range(len(configs)), threads))


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    """Yield the results in order. Only a few calls are queued at a time, so that an error or Ctrl-C ends the rest."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
        return
    batch_size = _QUEUED_CALLS_PER_THREAD * threads
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), batch_size):
            yield from pool.map(function, items[start : start + batch_size])


def _open_source(
    data: DataConfig,
    config: SourceConfig,
    *,
    listing: Listing,
    name: str,
    function: RowFunction | None,
    count_rows: bool,
    index_folder: Location | None,
    conventions: Conventions,
) -> Source:
    for text in listing.notices:
        notice(text)
    streams_shards = conventions.streams_shards
    opener = Opener(
        source=config,
        cache_dir=data.cache_dir,
        is_header=lambda names: bool(fitting_formats(names, config)),
        in_place=True,
        compressed_in_place=streams_shards,
        assumed_encoding=conventions.assumed_encoding,
        markdown_unit=conventions.markdown_unit,
    )
    transformed = function is not None
    # An index is valid only under the options that it was made with.
    options = [streams_shards, transformed, config.encoding, config.text_unit, config.token_dtype, config.eos_token_id]
    options += [conventions.assumed_encoding, conventions.markdown_unit]
    index = Index(index_folder, listing, options)

    opened = _assume_alike_shards(listing, opener, name, transformed) if streams_shards else None
    if not opened:
        known = index.load()
        opened = _open_files(listing, opener, known, name, transformed)
        if any(file.name not in known for file, _ in opened):
            index.save(opened)
    if len({isinstance(file, LineFile) for file, _ in opened if any(file.groups)}) > 1:
        # A source's places must be all rows or all bytes, so its files of lines are converted too.
        opened = _open_files(listing, replace(opener, in_place=False), {}, name, transformed)

    opened = [(file, columns) for file, columns in opened if columns is not None]
    files = [file.counted() if count_rows and isinstance(file, LineFile) else file for file, _ in opened]
    if function:
        formats = _formats_of_function(function, name, files, config, data.keep_columns)
    else:
        formats = _formats_of_files(opened, config, data.keep_columns)
    if not formats:
        raise PackingError(f"The source {config.path} is empty: it has no rows.")
    if config.as_chat is True and not all("prompt" in file_format.kind.parts for file_format in formats):
        raise PackingError(
            f"`as_chat` is for rows with a prompt, and {config.path} has the format {formats[0].kind.name}."
        )
    if config.system_prompt and not formats[0].kind.has_prompts:
        raise PackingError(
            f"`system_prompt` is for chats and prompts, and {config.path} has the format {formats[0].kind.name}."
        )
    if config.group_column and formats[0].kind.prepacked:
        raise PackingError(f"The rows of {config.path} are packs already, so `group_by` cannot name a column.")

    # The output of `pack` is reported under the names of its own sources, unless the config gives it a name.
    is_packed = formats[0].kind.prepacked and not function
    keeps_names = is_packed and not config.name and all(SOURCES in file.schema.names for file in files)
    source = Source(
        name=name,
        config=config,
        files=Files.of(listing.folder, files),
        formats=tuple(formats),
        function=function,
        commit=listing.commit,
        packed_from=listing.packed_from if keeps_names else (),
    )
    if source.group_column and not source.is_prepacked:
        _require_group_column(source.group_column, name, opened, function)
    system_prompt = data.system_prompt_of(config)
    return source.with_formats(system_prompt=system_prompt) if system_prompt and source.has_prompts else source


def _require_group_column(
    column: str, source_name: str, opened: list[OpenedFile], function: RowFunction | None
) -> None:
    """Refuse a file that lacks the column which `group_by` names, unless the row function adds it."""
    if function:
        files = [file for file, _ in opened]
        keys = (*(_first_keys(source_name, files, function) or ()), *(_first_keys(source_name, files, None) or ()))
        opened = [(files[0], tuple(dict.fromkeys(keys)))]
    for file, columns in opened:
        if columns and column not in columns:
            hint = suggestion(column, columns) or f" Its columns are: {', '.join(columns)}."
            raise PackingError(f"{file.location} has no column '{column}', which the source's `group_by` names.{hint}")


def _assume_alike_shards(
    listing: Listing, opener: Opener, source_name: str, transformed: bool
) -> list[OpenedFile] | None:
    """Describe a large set of shards of lines from a few of them, or return None if it is not such a set.

    Files of lines have no footer to read. So if many have the same ending, and some spread among them are alike, the
    rest are taken to be so too.
    """
    names = list(listing.files)
    endings = {(kind_of(name), name.rpartition(".")[2]) for name in names}
    if len(names) < _MANY_SHARDS or len(endings) > 1 or kind_of(names[0]) not in ("json", "text"):
        return None

    probed_names = names[:: len(names) // _PROBED_SHARDS]
    probed_listing = replace(listing, files={name: listing.files[name] for name in probed_names})
    opened = _open_files(probed_listing, opener, {}, source_name, transformed)
    probed = [(file, columns) for file, columns in opened if columns is not None]
    if not probed:
        return None
    first_file, first_columns = probed[0]
    traits = [
        (type(file), getattr(file, "compression", None), fitting_formats(list(columns), opener.source))
        for file, columns in probed
    ]
    if not isinstance(first_file, LineFile) or any(file_traits != traits[0] for file_traits in traits):
        return None

    shards = (first_file.like(listing.folder / name, name, info.size) for name, info in listing.files.items())
    return [(shard, first_columns if shard.size else None) for shard in shards]


def _open_files(
    listing: Listing, opener: Opener, known: dict[str, OpenedFile], source_name: str, transformed: bool
) -> list[OpenedFile]:
    """Open the listing's files, but for those that are `known`. `transformed`: the source has a row function."""
    schemas: dict[pa.Schema, pa.Schema] = {}

    def open_file(name: str) -> OpenedFile:
        file = opener(listing.folder / name, name, listing.files[name].size)
        file = replace(file, schema=schemas.setdefault(file.schema, file.schema))  # equal schemas become one object
        return file, _columns_of(file, source_name, transformed)

    new_names = [name for name in listing.files if name not in known]
    threads = _LOCAL_FILES_AT_ONCE if listing.folder.is_local else _REMOTE_FILES_AT_ONCE
    opened = known | dict(zip(new_names, map_in_threads(open_file, new_names, threads), strict=True))
    return [opened[name] for name in listing.files]


def _columns_of(file: DataFile, source_name: str, transformed: bool) -> Columns:
    """Return the columns by which a file's row format is found, or None if the file has no rows."""
    if not any(file.groups):
        return None
    if not transformed:
        if file.holds_json:
            return _first_keys(source_name, [file], None)
        is_small_text_file = isinstance(file, LineFile) and len(file.groups) == 1
        if is_small_text_file and not next(file.read(0, []), None):  # all its lines are blank
            return None
    return tuple(file.schema.names)


def _formats_of_function(
    function: RowFunction, source_name: str, files: list[DataFile], config: SourceConfig, kept: tuple[str, ...]
) -> list[FileFormat]:
    """Find the row format of what a row function returns. That is taken to be the same for every file."""
    keys = _first_keys(source_name, files, function)
    if keys is None:
        return []
    file_format = find_format(f"what {function.name} returns", list(keys), config)
    return [replace(file_format, kept=kept)] * len(files)


def _formats_of_files(opened: list[OpenedFile], config: SourceConfig, kept: tuple[str, ...]) -> list[FileFormat]:
    """Find each file's row format. Files with the same schema and columns share one object."""
    known_formats: dict[tuple[int, Columns], FileFormat] = {}
    formats = []
    for file, columns in opened:
        key = (id(file.schema), columns)
        if key not in known_formats:
            known_formats[key] = _checked_format(file, list(columns or ()), config, kept)
        formats.append(known_formats[key])
    return formats


def _checked_format(file: DataFile, columns: list[str], config: SourceConfig, kept: tuple[str, ...]) -> FileFormat:
    file_format = replace(find_format(str(file.location), columns, config), kept=kept)
    if not file.holds_json:  # rows of JSON have no schema, and are checked one by one as they are read
        check_types(str(file.location), file.schema, file_format)
        for name in kept:
            if name not in file.schema.names:
                raise PackingError(f"{file.location} has no column '{name}', which data.keep_columns names.")
    return file_format


class _FileRecord(NamedTuple):
    file: DataFile
    row_number: int
    record: Record | Problem


def _read_records(files: Sequence[DataFile], function: RowFunction | None) -> Iterator[_FileRecord]:
    """Yield the files' rows as dicts, after the row function. They are converted a few at a time."""
    for file in files:
        for group in range(len(file.groups)):
            for rows in file.read(group, file.schema.names):
                for start in range(0, len(rows.batch), _ROWS_FOR_KEYS):
                    by_row = records_by_row(rows.batch.slice(start, _ROWS_FOR_KEYS), file.holds_json, function)
                    for row, records in enumerate(by_row, start):
                        yield from (_FileRecord(file, int(rows.numbers[row]), record) for record in records)


def _first_keys(source_name: str, files: Sequence[DataFile], function: RowFunction | None) -> Columns:
    """Return the keys that the first good rows have, in order of appearance, or None if there are no rows."""
    keys: dict[str, None] = {}
    good_rows = 0
    first_problem = None
    for file, row_number, record in islice(_read_records(files, function), _MAX_SEARCHED_ROWS):
        if isinstance(record, Problem):
            first_problem = first_problem or f"{file.where(row_number)}: {record}"
            continue
        keys |= dict.fromkeys(map(str, record))
        good_rows += 1
        if good_rows == _ROWS_FOR_KEYS:
            break
    if good_rows:
        return tuple(keys)
    if first_problem:
        raise PackingError(
            f"The source '{source_name}' yields nothing: none of its first rows can be used. {first_problem}."
        )
    return None


def _source_names(configs: Sequence[SourceConfig]) -> list[str]:
    """Name each source: as the config does, or else after its path, with a number if that name is taken."""
    taken = [config.name for config in configs if config.name]
    for name in taken:
        if taken.count(name) > 1:
            raise PackingError(f"Two sources have the name '{name}'.")

    names = []
    for config in configs:
        if config.name:
            names.append(config.name)
            continue
        stem = _path_stem(config.path)
        name = stem
        copies = 1
        while name in taken:
            copies += 1
            name = f"{stem}-{copies}"
        taken.append(name)
        names.append(name)
    return names


def _path_stem(path: str) -> str:
    """Return the last part of a path that has no wildcard, without a hub revision or a file ending."""
    location = Location.of(path)
    while "*" in location.name or "?" in location.name:
        location = location.parent
    return location.name.partition("@")[0].partition(".")[0] or "source"
