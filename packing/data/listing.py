"""From a file, folder, glob or URI to the data files that it names."""

import re
from concurrent.futures import ThreadPoolExecutor

from fsspec.utils import glob_translate

from packing.data.files import DataFile
from packing.data.parquet import open_parquet
from packing.errors import PackingError, brief
from packing.storage import Location

_WILDCARD = re.compile(r"[*?\[]")


def open_files(path: Location) -> list[DataFile]:
    """The files in name order, with their footers read."""
    try:
        folder, sizes = _find(path)
        with ThreadPoolExecutor(4 if path.is_local else 64) as pool:
            return list(pool.map(lambda name: open_parquet(folder / name, name, sizes[name]), sizes))
    except OSError as error:
        raise PackingError(f"Cannot read {path}: {brief(error)}") from None


def _find(path: Location) -> tuple[Location, dict[str, int]]:
    if path.is_file():
        return path.parent, {path.name: path.info().size}
    if path.exists():
        found = _visible(path.files())
        sizes = {name: size for name, size in found.items() if name.lower().endswith((".parquet", ".pq"))}
        if not sizes:
            held = f" It holds {', '.join(list(found)[:5])}." if found else " It is empty."
            raise PackingError(f"The folder {path} has no parquet files.{held}")
        return path, sizes
    if not _WILDCARD.search(path.key):
        raise PackingError(f"The source {path} does not exist.")
    folder = path
    while _WILDCARD.search(folder.key) and not folder.exists():
        folder = folder.parent
    pattern = path.key[len(folder.key) :].lstrip("/")
    matches = re.compile(glob_translate(pattern)).match
    found = _visible(folder.files(recursive="/" in pattern or "**" in pattern))
    sizes = {name: size for name, size in found.items() if matches(name)}
    if not sizes:
        raise PackingError(f"No file matches {path}.")
    return folder, sizes


def _visible(sizes: dict[str, int]) -> dict[str, int]:
    """Leave out what tools put beside the data: `.crc`, `_SUCCESS`, `_temporary/` and the like."""
    return {name: size for name, size in sizes.items() if not re.search(r"(^|/)[._]", name)}
