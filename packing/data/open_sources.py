"""From the config's sources to their files and formats, reading only footers and first rows."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from packing.config import DataConfig, SourceConfig
from packing.data.documents import Problem
from packing.data.formats import RowFormat, check_types, find_format, fitting_formats
from packing.data.readers.base import DataFile
from packing.data.readers.lines import LineFile
from packing.data.readers.listing import Listing, list_files
from packing.data.readers.opening import Opener
from packing.data.records import Record
from packing.data.row_function import load_row_function
from packing.data.source import Holdout, Source
from packing.errors import PackingError, brief
from packing.storage import Location, scratch_folder

_FIRST_ROWS = 100  # good rows whose keys stand for the columns of a file that has no schema
_SEARCHED_ROWS = 100_000


def open_sources(
    data: DataConfig, configs: Sequence[SourceConfig] | None = None, count_rows: bool = False
) -> tuple[Source, ...]:
    """`count_rows`: read large files of lines once, so that every row knows its number."""
    configs = data.sources if configs is None else configs
    holdout = Holdout(data.holdout, data.seed, held=False) if data.holdout else None
    scratch = scratch_folder(data.cache_dir) / "converted"
    sources = []
    for config, name in zip(configs, _names(configs), strict=True):
        try:
            sources.append(replace(_open(config, name, scratch, count_rows), holdout=holdout))
        except OSError as error:
            raise PackingError(f"Cannot read {config.path}: {brief(error)}") from None
    return tuple(sources)


def evaluation_sources(data: DataConfig, training: Sequence[Source]) -> tuple[Source, ...]:
    """data.eval and the held-out rows of each training source. Every row counts once, so they have no weights."""
    held = [replace(each, holdout=replace(each.holdout, held=True)) for each in training if each.holdout]
    own = [replace(each, holdout=None) for each in open_sources(data, data.eval)]
    names = [each.name for each in own]
    held = [replace(each, name=f"{each.name}-holdout") if each.name in names else each for each in held]
    return tuple(replace(each, config=each.config.model_copy(update={"weight": None})) for each in own + held)


def _open(config: SourceConfig, name: str, scratch: Location, count_rows: bool) -> Source:
    listing = list_files(config)
    opener = Opener(config, scratch, lambda names: bool(fitting_formats(names, config)))
    files = _open_files(listing, opener)
    if len({isinstance(file, LineFile) for file in files}) > 1:  # a source's places are all rows or all bytes
        files = _open_files(listing, replace(opener, in_place=False))
    if count_rows:
        files = [file.counted() if isinstance(file, LineFile) else file for file in files]
    function = load_row_function(config.transform) if config.transform else None
    source = Source(name, config, tuple(files), (), function, listing.commit)
    if function:  # what it returns is taken to be alike for every file
        found = [_format_of_records(source, range(len(files)))] * len(files)
    else:
        with ThreadPoolExecutor(1 if listing.folder.is_local else 32) as pool:
            found = list(pool.map(lambda file: _format(source, file), range(len(files))))
    if not any(found):
        raise PackingError(f"The source {config.path} is empty: it has no rows.")
    kept = tuple(file for file, form in zip(files, found, strict=True) if form)
    return replace(source, files=kept, formats=tuple(filter(None, found)))


def _open_files(listing: Listing, opener: Opener) -> list[DataFile]:
    with ThreadPoolExecutor(16 if listing.folder.is_local else 64) as pool:
        files = pool.map(lambda name: opener(listing.folder / name, name, listing.sizes[name]), listing.sizes)
        return [file for file in files if any(file.groups)]


def _format(source: Source, index: int) -> RowFormat | None:
    """None if the file turns out to have no rows."""
    file = source.files[index]
    if file.holds_json:
        return _format_of_records(source, [index])
    if isinstance(file, LineFile) and len(file.groups) == 1 and not next(file.read(0, []), None):
        return None
    found = find_format(str(file.location), file.schema.names, source.config)
    check_types(str(file.location), file.schema, found)
    return found


def _format_of_records(source: Source, files: Sequence[int]) -> RowFormat | None:
    def records() -> Iterator[tuple[str, Record | Problem]]:
        for index in files:
            file = source.files[index]
            for rows in (rows for group in range(len(file.groups)) for rows in file.read(group, file.schema.names)):
                for at in range(0, len(rows.batch), _FIRST_ROWS):
                    found = source.records(index, rows.batch.slice(at, _FIRST_ROWS))
                    yield from ((file.where(int(rows.numbers[at + i])), each) for i, each in enumerate(found))

    keys: dict[str, None] = {}
    good, first = 0, None
    for where, record in islice(records(), _SEARCHED_ROWS):
        first = first or f"{where}: {record}" if isinstance(record, Problem) else first
        if not isinstance(record, Problem):
            keys |= dict.fromkeys(map(str, record))
            good += 1
            if good == _FIRST_ROWS:
                break
    if not good:
        if first:
            raise PackingError(
                f"The source '{source.name}' yields nothing: none of its first rows can be used. {first}."
            )
        return None
    where = f"what {source.function.name} returns" if source.function else str(source.files[files[0]].location)
    return find_format(where, list(keys), source.config)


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
