"""A dataset's card, README.md: the subsets and the splits that it declares."""

import posixpath
import re
from typing import Any

import yaml
from fsspec.utils import glob_translate

from packing.config.data import SourceConfig
from packing.core.errors import Ambiguous, PackingError, brief
from packing.sources.splits import Splits
from packing.storage.location import Location

Subset = dict[str, Any]  # an entry of `configs` in a dataset's card

CARD = "README.md"


def read_subsets(folder: Location) -> list[Subset]:
    """Return the subsets that the card in a folder declares, if there is one."""
    card = folder / CARD
    if not card.is_file():
        return []
    text = card.read().decode("utf-8-sig", "replace")
    if not text.lstrip().startswith("---") or "configs" not in text:
        return []

    from huggingface_hub import DatasetCard

    try:
        subsets = DatasetCard(text, ignore_metadata_errors=True).data.get("configs") or []
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise PackingError(f"The YAML at the top of {card} cannot be read: {brief(error)}") from None
    if not isinstance(subsets, list) or not all(isinstance(subset, dict) for subset in subsets):
        raise PackingError(f"`configs` in {card} should be a list of subsets, each with a `config_name`.")
    return subsets


def choose_subset(subsets: list[Subset], source: SourceConfig) -> Subset:
    """Return the subset that the source names, or else the card's default one."""
    by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
    if source.subset in by_name:
        return by_name[source.subset]
    if not source.subset:
        for name, subset in by_name.items():
            if subset.get("default") or name == "default" or len(by_name) == 1:
                return subset
    raise Ambiguous(f"{source.path} has the subsets {', '.join(by_name)}. Name one with the source's `subset`.")


def folder_of(subset: Subset) -> str:
    """Return the subset's folder with a slash at its end, or "" if that is the dataset's own."""
    folder = posixpath.normpath(f"/{subset.get('data_dir') or ''}/").strip("/")
    return f"{folder}/" if folder else ""


def declared_splits(subset: Subset, names: list[str], source_path: str) -> Splits:
    """Return those of `names` that belong to a subset, each with the splits under which the card lists it."""
    splits: Splits = {}
    for entry in _as_list(subset.get("data_files") or "**"):
        if not isinstance(entry, dict):
            split: tuple[str, ...] = ()
            patterns = entry
        elif entry.keys() >= {"split", "path"}:
            split = (str(entry["split"]),)
            patterns = entry["path"]
        else:
            raise PackingError(f"In the card of {source_path}, an entry of `data_files` lacks `split` or `path`.")
        for pattern in _as_list(patterns):
            try:
                glob = re.compile(glob_translate(posixpath.normpath(f"{folder_of(subset)}{pattern}").lstrip("/")))
            except ValueError as error:
                raise PackingError(f"The card of {source_path} has a bad path, {pattern}: {brief(error)}") from None
            for name in filter(glob.match, names):
                splits[name] = splits.get(name, ()) + split
    if not splits:
        raise PackingError(f"The card of {source_path} lists none of its files. Name them with a glob in `path`.")
    return {name: splits[name] for name in sorted(splits)}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
