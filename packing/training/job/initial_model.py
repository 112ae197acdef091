"""Starting a run from an earlier run, a checkpoint or an adapter that `model.name` names.

A run or a checkpoint stands for the model that the run exports as `model/`. An adapter goes on training, on its base.
The new run keeps what it started from in its own folder, so it resumes whatever becomes of the original. A run on
object storage and an `Engine` have no such folder on a disk, and use a lasting export in the earlier run's.
"""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import INITIAL_MODEL
from packing.checkpoint.stamps import is_exported
from packing.config.model import LoraConfig, ModelConfig
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.model_copies import ORIGIN, copy_checkpoint, copy_model, is_kept_as_adapter, lasting_export
from packing.exporting.named_model import (
    export_of_emptied_run,
    find_adapter,
    find_export,
    folder_without_weights,
    names_checkpoint,
    with_base_of,
)
from packing.storage.location import Location, writing_to
from packing.storage.scratch import temporary_folder

_KEY = "model.name"


@dataclass(frozen=True)
class _Origin:
    """What a run has started from. It is stored in the run's copy."""

    names: list[str]  # model.name as it was typed, and as an absolute path. After a move, only the first is the same.
    inherited: dict[str, Any] = field(default_factory=dict)  # keys of `model` that apply unless the config gives them
    tokenizer: str | None = None  # the earlier run's model.tokenizer, of which the export has the trained form
    folder: str | None = None  # where the model is, for a run on object storage

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint | None = None) -> "_Origin":
        """Note what it takes to load the checkpoint's model as it trained, and its export does not say."""
        names = _spellings_of(name)
        if checkpoint is None:
            return cls(names)
        trained = checkpoint.record.model_settings
        inherited: dict[str, Any] = {"module": trained.module}
        if is_kept_as_adapter(checkpoint):
            inherited |= {"quantize": trained.quantize, "overrides": trained.overrides}
        return cls(names, inherited, trained.tokenizer)

    @classmethod
    def read(cls, run_folder: Location) -> "_Origin | None":
        file = run_folder / INITIAL_MODEL / ORIGIN
        return cls(**json.loads(file.read())) if file.exists() else None

    def is_named(self, name: str) -> bool:
        return not set(self.names).isdisjoint(_spellings_of(name))

    def locate_copy(self, run_folder: Location) -> Location:
        return Location.of(self.folder) if self.folder else run_folder / INITIAL_MODEL


def with_initial_model(config: Config, needs_weights: bool = False) -> Config:
    """Return the config with a model that transformers can load, for a command that writes nothing to the run.

    Unless it `needs_weights`, a checkpoint that has not been exported gives only its config and its tokenizer.
    """
    run_folder = Location.of(config.run.dir)
    origin = _Origin.read(run_folder) if run_folder.is_local else None
    if origin and origin.is_named(config.model.name) and checkpoints.newest(run_folder):
        return _with_folder(config, origin.locate_copy(run_folder), origin)
    return _with_named_model(config, needs_weights)


def with_own_loops_model(config: Config) -> Config:
    """As `with_initial_model`, for an `Engine`. It is no run, so it takes nothing from `run.dir`."""
    checkpoint = _find_checkpoint(config.model)
    if checkpoint is None:
        return _with_named_model(config, needs_weights=True)
    notice(f"Starting from the weights of {checkpoint.folder}")
    if config.model.lora and not is_kept_as_adapter(checkpoint):  # its saves and its adapters will name that base
        return _with_folder(config, lasting_export(checkpoint), _Origin.of(config.model.name, checkpoint))
    return _with_named_model(config, needs_weights=True)


def keep_initial_model(config: Config, resumes: bool) -> Config:
    """As `with_initial_model`, for the run itself. A new run first makes its own copy of what `model.name` names."""
    name = config.model.name
    run_folder = Location.of(config.run.dir)
    if Location.of(name) == run_folder:
        raise PackingError(f"{_KEY}={name} is this run's own folder. Give another run.dir.")
    origin = _find_own_origin(config.model, run_folder) if resumes else _make_copy(config, run_folder)
    if origin is None:
        return _with_named_model(config, needs_weights=False)
    return _with_folder(config, origin.locate_copy(run_folder), origin)


def _find_own_origin(model: ModelConfig, run_folder: Location) -> _Origin | None:
    """Return the run's origin if `model` names it, as it did at the start or by another path."""
    origin = _Origin.read(run_folder)
    if origin is None or origin.is_named(model.name):
        return origin
    checkpoint = _find_checkpoint(model)
    if checkpoint and is_exported(origin.locate_copy(run_folder), checkpoint.record, is_kept_as_adapter(checkpoint)):
        return origin
    return None


def _make_copy(config: Config, run_folder: Location) -> _Origin | None:
    """Give a new run its copy. Returns None if `model.name` names nothing that is copied."""
    name = config.model.name
    copy = run_folder / INITIAL_MODEL
    if config.run.branch_from:
        parent = checkpoints.named(config.run.branch_from, "run.branch_from", by_content=False).run_folder
        origin = _Origin.read(parent)
        if origin and origin.is_named(name):
            return _keep_folder(origin.locate_copy(parent), copy, origin)

    if checkpoint := _find_checkpoint(config.model, by_content=True):
        notice(f"Starting from the weights of {checkpoint.folder}")
        origin = _Origin.of(name, checkpoint)
        if not copy.is_local:
            return _keep_folder(lasting_export(checkpoint), copy, origin)
        _begin_copy(copy, origin)
        copy_checkpoint(checkpoint, copy)
        return origin

    folder = export_of_emptied_run(name) or find_adapter(config.model, _KEY)
    if folder and os.path.isabs(folder):
        return _keep_folder(Location.of(folder), copy, _Origin.of(name))
    return None


def _keep_folder(original: Location, copy: Location, origin: _Origin) -> _Origin:
    """Copy a model's folder into the run. A run on object storage only notes where it is."""
    origin = replace(origin, folder=None if copy.is_local else original.path)
    _begin_copy(copy, origin)
    if copy.is_local:
        copy_model(original, copy)
    return origin


def _begin_copy(copy: Location, origin: _Origin) -> None:
    """Empty the folder, which may hold the copy of an earlier attempt, and note what it will be a copy of."""
    if copy.is_file() or (copy.children() and not (copy / ORIGIN).exists()):
        raise PackingError(f"{copy} was not written by a run, and would be overwritten. Give another run.dir.")
    typed_name, absolute_name = origin.names
    if copy.is_local and Path(absolute_name).is_relative_to(copy.key):
        raise PackingError(f"{_KEY}={typed_name} lies in run.dir, and would be overwritten. Give another run.dir.")
    with writing_to(copy):
        copy.delete()
        (copy / ORIGIN).write(json.dumps(asdict(origin)))


def _spellings_of(name: str) -> list[str]:
    """Return the name as it is typed, and as an absolute path. Neither has a URI's password."""
    folder = Location.of(name)
    return [os.path.normpath(name) if folder.is_local else str(folder), str(folder)]


def _find_checkpoint(model: ModelConfig, by_content: bool = False) -> Checkpoint | None:
    """Return the checkpoint that `model.name` stands for, if it names one or a run that has one."""
    if not names_checkpoint(model.name):
        return None
    if model.from_scratch:
        raise PackingError(
            f"{_KEY}={model.name} starts from that run's weights, and model.from_scratch would replace them with "
            f"random ones. Set model.from_scratch=false. For its architecture alone, set {_KEY} to its export."
        )
    if export_of_emptied_run(model.name):
        return None
    checkpoint = checkpoints.named(model.name, _KEY, by_content=False)
    if by_content and not find_export(checkpoint, is_kept_as_adapter(checkpoint)):
        return checkpoints.named(model.name, _KEY)
    return checkpoint


def _with_named_model(config: Config, needs_weights: bool) -> Config:
    """Use what `model.name` names where it is now. An export that is missing lasts only as long as this process."""
    model = config.model
    checkpoint = _find_checkpoint(model, by_content=needs_weights)
    if checkpoint is None:
        if export := export_of_emptied_run(model.name):
            return _with_folder(config, Location.of(export), _Origin.of(model.name))
        adapter = find_adapter(model, _KEY)
        return _with_model(config, _on_adapter(model, adapter)) if adapter else config

    folder = find_export(checkpoint, is_kept_as_adapter(checkpoint))
    if folder is None and (needs_weights or is_kept_as_adapter(checkpoint)):
        folder = Location.of(tempfile.mkdtemp(dir=temporary_folder()))
        copy_checkpoint(checkpoint, folder)
    return _with_folder(config, folder or folder_without_weights(checkpoint), _Origin.of(model.name, checkpoint))


def _with_folder(config: Config, folder: Location, origin: _Origin) -> Config:
    """Put a model's or an adapter's folder in place of `model.name`."""
    model = config.model
    values = {key: getattr(model, key) or value for key, value in origin.inherited.items()}
    values["overrides"] = origin.inherited.get("overrides", {}) | model.overrides
    # With the earlier run's own model.tokenizer, its added tokens would be new again, and lose their trained rows.
    if model.tokenizer and origin.tokenizer in _spellings_of(model.tokenizer):
        values["tokenizer"] = None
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
