"""From a file, folder, glob or URI to the data files that it names."""

import json
import re
from dataclasses import dataclass

from fsspec.utils import glob_translate

from packing.config import SourceConfig
from packing.console import notice
from packing.data.readers import hub
from packing.data.readers.opening import kind_of
from packing.data.readers.splits import choose_split, split_of
from packing.errors import PackingError
from packing.storage import Location

MANIFEST = "_manifest.json"
PACK_PROGRESS = "_unfinished.json"
PACK_FORMAT_VERSION = 1

_WILDCARD = re.compile(r"[*?\[]")
_PACKED_PART = re.compile(r"part-\d{6}-\d{6}\.parquet$")
_HIDDEN = re.compile(r"(^|/)([._]|~\$)")  # .crc, _SUCCESS, _temporary/, a spreadsheet's lock file
_NOT_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e|notice|changelog)(([-_.][^/]*)?\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata|config|stats)\.json|cache-\w+\.arrow)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    folder: Location
    sizes: dict[str, int]  # by name relative to `folder`, in name order
    commit: str | None = None  # of a hub dataset


def list_files(source: SourceConfig) -> Listing:
    dataset = hub.pin(source) if source.path.startswith("hf://") else None
    if source.revision and not dataset:
        raise PackingError(f"The source {source.path} has a `revision`, but is not an hf:// dataset.")
    path, subsets = (dataset.path, dataset.subsets) if dataset else (Location.of(source.path), [])
    if source.subset and not subsets:
        path = path / source.subset
    folder, found = _find(path)
    outputs = {name.rpartition("/")[0] for name in found if _PACKED_PART.search(name)}
    for name in sorted(outputs):
        _check_packed_output(folder / name)
    if subsets:
        splits = {
            name: split or split_of(name)
            for name, split in hub.declared_splits(subsets, source, list(found)).items()
            if kind_of(name) and not _NOT_DATA.search(name)
        }
    elif (folder / "dataset_dict.json").exists():  # a DatasetDict has a folder for each split
        splits = {name: name.partition("/")[0] for name in found}
    else:
        splits = {name: split_of(name) for name in found}
    names = choose_split(splits, source.split, source.path)
    return Listing(folder, {name: found[name] for name in names}, dataset.commit if dataset else None)


def _find(path: Location) -> tuple[Location, dict[str, int]]:
    if path.is_file():
        return path.parent, {path.name: path.info().size}
    if path.exists():
        _check_packed_output(path)  # it may have no part yet
        return path, _data_files(path, {name: size for name, size in path.files().items() if not _HIDDEN.search(name)})
    if not _WILDCARD.search(path.key):
        raise PackingError(f"The source {path} does not exist.")
    folder = path
    while _WILDCARD.search(folder.key) and not folder.exists():
        folder = folder.parent
    pattern = path.key[len(folder.key) :].lstrip("/")
    matches = re.compile(glob_translate(pattern)).match
    found = folder.files(recursive="/" in pattern or "**" in pattern)
    sizes = {name: size for name, size in found.items() if matches(name) and not _HIDDEN.search(name)}
    if not sizes:
        raise PackingError(f"No file matches {path}.")
    return folder, _data_files(path, sizes)


def _data_files(path: Location, sizes: dict[str, int]) -> dict[str, int]:
    """Text files count as data only where there is nothing else: beside shards they are notes."""
    kinds = {name: kind_of(name) for name in sizes if not _NOT_DATA.search(name)}
    names = [name for name, kind in kinds.items() if kind not in (None, "text")] or [
        name for name in kinds if kinds[name]
    ]
    if not names:
        held = f" It holds {', '.join(list(sizes)[:5])}." if sizes else " It is empty."
        raise PackingError(f"{path} has no data files.{held}")
    if others := sorted(set(kinds) - set(names)):
        notice(
            f"Not read as data, in {path}: {', '.join(others[:3])}" + f" and {len(others) - 3} more" * (len(others) > 3)
        )
    return {name: sizes[name] for name in names}


def _check_packed_output(folder: Location) -> None:
    manifest = folder / MANIFEST
    if not manifest.exists():
        if (folder / PACK_PROGRESS).exists():
            raise PackingError(
                f"{folder} is an unfinished output of `packing pack`. Run that command again to finish it."
            )
        return
    try:
        newer = json.loads(manifest.read()).get("format_version", 0) > PACK_FORMAT_VERSION
    except (ValueError, AttributeError, TypeError):
        return  # some other tool's file
    if newer:
        raise PackingError(f"{folder} was packed by a newer version of packing. Upgrade to read it.")
