"""From a file, folder, glob, URI or hub dataset to the data files that it names, in the split that is wanted."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo

from packing.config.data import SourceConfig
from packing.core.errors import PackingError
from packing.sources.cards import Subset, choose_subset, declared_splits, folder_of, read_subsets
from packing.sources.hub import pin_dataset
from packing.sources.opening import kind_of
from packing.sources.splits import Splits, choose_files, files_in_split, splits_by_last_word, splits_by_layout
from packing.storage.location import Location

# What `pack` writes.
MANIFEST = "_manifest.json"
PACK_PROGRESS = "_unfinished.json"
PACKED_PART = re.compile(r"part-\d{6}-\d{6}\.parquet$")
PACK_FORMAT_VERSION = 1
SCORE_PROGRESS = "_scoring.json"  # `score` writes this in place of `PACK_PROGRESS`, and keeps it

_WILDCARD = re.compile(r"[*?\[]")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.idx)")
_HUB_PAGE = re.compile(r"https://(?:huggingface|hf)\.co/datasets/([\w.-]+/[\w.-]+)/?")
_HIDDEN = re.compile(r"(^|/)([._]|~\$)")  # .crc, _SUCCESS, _temporary/, a spreadsheet's lock file
# Files that have a data file's ending, and are notes or metadata.
_NOT_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e|notice|changelog)(([-_.][^/]*)?\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata|config|stats)\.json|cache-\w+\.arrow)$",
    re.IGNORECASE,
)
# Files that nobody would take for data. Any other file that is skipped is named in a notice.
_SKIPPED_SILENTLY = re.compile(
    r"(^|/)(\.|~\$|_(success|started|committed|(common_)?metadata|(manifest|scoring)\.json|logs/|delta_log/|_macosx/)"
    r"|(readme|licen[cs]e)(\.\w+)?$|(dataset_infos?|dataset_dict)\.json$)|\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$",
    re.IGNORECASE,
)
_MAX_NAMED_FILES = 20


@dataclass(frozen=True)
class Listing:
    folder: Location
    files: dict[str, FileInfo]  # by name relative to `folder`, in name order
    commit: str | None  # of a hub dataset
    packed_from: tuple[str, ...]  # if all files are output of `pack`: the names of the sources that it read
    notices: tuple[str, ...] = ()  # for the user, of the files that are left out


class _Contents(NamedTuple):
    """All that a file, folder or glob names, data or not."""

    folder: Location
    files: dict[str, FileInfo]
    broken_links: list[str]
    is_one_file: bool = False


def list_files(
    source: SourceConfig, is_evaluated: Callable[[Location, int], bool] | None = None, strict_splits: bool = True
) -> Listing:
    """Find the source's data files, without opening any.

    `is_evaluated` tells from a file's location and size whether data.eval has it. Such files are left out, unless the
    source has no others. For `strict_splits`, see `Conventions`.
    """
    commit = None
    subsets: list[Subset] = []
    if source.path.startswith("hf://"):
        dataset = pin_dataset(source)
        path = dataset.path
        commit = dataset.commit
        subsets = dataset.subsets
    elif source.revision:
        raise PackingError(f"The source {source.path} has a `revision`, but is not an hf:// dataset.")
    else:
        path = Location.of(source.path)
        _refuse_hub_name(source.path)
        if strict_splits and not _WILDCARD.search(path.name) and not path.is_file():
            subsets = read_subsets(path)
    if source.subset and not subsets:  # with no card to declare it, a subset is a folder
        path = path / source.subset

    contents = _find_files(path)
    folder = contents.folder
    files = contents.files
    subset = choose_subset(subsets, source) if subsets else {}
    declared: Splits = {}
    unread: list[str] = []
    if subsets:
        declared = declared_splits(subset, list(files), source.path)
        if len(subsets) == 1:  # otherwise the rest are likely those of other subsets
            unread = _skipped_files(list(files), list(declared))
        files = {name: files[name] for name in declared}
    if not contents.is_one_file:
        files, skipped = _keep_data_files(path, files, contents.broken_links)
        unread += skipped
    pack_folders = sorted({name.rpartition("/")[0] for name in files if PACKED_PART.search(name)})
    sources_by_pack = [_sources_of_packed_output(folder / name) for name in pack_folders]

    splits = _splits_of_files(folder, list(files), subset, declared, strict_splits)
    evaluated = {name for name, info in files.items() if is_evaluated and is_evaluated(folder / name, info.size)}
    wanted_split = source.split_name
    if strict_splits:
        names = choose_files(splits, wanted_split, source.path, evaluated)
    elif wanted_split == "train" and not any(splits.values()):
        names = list(splits)
    else:
        names = files_in_split(splits, wanted_split, source.path)

    left_out = files.keys() - set(names)
    if wanted_split in (None, "train"):
        unread += sorted(name for name in left_out - evaluated if not splits[name])
    notices = []
    if unread:
        notices.append(f"Not read as data, in {path}: {_listed(unread)}. To read one, list it as a source.")
    if left_out & evaluated:
        notices.append(f"Not trained on, in {path}, since data.eval has them: {_listed(sorted(left_out & evaluated))}.")

    packed_from: tuple[str, ...] = ()
    if all(sources_by_pack) and all(PACKED_PART.search(name) for name in names):
        packed_from = tuple(dict.fromkeys(name for sources in sources_by_pack for name in sources))
    return Listing(folder, {name: files[name] for name in names}, commit, packed_from, tuple(notices))


def _refuse_hub_name(given: str) -> None:
    """Say how to spell a hub dataset, if `given` is its page's address, or its name and no path here."""
    if page := _HUB_PAGE.fullmatch(given):
        raise PackingError(f"The source {given} is a web page. For that dataset, write hf://datasets/{page[1]}")
    if not _HUB_NAME.fullmatch(given) or kind_of(given):
        return
    if not any(Location.of(given + ending).exists() for ending in ("", ".bin")):
        raise PackingError(
            f"The source {Location.of(given)} does not exist. For a dataset on the hub, write hf://datasets/{given}"
        )


def _splits_of_files(folder: Location, names: list[str], subset: Subset, declared: Splits, strict: bool) -> Splits:
    """Find each file's splits. `declared` is what the card says of the `subset`. Both are empty without a card."""
    if not subset and (folder / "dataset_dict.json").exists():  # a saved DatasetDict has a folder for each split
        return {name: (name.partition("/")[0],) for name in names}
    if not strict:
        return {name: declared.get(name, ())[-1:] or split for name, split in splits_by_last_word(names).items()}

    prefix = folder_of(subset)
    by_layout = splits_by_layout([name.removeprefix(prefix) for name in names])
    unnamed = ("train",) if subset.get("data_files") else ()  # a file that the card lists is no stray
    return {name: declared.get(name) or by_layout[name.removeprefix(prefix)] or unnamed for name in names}


def _find_files(path: Location) -> _Contents:
    """Return the folder of a file, folder or glob, and its files by their names in that folder."""
    # Megatron's pair of files may be named by its .bin, by its .idx, or by the prefix that they share.
    for candidate in (path, path.parent / f"{path.name}.bin"):
        file = candidate.parent / re.sub(r"\.idx$", ".bin", candidate.name)
        if file.is_file():
            return _Contents(file.parent, {file.name: file.info()}, broken_links=[], is_one_file=True)
        if candidate.exists():
            _sources_of_packed_output(candidate)  # only to refuse an unfinished output, which may have no part yet
            return _Contents(candidate, candidate.infos(), candidate.broken_links())
    if not _WILDCARD.search(path.key):
        raise PackingError(f"The source {path} does not exist.")
    return _expand_glob(path)


def _expand_glob(path: Location) -> _Contents:
    folder = path
    while _WILDCARD.search(folder.key) and not folder.exists():  # a real folder may have a bracket in its name
        folder = folder.parent
    pattern = path.key[len(folder.key) :].lstrip("/")
    glob = re.compile(glob_translate(pattern))
    recursive = "/" in pattern or "**" in pattern
    files = {name: info for name, info in folder.infos(recursive).items() if glob.match(name)}
    broken_links = [name for name in folder.broken_links(recursive) if glob.match(name)]
    if not broken_links and all(_HIDDEN.search(name) for name in files):
        raise PackingError(f"No file matches {path}.")
    return _Contents(folder, files, broken_links)


def _keep_data_files(
    path: Location, files: dict[str, FileInfo], broken_links: list[str]
) -> tuple[dict[str, FileInfo], list[str]]:
    """Return those of `files` that are data, and the names of the others that the user should be told of."""
    kinds = {name: kind_of(name) for name in files if not _NOT_DATA.search(name) and not _HIDDEN.search(name)}
    # Beside shards of rows, arrays may be anything and text files are notes. So those count only by themselves.
    row_files = [name for name, kind in kinds.items() if kind not in (None, "tokens", "text")]
    token_files = [name for name, kind in kinds.items() if kind == "tokens"]
    text_files = [name for name, kind in kinds.items() if kind == "text"]
    names = row_files or token_files or text_files

    links = [f"{name} (a broken link)" for name in broken_links if not _SKIPPED_SILENTLY.search(name)]
    if not names:
        examples = [*links, *files][:5]
        contents = f"It holds {', '.join(examples)}." if examples else "It is empty."
        raise PackingError(f"{path} has no data files. {contents}")
    return {name: files[name] for name in names}, links + _skipped_files(list(files), names)


def _skipped_files(all_names: list[str], data_names: list[str]) -> list[str]:
    """Return the files that are not read though the user might expect it, first those with a data file's ending."""
    accounted_for = set(data_names)
    for name in all_names:
        if name.endswith("dataset_info.json"):  # `save_to_disk` writes these two together
            accounted_for.add(name.replace("dataset_info.json", "state.json"))
    for name in data_names:
        if name.endswith(".bin"):
            accounted_for.add(name.removesuffix(".bin") + ".idx")
    skipped = [name for name in all_names if name not in accounted_for and not _SKIPPED_SILENTLY.search(name)]
    return sorted(skipped, key=lambda name: (kind_of(name) is None, name))


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_NAMED_FILES])
    if len(names) > _MAX_NAMED_FILES:
        listed += f" and {len(names) - _MAX_NAMED_FILES} more"
    return listed


def _check_scored_output(folder: Location) -> None:
    if not (folder / MANIFEST).exists():
        raise PackingError(f"{folder} is an unfinished output of `packing score`. Run that command again to finish it.")
    with suppress(ValueError, KeyError, TypeError):
        if json.loads((folder / MANIFEST).read())["images"]:
            raise PackingError(f"{folder} has the scores of rows with images, but not the images, so it is no source.")


def _sources_of_packed_output(folder: Location) -> list[str]:
    """Return the sources that `pack` made a folder from, or none if it is not `pack`'s.

    Raise if the folder is unfinished, or is in a newer format.
    """
    if (folder / SCORE_PROGRESS).exists():
        _check_scored_output(folder)
        return []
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
        return []  # some other tool's file of the same name
