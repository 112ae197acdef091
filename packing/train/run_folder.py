"""Claiming a run's folder, and the record of what was run in it."""

import importlib.metadata
import json
import platform
import uuid
from contextlib import suppress

import yaml

import packing
from packing.config import Config
from packing.errors import PackingError
from packing.storage import Location, writing_to

RUN = "run.json"
RESOLVED = "resolved.yaml"
RUN_FORMAT_VERSION = 1
_OUTPUTS = {"metrics.jsonl", "model", "checkpoints", "snapshots", "adapter", RESOLVED}
_LIBRARIES: tuple[str, ...] = (
    "ray",
    "torch",
    "transformers",
    "tokenizers",
    "fastokens",
    "pyarrow",
    "numpy",
    "peft",
    "torchao",
)
_LIBRARIES += ("flash-attn", "flash-attn-3", "flash-attn-4")


def check_run_folder(folder: Location) -> None:
    names = set() if folder.is_file() else set(folder.children())
    if folder.is_file() or (RUN not in names and names & _OUTPUTS):
        raise PackingError(
            f"run.dir={folder} holds files that are not a run's, and would be overwritten. Name another folder."
        )


def describe_run(folder: Location, config: Config) -> str:
    """Returns an id that the run keeps when it resumes."""
    run_id = uuid.uuid4().hex[:12]
    with suppress(FileNotFoundError, ValueError, KeyError):
        run_id = json.loads((folder / RUN).read())["id"]
    versions = {"packing": packing.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    with writing_to(folder):
        (folder / RUN).write(
            json.dumps({"format_version": RUN_FORMAT_VERSION, "id": run_id, "versions": versions}, indent=2) + "\n"
        )
        (folder / RESOLVED).write(yaml.safe_dump(config.saved(), sort_keys=False, allow_unicode=True))
    return run_id
