"""Datasets on the Hugging Face hub: pinning one to a commit."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from packing.config.data import SourceConfig
from packing.core.errors import PackingError, brief
from packing.sources.cards import Subset
from packing.storage.location import Location
from packing.storage.retries import Outage, call_with_retries

# hf://datasets/OWNER/NAME@REVISION/PATH, in which "datasets/", the revision and the path are optional.
_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")
_STORE = "hf://datasets"
_TIMEOUT_S = 60  # the client has none of its own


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
