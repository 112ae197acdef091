"""A run's folder: claiming it, the record of what ran in it, and metrics.jsonl, which has each step once."""

import importlib.metadata
import json
import math
import os
import platform
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

import packing
from packing.checkpoint.stamps import read_stamp, refuse_foreign_model
from packing.config.schema import Config
from packing.core.console import warn
from packing.core.errors import PackingError, brief
from packing.storage.location import Location, writing_to

RUN = "run.json"
METRICS = "metrics.jsonl"
LOGS = "logs"
INDEX = "index"
EVALUATION = "evaluation"
_TAILS = "metrics-tails"
_MOST_TAILS = 256
RESOLVED = "resolved.yaml"
RUN_FORMAT_VERSION = 1
_UPLOAD_EVERY_S = 30
_OUTPUTS = {METRICS, "model", "checkpoints", "snapshots", "adapter", RESOLVED}
EXPORTS = ("model", "adapter", "best")
_LIBRARIES = ["ray", "torch", "transformers", "tokenizers", "fastokens", "pyarrow", "numpy", "peft", "torchao"]
_LIBRARIES += ("flash-attn", "flash-attn-3", "flash-attn-4", "bitsandbytes")


def check_run_folder(folder: Location) -> None:
    names = set() if folder.is_file() else set(folder.children())
    if folder.is_file() or (RUN not in names and names & _OUTPUTS):
        raise PackingError(
            f"run.dir={folder} holds files that are not a run's, and would be overwritten. Name another folder."
        )


def check_exports(folder: Location, config: Config, begun: bool) -> None:
    """Before training, that its results will overwrite nothing of the user's. `begun`: the run has a checkpoint."""
    lora = config.model.lora
    wanted = {"model": True, "adapter": lora and lora.merge, "best": config.run.keep_best}
    inputs = {"model.name": config.model.name, "model.tokenizer": config.model.tokenizer}
    for key, path in (inputs | {"data.chat_template": config.data.chat_template}).items():
        place = Path(os.path.expanduser(path or "")).resolve()
        owned = (Path(folder.key, name).resolve() for name in (*EXPORTS, "snapshots", "checkpoints"))
        if path and folder.is_local and place.exists() and any(map(place.is_relative_to, owned)):
            raise PackingError(
                f"{key}={path} is an output of run.dir={folder}, and would be overwritten. Give another run.dir."
            )
    for name in EXPORTS:
        if wanted[name]:
            refuse_foreign_model(folder / name, begun)
    earlier = [name for name in (*EXPORTS, "snapshots") if not (folder / name).is_file() and (folder / name).children()]
    if not begun and (earlier := [name for name in earlier if name == "snapshots" or read_stamp(folder / name)]):
        warn(
            f"{folder} has no checkpoint, so this is a new run. Until it replaces them, these hold an earlier run's "
            f"weights: {', '.join(f'{name}/' for name in earlier)}."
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


def read_metrics(folder: Location) -> Iterator[dict[str, Any]]:
    """With the lines that metrics.jsonl has yet to take in. One that a kill cut short is left out."""
    last = 0
    for file in [folder / METRICS, *(folder / _TAILS / name for name in (folder / _TAILS).children())]:
        for record in _records(file):
            if file.name == METRICS or record["step"] == last + 1:
                last = record["step"]
                yield record


def _records(file: Location) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), file.open() as stream:
        rest = b""
        while data := stream.read(1 << 20):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


class MetricsLog:
    """Object stores cannot append, so for those a local copy grows. Its new lines are uploaded now and then as a tail,
    and all of it only when it has doubled, when the tails are many, and at the end.
    """

    def __init__(
        self, folder: Location, earlier: Location, step: int, confirm: Callable[[], None], tell: Callable[[str], Any]
    ) -> None:
        """The log begins with the lines of the run in `earlier`, up to `step`. `confirm` comes before an upload."""
        self.confirm = confirm
        self.file, self.tails = folder / METRICS, folder / _TAILS
        self.local = self.file if folder.is_local else Location.of(tempfile.mkdtemp()) / METRICS
        self.uploaded_at, self.tell = time.monotonic(), tell
        self.thread, self.uploading = ThreadPoolExecutor(1), list[Future[None]]()
        with writing_to(self.file), self.local.create() as file:
            for record in read_metrics(earlier):
                if record["step"] <= step:
                    file.write(json.dumps(record).encode() + b"\n")
            self.size = file.tell()  # of whole lines
        self.sent = self.sent_whole = self.tail_count = 0
        if folder.is_local:  # a run may have been copied from object storage
            self.tails.delete()

    def append(self, record: dict[str, Any]) -> None:
        with writing_to(self.file), open(self.local.path, "ab") as file:
            written = file.write(json.dumps(_finite(record)).encode() + b"\n")
        self.size += written
        due = not self.file.is_local and time.monotonic() - self.uploaded_at > _UPLOAD_EVERY_S
        if due and all(each.done() for each in self.uploading):
            self.uploading = [self.thread.submit(self._upload, False)]

    def secure(self, whole: bool = False) -> None:
        """Called before each checkpoint, which should not be ahead of the log."""
        if self.file.is_local:
            with writing_to(self.file), open(self.file.path, "a") as file:
                os.fsync(file.fileno())
        else:
            self.thread.submit(self._upload, whole).result()

    def _upload(self, whole: bool) -> None:
        size = self.size
        whole = whole or size >= 2 * self.sent_whole or self.tail_count >= _MOST_TAILS
        try:
            self.confirm()
            with open(self.local.path, "rb") as source:
                if whole and size > self.sent_whole:
                    self.file.upload(source)
                    self.tails.delete()
                    self.sent_whole, self.tail_count = size, 0
                elif size > self.sent:
                    source.seek(self.sent)
                    (self.tails / f"{self.sent:016}.jsonl").write(source.read(size - self.sent))
                    self.tail_count += 1
            self.sent = size
        except OSError as error:
            self.tell(f"Warning: {self.file} could not be uploaded, and training goes on: {brief(error)}")
        self.uploaded_at = time.monotonic()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
