"""Datasets on the Hugging Face hub: hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate

from packing.config import SourceConfig
from packing.errors import PackingError, brief
from packing.storage import Location

_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")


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
        found = api.dataset_info(repository, revision=source.revision or (revision and unquote(revision)))
    except Exception as error:  # the hub client raises many kinds
        raise PackingError(f"Cannot find {source.path} on the hub: {brief(error)}") from None
    subsets = found.card_data.get("configs") if found.card_data and not inside else None
    return HubDataset(Location.of(f"hf://datasets/{repository}@{found.sha}/{inside}"), str(found.sha), subsets or [])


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
