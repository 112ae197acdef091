"""A run's folder: checking that the run will overwrite nothing of the user's, and noting what ran in it."""

import importlib.metadata
import json
import os
import platform
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

import packing
from packing.checkpoint import metrics_log
from packing.checkpoint.stamps import read_stamp, refuse_foreign_model
from packing.core.console import warn
from packing.core.errors import PackingError
from packing.storage.location import Location, writing_to

# What a run's folder holds.
RUN = "run.json"
RESOLVED = "resolved.yaml"
LOGS = "logs"
PROFILE = "profile"
INDEX = "index"
EVALUATION = "evaluation"
INITIAL_MODEL = "initial_model"  # a copy of the run, checkpoint or adapter that model.name names
BASES = "bases"  # exports that an Engine or a run on object storage has started from
EXPORTS = ("model", "adapter", "best")
_SNAPSHOTS = "snapshots"
_CHECKPOINTS = "checkpoints"

RUN_FORMAT_VERSION = 1
_OUTPUTS = {metrics_log.METRICS, RESOLVED, "model", "adapter", _CHECKPOINTS, _SNAPSHOTS}
_LIBRARIES = (
    "ray",
    "torch",
    "transformers",
    "tokenizers",
    "fastokens",
    "pyarrow",
    "numpy",
    "peft",
    "torchao",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "bitsandbytes",
)


def check_run_folder(folder: Location) -> None:
    """Raise if `folder` is not a run's, and holds something under a name that a run writes."""
    if not folder.is_file():
        names = set(folder.children())
        if RUN in names or not names & _OUTPUTS:
            return
    raise PackingError(
        f"run.dir={folder} holds files that are not a run's, and would be overwritten. Name another folder."
    )


def refuse_overwriting(
    folder: Location, *, exports: Collection[str], inputs: Mapping[str, str | None], has_checkpoint: bool
) -> None:
    """Before training, raise if the run's results would overwrite one of its inputs or a model of the user's.

    `exports` are those of `EXPORTS` that the run will write. `inputs` has, by config key, each value that may be a
    local path.
    """
    for key, path in inputs.items():
        if path and _is_output_of(folder, path):
            raise PackingError(
                f"{key}={path} is an output of run.dir={folder}, and would be overwritten. Give another run.dir."
            )
    for name in exports:
        refuse_foreign_model(folder / name)
    if not has_checkpoint:
        _warn_of_earlier_weights(folder)


def write_run_files(folder: Location, resolved_config: dict[str, Any]) -> str:
    """Write run.json and resolved.yaml. Return the run's id, which it keeps when it resumes."""
    run_id = uuid.uuid4().hex[:12]
    with suppress(FileNotFoundError, ValueError, KeyError):
        run_id = json.loads((folder / RUN).read())["id"]
    description = {"format_version": RUN_FORMAT_VERSION, "id": run_id, "versions": _installed_versions()}
    with writing_to(folder):
        (folder / RUN).write(json.dumps(description, indent=2) + "\n")
        (folder / RESOLVED).write(yaml.safe_dump(resolved_config, sort_keys=False, allow_unicode=True))
    return run_id


def _is_output_of(folder: Location, path: str) -> bool:
    """Return whether `path` exists, and lies where the run in `folder` writes weights."""
    if not folder.is_local:
        return False
    resolved = Path(os.path.expanduser(path)).resolve()
    outputs = [Path(folder.key, name).resolve() for name in (*EXPORTS, _SNAPSHOTS, _CHECKPOINTS)]
    return resolved.exists() and any(resolved.is_relative_to(output) for output in outputs)


def _warn_of_earlier_weights(folder: Location) -> None:
    """A new run leaves an earlier run's exports until it ends, so they could be mistaken for its own."""
    stale = []
    for name in (*EXPORTS, _SNAPSHOTS):
        output = folder / name
        if output.is_file() or not output.children():
            continue
        if name == _SNAPSHOTS or read_stamp(output):
            stale.append(f"{name}/")
    if stale:
        warn(
            f"{folder} has no checkpoint, so this is a new run. Until it replaces them, these hold an earlier run's "
            f"weights: {', '.join(stale)}."
        )


def _installed_versions() -> dict[str, str]:
    versions = {"packing": packing.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
