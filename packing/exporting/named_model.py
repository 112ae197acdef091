"""Making what `model.name` names loadable, if it is a run, a checkpoint or an adapter."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import other_base
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import INITIAL_MODEL, RUN
from packing.checkpoint.stamps import LAST_FILES, is_exported, read_stamp
from packing.checkpoint.tensor_store import TensorStore
from packing.compat.tokenization import optional_model_file
from packing.config.model import LoraConfig, ModelConfig
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.model_folder import PRETRAINED, write_model
from packing.model.weights.saved_adapter import ADAPTER_CONFIG
from packing.storage.location import Location
from packing.storage.scratch import temporary_folder
from packing.tokenization.downloads import ADAPTER_FILES, TOKENIZER_FILES, download_files
from packing.tokenization.model_source import ModelSource, locate_model

BASE_KEY = "base_model_name_or_path"  # in an adapter's config

# What a trained model has behind it, and so must not be done to it again.
_ALREADY_TRAINED: dict[str, Any] = {"from_scratch": False, "init_untrained_tokens": False, "freeze": ()}


def resolve_model(model: ModelConfig, scratch: Path, key: str = "model.name") -> ModelConfig:
    """Return `model` with a whole model as its name, and any adapter as its `lora.init_from`.

    A run stands for its newest checkpoint. One that the run has not exported is exported to the folder `scratch`,
    which the caller keeps for as long as the model may be loaded. `key` is the config key, for messages.
    """
    if export := export_of_emptied_run(model.name):
        model = model.model_copy(update={"name": export})
    if names_checkpoint(model.name):
        return _from_checkpoint(model, scratch, key)
    if adapter := find_adapter(model, key):
        return _from_adapter(model, adapter, key)
    if read_stamp(Location.of(model.name)):
        return model.model_copy(update={"from_scratch": False})
    return model


def names_checkpoint(name: str) -> bool:
    """Tell whether `name` is the folder of a run or of a checkpoint."""
    folder = Location.of(name)
    has_checkpoints = any((folder / child).exists() for child in (RUN, checkpoints.CHECKPOINTS, checkpoints.RECORD))
    # A model's folder may hold another trainer's checkpoints.
    return has_checkpoints and not any((folder / child).exists() for child in LAST_FILES)


def export_of_emptied_run(name: str) -> str | None:
    """If `name` is a run on a disk whose checkpoints have been deleted, return the path of its model/."""
    folder = Location.of(name)
    if not folder.is_local or not (folder / RUN).exists() or checkpoints.saved(folder):
        return None
    export = folder / "model"
    return export.path if any((export / file).exists() for file in LAST_FILES) else None


def locate_base(checkpoint: Checkpoint) -> ModelSource:
    """Return the model that the checkpoint's run began with. If that is the run's own copy, it moves with the run."""
    source = checkpoint.record.model.source
    own_copy = replace(source, name=str(checkpoint.run_folder / INITIAL_MODEL))
    if Path(source.name).name == INITIAL_MODEL and own_copy.digest() and not other_base(own_copy, checkpoint.record):
        return own_copy
    return source


def locate_adapters_base(adapter: str, base: str | None) -> str | None:
    """Return where the `base` that an adapter names is now. If that is its run's own copy, it moves with the run."""
    if not base or Path(base).name != INITIAL_MODEL or not os.path.isabs(adapter):
        return base
    for run_folder in Path(adapter).parents[:2]:  # a snapshot lies one folder deeper
        if (run_folder / RUN).exists() and (run_folder / INITIAL_MODEL / "config.json").exists():
            return str(run_folder / INITIAL_MODEL)
    return base


def find_adapter(model: ModelConfig, key: str) -> str | None:
    """Return the absolute path or the hub id of the adapter that `model` names. None if it names a whole model."""
    folder = Location.of(model.name)
    if not folder.is_local:
        raise PackingError(f"{key}: {folder} is neither a run nor a checkpoint. Copy a model's folder to a disk first.")
    name = locate_model(key, model.name)
    if not _is_adapter(name, model.revision):
        return None
    if model.revision and not os.path.isabs(name):
        adapter_config = optional_model_file(name, ADAPTER_CONFIG, model.revision)
        download_files(name, model.revision, [*ADAPTER_FILES, *TOKENIZER_FILES])
        return os.path.dirname(adapter_config or name)
    return name


def find_export(checkpoint: Checkpoint, as_adapter: bool) -> Location | None:
    """Return the folder on a disk to which its run has exported this very checkpoint, if there is one."""
    exports = [checkpoint.run_folder / name for name in ("adapter", "model", "best")]
    return next(
        (folder for folder in exports if folder.is_local and is_exported(folder, checkpoint.record, as_adapter)), None
    )


def folder_without_weights(checkpoint: Checkpoint) -> Location:
    """Return a model's folder on a disk that has only the checkpoint's config and tokenizer."""
    if checkpoint.folder.is_local:
        return checkpoint.folder / PRETRAINED
    folder = Location.of(tempfile.mkdtemp(dir=temporary_folder()))
    for name in (checkpoint.folder / PRETRAINED).files():
        (folder / name).write((checkpoint.folder / PRETRAINED / name).read())
    return folder


def _from_checkpoint(model: ModelConfig, scratch: Path, key: str) -> ModelConfig:
    checkpoint = checkpoints.named(model.name, key, by_content=False)
    is_adapter = checkpoint.record.model.adapter is not None
    export = find_export(checkpoint, is_adapter)
    if export is None:
        checkpoint = checkpoints.named(model.name, key)
        export = Location.of(scratch)
        export.delete()
        store = TensorStore(checkpoint.folder)
        write_model(store, checkpoint.record, export, adapter=is_adapter, source=locate_base(checkpoint))
    notice(f"{key}: the weights are those of {checkpoint.folder}")

    trained = checkpoint.record.model_settings
    as_trained = {
        "name": export.path,
        "revision": None,
        "tokenizer": None,
        "module": model.module or trained.module,
        "quantize": trained.quantize,
    }
    if is_adapter:
        as_trained_on = as_trained | {"overrides": trained.overrides | model.overrides}
        return _from_adapter(model.model_copy(update=as_trained_on), export.path, key)
    whole = {"lora": None, "vision_tower": "frozen", "projector": "frozen"}
    return model.model_copy(update=as_trained | whole | _ALREADY_TRAINED)


def _is_adapter(name: str, revision: str | None) -> bool:
    return not _has_file(name, revision, "config.json") and _has_file(name, revision, ADAPTER_CONFIG)


def _has_file(name: str, revision: str | None, file_name: str) -> bool:
    download_files(name, revision, [file_name])
    try:
        return optional_model_file(name, file_name, revision) is not None
    except (OSError, ValueError):  # no such model, which loading it will report
        return False


def _from_adapter(model: ModelConfig, adapter: str, key: str) -> ModelConfig:
    as_it_is = {
        "lora": LoraConfig(init_from=adapter),
        "vision_tower": "frozen",  # the adapter itself says where it lies
        "projector": "frozen",
    }
    return with_base_of(model, adapter, key).model_copy(update=as_it_is | _ALREADY_TRAINED)


def with_base_of(model: ModelConfig, adapter: str, key: str) -> ModelConfig:
    """Return `model` with the adapter's base as its name. `adapter` is an absolute path or a hub id.

    The adapter's own tokenizer is used if it has one, since that may have more tokens.
    """
    settings = json.loads(Path(optional_model_file(adapter, ADAPTER_CONFIG, None) or "").read_bytes())
    base = locate_adapters_base(adapter, settings.get(BASE_KEY))
    if not base or (os.path.isabs(base) and not os.path.exists(base)):
        raise PackingError(
            f"{key}: the base of the adapter {adapter}, {base or 'which it does not name'}, cannot be found. "
            "Name the base here, and the adapter in model.lora.init_from."
        )
    own_tokenizer = adapter if _has_file(adapter, None, "tokenizer_config.json") else None
    on_its_base = {
        "name": base,
        "revision": settings.get("revision"),
        "tokenizer": model.tokenizer or own_tokenizer,
    }
    return model.model_copy(update=on_its_base)
