"""From a file, folder, glob, URI or hub dataset to the data files that it names, in the split that is wanted."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo

from packing.config.schema import SourceConfig
from packing.core.console import notice
from packing.core.errors import PackingError, brief, suggestion
from packing.sources.opening import kind_of
from packing.storage.location import Location

MANIFEST = "_manifest.json"
PACK_PROGRESS = "_unfinished.json"
PACK_FORMAT_VERSION = 1

_WILDCARD = re.compile(r"[*?\[]")
PACKED_PART = re.compile(r"part-\d{6}-\d{6}\.parquet$")
_HIDDEN = re.compile(r"(^|/)([._]|~\$)")  # .crc, _SUCCESS, _temporary/, a spreadsheet's lock file
_NOT_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e|notice|changelog)(([-_.][^/]*)?\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata|config|stats)\.json|cache-\w+\.arrow)$",
    re.IGNORECASE,
)
_EXPECTED = re.compile(  # of those that are skipped, the ones that nobody would take for data
    r"(^|/)(\.|~\$|_(success|started|committed|(common_)?metadata|manifest\.json|logs/|delta_log/|_macosx/)"
    r"|(readme|licen[cs]e)(\.\w+)?$|(dataset_infos?|dataset_dict)\.json$)|\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$",
    re.IGNORECASE,
)
_NAMED_FILES = 20
_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_USUAL = {"val": "validation"}
_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")


@dataclass(frozen=True)
class Listing:
    folder: Location
    files: dict[str, FileInfo]  # by name relative to `folder`, in name order
    commit: str | None  # of a hub dataset
    packed_from: tuple[str, ...]  # if all are output of `pack`: the names of its sources


def list_files(source: SourceConfig, version: int) -> Listing:
    dataset = pin(source) if source.path.startswith("hf://") else None
    if source.revision and not dataset:
        raise PackingError(f"The source {source.path} has a `revision`, but is not an hf:// dataset.")
    path, subsets = (dataset.path, dataset.subsets) if dataset else (Location.of(source.path), [])
    if source.subset and not subsets:
        path = path / source.subset
    folder, files = _find(path, version)
    outputs = {name.rpartition("/")[0] for name in files if PACKED_PART.search(name)}
    packed_from = [_check_packed_output(folder / name) for name in sorted(outputs)]
    if subsets:
        splits = {
            name: split or split_of(name)
            for name, split in declared_splits(subsets, source, list(files)).items()
            if kind_of(name) and not _NOT_DATA.search(name)
        }
    elif (folder / "dataset_dict.json").exists():  # a DatasetDict has a folder for each split
        splits = {name: name.partition("/")[0] for name in files}
    else:
        splits = {name: split_of(name) for name in files}
    unnamed = source.slice and source.split_name == "train" and not any(splits.values())  # as `datasets` calls them
    names = choose_split(splits, None if unnamed else source.split_name, source.path)
    packed = all(packed_from) and all(map(PACKED_PART.search, names))
    sources = tuple(dict.fromkeys(name for each in packed_from for name in each if packed))
    return Listing(folder, {name: files[name] for name in names}, dataset.commit if dataset else None, sources)


def _find(path: Location, version: int) -> tuple[Location, dict[str, FileInfo]]:
    for given in (path, path.parent / f"{path.name}.bin"):  # Megatron names a pair of files by their prefix
        file = given.parent / re.sub(r"\.idx$", ".bin", given.name)
        if file.is_file():
            return file.parent, {file.name: file.info()}
        if given.exists():
            _check_packed_output(given)  # it may have no part yet
            return given, _data_files(given, given.infos(), given.broken_links(), version)
    if not _WILDCARD.search(path.key):
        raise PackingError(f"The source {path} does not exist.")
    folder = path
    while _WILDCARD.search(folder.key) and not folder.exists():
        folder = folder.parent
    pattern = path.key[len(folder.key) :].lstrip("/")
    matches = re.compile(glob_translate(pattern)).match
    deep = "/" in pattern or "**" in pattern
    files = {name: info for name, info in folder.infos(deep).items() if matches(name)}
    links = list(filter(matches, folder.broken_links(deep)))
    if not links and all(map(_HIDDEN.search, files)):
        raise PackingError(f"No file matches {path}.")
    return folder, _data_files(path, files, links, version)


def _data_files(
    path: Location, files: dict[str, FileInfo], broken_links: list[str], version: int
) -> dict[str, FileInfo]:
    """Beside shards of rows, arrays may be anything and text files are notes. So those count only by themselves."""
    kinds = {name: kind_of(name) for name in files if not _NOT_DATA.search(name) and not _HIDDEN.search(name)}
    last = ("text", "tokens") if version == 1 else ("tokens", "text")
    names = [name for name, kind in kinds.items() if kind and kind not in last]
    for wanted in last:
        names = names or [name for name, kind in kinds.items() if kind == wanted]
    links = [f"{name} (a broken link)" for name in broken_links if not _EXPECTED.search(name)]
    if not names:
        held = f" It holds {', '.join([*links, *files][:5])}." if files or links else " It is empty."
        raise PackingError(f"{path} has no data files.{held}")
    states = {name.replace("dataset_info.json", "state.json") for name in files if name.endswith("dataset_info.json")}
    states |= {name.removesuffix("bin") + "idx" for name in names if name.endswith(".bin")}
    skipped = [name for name in sorted(files.keys() - {*names, *states}) if not _EXPECTED.search(name)]
    if others := links + sorted(skipped, key=lambda name: not kind_of(name)):
        more = f" and {len(others) - _NAMED_FILES} more" * (len(others) > _NAMED_FILES)
        notice(
            f"Not read as data, in {path}: {', '.join(others[:_NAMED_FILES])}{more}. To read one, list it as a source."
        )
    return {name: files[name] for name in names}


def _check_packed_output(folder: Location) -> list[str]:
    """Returns the names of the sources that it was packed from."""
    if not (folder / MANIFEST).exists():
        if (folder / PACK_PROGRESS).exists():
            raise PackingError(
                f"{folder} is an unfinished output of `packing pack`. Run that command again to finish it."
            )
        return []
    try:
        manifest = json.loads((folder / MANIFEST).read())
        if manifest.get("format_version", 0) > PACK_FORMAT_VERSION:
            raise PackingError(f"{folder} was packed by a newer version of packing. Upgrade to read it.")
        return list(manifest.get("packed_from") or manifest.get("sources", {}).keys())
    except (ValueError, AttributeError, TypeError):
        return []  # some other tool's file


def split_of(name: str) -> str | None:
    lower = name.lower()
    shard = _SHARD.match(lower.rpartition("/")[2])
    if shard and shard[1].startswith(("train_", "test_", "validation_")):  # such as train_sft
        return shard[1]
    words = _WORD.findall(lower)
    return _USUAL.get(words[-1], words[-1]) if words else None


def choose_split(splits: dict[str, str | None], wanted: str | None, source: str) -> list[str]:
    """`splits` gives each file's split, where it has one."""
    known = sorted({split for split in splits.values() if split})
    if wanted == "all" or (wanted is None and len(known) < 2):
        return list(splits)
    if wanted is None:
        raise PackingError(
            f"{source} holds the splits {', '.join(known)}. Name one with the source's `split`, or set it to `all`."
        )
    names = (
        [name for name, split in splits.items() if split == wanted]
        or [name for name, split in splits.items() if split and wanted.isalpha() and split == split_of(wanted)]
        or [name for name in splits if re.search(rf"(^|/){re.escape(wanted)}[-./]", name)]
    )
    if not names:
        held = f"It holds {', '.join(known)}." if known else "Its files name no split."
        raise PackingError(f"{source} has no split '{wanted}'. {held}{suggestion(wanted, known)}")
    return names


@dataclass(frozen=True)
class HubDataset:
    path: Location  # at one commit, whatever is pushed during the run
    commit: str
    subsets: list[dict[str, Any]]  # as the dataset's card declares them; none if the address names files


def pin(source: SourceConfig) -> HubDataset:
    from huggingface_hub import HfApi

    address = _ADDRESS.fullmatch(source.path)
    if not address:
        raise PackingError(f"{source.path} should look like hf://datasets/OWNER/NAME.")
    repository, revision, inside = address.groups()
    try:
        api = HfApi(os.environ.get("HF_ENDPOINT"))
        info = api.dataset_info(repository, revision=source.revision or (revision and unquote(revision)))
    except Exception as error:  # the hub client raises many kinds
        raise PackingError(f"Cannot find {source.path} on the hub: {brief(error)}") from None
    subsets = info.card_data.get("configs") if info.card_data and not inside else None
    return HubDataset(Location.of(f"hf://datasets/{repository}@{info.sha}/{inside}"), str(info.sha), subsets or [])


def declared_splits(subsets: list[dict[str, Any]], source: SourceConfig, names: list[str]) -> dict[str, str | None]:
    """The files of the chosen subset, each with its split where the card gives one."""
    by_name = {each.get("config_name", "default"): each for each in subsets}
    defaults = [name for name, each in by_name.items() if each.get("default") or name == "default" or len(by_name) == 1]
    chosen = by_name.get(source.subset or next(iter(defaults), None))
    if chosen is None:
        raise PackingError(f"{source.path} has the subsets {', '.join(by_name)}. Name one with the source's `subset`.")
    folder = chosen.get("data_dir", "").strip("/")
    splits: dict[str, str | None] = {}
    for entry in _listed(chosen.get("data_files", "**")):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else (None, entry)
        for pattern in _listed(patterns):
            matches = re.compile(glob_translate(f"{folder}/{pattern}".lstrip("/"))).match
            splits |= dict.fromkeys(filter(matches, names), split)
    return dict(sorted(splits.items()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
