"""Starting a run from an earlier run, a checkpoint or an adapter that `model.name` names.

A run or a checkpoint stands for the model that the run exports as `model/`. An adapter goes on training, on its base.
The new run keeps what it started from in its own folder, so it resumes whatever becomes of the original.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import INITIAL_MODEL
from packing.checkpoint.stamps import LAST_FILES, read_stamp
from packing.checkpoint.tensor_store import TensorStore
from packing.config.model import LoraConfig, ModelConfig
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.model_folder import write_model
from packing.exporting.named_model import (
    find_adapter,
    find_export,
    folder_without_weights,
    names_checkpoint,
    with_base_of,
)
from packing.storage.location import Location, writing_to
from packing.storage.scratch import temporary_folder

_KEY = "model.name"
_ORIGIN = "origin.json"  # in a run's copy: what `model.name` was, and the keys that the earlier run passes on
_OTHER_TRAINERS_STATE = (".pt", ".pth")  # such as an optimizer's, beside an adapter

Inherited = dict[str, Any]  # keys of `model` that apply unless the config gives them


def with_initial_model(config: Config, needs_weights: bool = False) -> Config:
    """Return the config with a model that transformers can load, for a command that writes nothing to the run.

    Unless it `needs_weights`, a checkpoint that has not been exported gives only its config and its tokenizer.
    """
    model = config.model
    run_folder = Location.of(config.run.dir)
    if _has_copy_of(run_folder, model.name) and checkpoints.newest(run_folder):
        return _with_copy(config, run_folder / INITIAL_MODEL)
    if not names_checkpoint(model.name):
        adapter = find_adapter(model, _KEY)
        return _with_model(config, _on_adapter(model, adapter)) if adapter else config

    checkpoint = checkpoints.named(model.name, _KEY, by_content=False)
    folder = find_export(checkpoint, _is_kept_as_adapter(checkpoint))
    if folder is None and (needs_weights or _is_kept_as_adapter(checkpoint)):
        folder = Location.of(tempfile.mkdtemp(dir=temporary_folder()))
        checkpoint = _export(model.name, folder)
    return _with_folder(config, folder or folder_without_weights(checkpoint), _inherited_from(checkpoint))


def keep_initial_model(config: Config, resumes: bool) -> Config:
    """As `with_initial_model`, for the run itself. A new run first makes its own copy of what `model.name` names."""
    name = config.model.name
    run_folder = Location.of(config.run.dir)
    if Location.of(name).key == run_folder.key:
        raise PackingError(f"{_KEY}={name} is this run's own folder. Give another run.dir.")
    if resumes:
        return with_initial_model(config, needs_weights=True)
    if not run_folder.is_local:
        _require_export(name)
        return with_initial_model(config, needs_weights=True)

    copy = run_folder / INITIAL_MODEL
    parent = _parents_folder(config)
    if parent and _has_copy_of(parent, name):
        inherited = _read_origin(parent / INITIAL_MODEL)["inherited"]
        _begin_copy(copy, name, inherited)
        _link_files(parent / INITIAL_MODEL, copy)
    elif names_checkpoint(name):
        checkpoint = checkpoints.named(name, _KEY, by_content=False)
        _begin_copy(copy, name, _inherited_from(checkpoint))
        if export := find_export(checkpoint, _is_kept_as_adapter(checkpoint)):
            _link_files(export, copy)
        else:
            checkpoint = _export(name, copy)
        notice(f"Starting from the weights of {checkpoint.folder}")
    elif (adapter := find_adapter(config.model, _KEY)) and os.path.isabs(adapter):
        _begin_copy(copy, name, inherited={})
        _link_files(Location.of(adapter), copy)
    else:
        return with_initial_model(config)
    return _with_copy(config, copy)


def _is_kept_as_adapter(checkpoint: Checkpoint) -> bool:
    lora = checkpoint.record.model_settings.lora
    return bool(lora and not lora.merge)


def _inherited_from(checkpoint: Checkpoint) -> Inherited:
    """Return what it takes to load the checkpoint's model as it trained, and its export does not say."""
    trained = checkpoint.record.model_settings
    inherited: Inherited = {"module": trained.module}
    if _is_kept_as_adapter(checkpoint):
        inherited |= {"quantize": trained.quantize, "overrides": trained.overrides}
    return inherited


def _export(name: str, folder: Location) -> Checkpoint:
    """Export the checkpoint that `name` stands for, as its run would. Return that checkpoint."""
    checkpoint = checkpoints.named(name, _KEY)
    notice(f"Exporting {checkpoint.folder}...")
    write_model(TensorStore(checkpoint.folder), checkpoint.record, folder, adapter=_is_kept_as_adapter(checkpoint))
    return checkpoint


def _require_export(name: str) -> None:
    """A run on object storage has no disk for a copy, so what it starts from must be on one already."""
    if not names_checkpoint(name):
        return
    checkpoint = checkpoints.named(name, _KEY, by_content=False)
    if not find_export(checkpoint, _is_kept_as_adapter(checkpoint)):
        raise PackingError(
            f"{_KEY}: {checkpoint.folder} has no export on a disk, and run.dir is on none. Run `packing export {name} "
            f"--out DIR` with a folder that every node can see, and set {_KEY} to that."
        )


def _parents_folder(config: Config) -> Location | None:
    if not config.run.branch_from:
        return None
    return checkpoints.named(config.run.branch_from, "run.branch_from", by_content=False).run_folder


def _has_copy_of(run_folder: Location, name: str) -> bool:
    copy = run_folder / INITIAL_MODEL
    if not copy.is_local or not (copy / _ORIGIN).exists():
        return False
    return bool(_read_origin(copy)["name"] == str(Location.of(name)))


def _read_origin(copy: Location) -> dict[str, Any]:
    return json.loads((copy / _ORIGIN).read())


def _begin_copy(copy: Location, name: str, inherited: Inherited) -> None:
    """Empty the folder, which may hold the copy of an earlier attempt, and note what it will be a copy of."""
    if copy.is_file() or (copy.children() and not (copy / _ORIGIN).exists()):
        raise PackingError(f"{copy} was not written by a run, and would be overwritten. Give another run.dir.")
    if Path(Location.of(name).key).is_relative_to(copy.key):
        raise PackingError(f"{_KEY}={name} lies in run.dir, and would be overwritten. Give another run.dir.")
    with writing_to(copy):
        copy.delete()
        (copy / _ORIGIN).write(json.dumps({"name": str(Location.of(name)), "inherited": inherited}))


def _link_files(original: Location, copy: Location) -> None:
    """Copy a model's folder. Our own exports are replaced and never rewritten, so their weights can be hard links."""
    is_ours = read_stamp(original) is not None
    with writing_to(copy):
        for name in sorted(original.files(), key=lambda name: name in LAST_FILES):
            if name == _ORIGIN or name.startswith((".", "checkpoint-")) or name.endswith(_OTHER_TRAINERS_STATE):
                continue
            source = os.path.realpath((original / name).path)
            target = Path((copy / name).path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_ours and name.endswith(".safetensors"):
                with suppress(OSError):  # as on another disk
                    os.link(source, target)
            if not target.exists():
                shutil.copyfile(source, target)


def _with_copy(config: Config, copy: Location) -> Config:
    return _with_folder(config, copy, _read_origin(copy)["inherited"])


def _with_folder(config: Config, folder: Location, inherited: Inherited) -> Config:
    """Put a model's or an adapter's folder in place of `model.name`."""
    model = config.model
    values = {key: getattr(model, key) or value for key, value in inherited.items()}
    values["overrides"] = inherited.get("overrides", {}) | model.overrides
    model = model.model_copy(update=values | {"name": folder.path, "revision": None})
    adapter = find_adapter(model, _KEY)
    return _with_model(config, _on_adapter(model, adapter) if adapter else model)


def _on_adapter(model: ModelConfig, adapter: str) -> ModelConfig:
    """Have the run go on training the adapter, with those keys of `model.lora` that do not shape one."""
    lora = model.lora or LoraConfig()
    if lora.init_from or model.from_scratch:
        key = "model.lora.init_from" if lora.init_from else "model.from_scratch"
        raise PackingError(f"{_KEY} is a LoRA adapter, which goes on training, so {key} cannot be set as well.")
    lora = lora.model_copy(update={"init_from": adapter})
    return with_base_of(model, adapter, _KEY).model_copy(update={"lora": lora})


def _with_model(config: Config, model: ModelConfig) -> Config:
    return config.model_copy(update={"model": model})
