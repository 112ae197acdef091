"""Downloading a hub model's files into the cache, where transformers then finds them, through any outage.

Left to itself, transformers takes a file that the hub did not send for one that does not exist. It would report a
missing model, or load a tokenizer without its chat template. Other failures are left for transformers to report.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from packing.storage.retries import Outage, call_with_retries, wait_out_outages

CONFIG_FILES = ("config.json",)
TOKENIZER_FILES = (
    *CONFIG_FILES,
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_HUB = "hf://models"  # its name in messages
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARDS_AT_ONCE = 8
_NAMED_TEMPLATES = "additional_chat_templates"  # the folder of those beside the default, such as `tool_use`

Result = TypeVar("Result")


class _HubUnusable(Exception):
    """The hub cannot be used for this model, for a reason that waiting does not change."""


def download_files(model: str, revision: str | None, names: Iterable[str]) -> None:
    """Download those of the named files that the model has. For a local folder it does nothing."""
    try:
        for name in names:
            _download(model, revision, name)
    except _HubUnusable:
        return


def download_named_templates(model: str, revision: str | None) -> None:
    """Download a tokenizer's further chat templates. Call it before the rest of the tokenizer is downloaded."""
    from huggingface_hub import list_repo_tree, try_to_load_from_cache

    def list_templates() -> list[str]:
        entries = list_repo_tree(model, _NAMED_TEMPLATES, revision=revision)
        return [entry.path for entry in entries if entry.path.endswith(".jinja")]

    if not _needs_hub(model) or try_to_load_from_cache(model, "tokenizer_config.json", revision=revision) is not None:
        return
    try:
        names = call_with_retries(_HUB, list_templates)
    except Outage:
        raise
    except Exception:  # most models have no such folder, and transformers reports any other failure
        return
    download_files(model, revision, names)


def download_weights(model: str, revision: str | None) -> None:
    """Download the files of weights that `from_pretrained` will read. For a local folder it does nothing."""
    download = partial(_download, model, revision)
    try:
        download("generation_config.json")
        first_file = next(filter(None, map(download, _WEIGHT_FILES)), None)
        if first_file and first_file.endswith(".index.json"):
            with ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
                list(threads.map(download, _list_shards(first_file)))
    except _HubUnusable:
        return


def load_through_outages(model: str, load: Callable[[], Result]) -> Result:
    """Call a loader of transformers, and repeat it if one of its own requests to the hub meets an outage."""
    if not _needs_hub(model):
        return load()
    return wait_out_outages(_HUB, load, trust_driver=False)


def _list_shards(index_file: str) -> list[str]:
    try:
        return sorted(set(json.loads(Path(index_file).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError):
        return []  # transformers reports a damaged index


def _download(model: str, revision: str | None, name: str) -> str | None:
    """Return the path of a file in the cache, or None if the model has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def request() -> str | None:
        try:
            return hf_hub_download(model, name, revision=revision)
        except RemoteEntryNotFoundError:
            return None

    if not _needs_hub(model):
        raise _HubUnusable
    cached = try_to_load_from_cache(model, name, revision=revision)
    if cached is not None:  # a path, or the cache's mark for a file that does not exist
        return cached if isinstance(cached, str) else None

    # A node that has the model in its cache may have been given it because it has no way to the hub.
    may_be_cut_off = try_to_load_from_cache(model, CONFIG_FILES[0], revision=revision) is not None
    try:
        return call_with_retries(_HUB, request, trust_driver=not may_be_cut_off)
    except Outage:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise _HubUnusable from error


def _needs_hub(model: str) -> bool:
    from huggingface_hub import is_offline_mode

    return bool(_HUB_ID.fullmatch(model)) and not os.path.exists(model) and not is_offline_mode()
