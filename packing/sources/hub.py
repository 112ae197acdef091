"""Datasets on the Hugging Face hub: pinning one to a commit, and the subsets and splits that its card declares."""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate

from packing.config.data import SourceConfig
from packing.core.errors import PackingError, brief
from packing.sources.splits import Splits
from packing.storage.location import Location
from packing.storage.retries import Outage, call_with_retries

# hf://datasets/OWNER/NAME@REVISION/PATH, in which "datasets/", the revision and the path are optional.
_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")
_STORE = "hf://datasets"
_TIMEOUT_S = 60  # the client has none of its own

Subset = dict[str, Any]  # an entry of `configs` in a dataset's card


@dataclass(frozen=True)
class HubDataset:
    path: Location  # at one commit, whatever is pushed during the run
    commit: str
    subsets: list[Subset]  # empty if the card declares none, or if the address names files inside the dataset


def pin_dataset(source: SourceConfig) -> HubDataset:
    """Ask the hub which commit an hf:// source stands for now."""
    from huggingface_hub import HfApi

    address = _ADDRESS.fullmatch(source.path)
    if not address:
        raise PackingError(f"{source.path} should look like hf://datasets/OWNER/NAME.")
    repository, revision_in_address, inner_path = address.groups()
    revision = source.revision
    if not revision and revision_in_address:
        revision = unquote(revision_in_address)
    hub = HfApi(os.environ.get("HF_ENDPOINT"))
    try:
        info = call_with_retries(_STORE, lambda: hub.dataset_info(repository, revision=revision, timeout=_TIMEOUT_S))
    except Outage:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise PackingError(f"Cannot find {source.path} on the hub: {brief(error)}") from None

    subsets: list[Subset] = []
    if info.card_data and not inner_path:
        subsets = info.card_data.get("configs") or []
    path = Location.of(f"hf://datasets/{repository}@{info.sha}/{inner_path}")
    return HubDataset(path, str(info.sha), subsets)


def declared_splits(subsets: list[Subset], source: SourceConfig, names: list[str]) -> Splits:
    """Return those of `names` that belong to the source's subset, each with its split where the card gives one."""
    subset = _choose_subset(subsets, source)
    folder = subset.get("data_dir", "").strip("/")
    splits: Splits = {}
    for entry in _as_list(subset.get("data_files", "**")):
        if isinstance(entry, dict):
            split = entry["split"]
            patterns = entry["path"]
        else:
            split = None
            patterns = entry
        for pattern in _as_list(patterns):
            glob = re.compile(glob_translate(f"{folder}/{pattern}".lstrip("/")))
            splits |= {name: split for name in names if glob.match(name)}
    return {name: splits[name] for name in sorted(splits)}


def _choose_subset(subsets: list[Subset], source: SourceConfig) -> Subset:
    by_name = {subset.get("config_name", "default"): subset for subset in subsets}
    if source.subset in by_name:
        return by_name[source.subset]
    if not source.subset:
        for name, subset in by_name.items():
            if subset.get("default") or name == "default" or len(by_name) == 1:
                return subset
    raise PackingError(f"{source.path} has the subsets {', '.join(by_name)}. Name one with the source's `subset`.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
