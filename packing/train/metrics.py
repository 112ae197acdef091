"""metrics.jsonl: each step once, whatever happened to the run."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from pyarrow import fs as arrow_fs

from packing.storage import Location, writing_to

METRICS = "metrics.jsonl"
_UPLOAD_EVERY_S = 30


def read_metrics(folder: Location) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    file = folder / METRICS
    if not file.exists():
        return
    with file.open() as stream:
        rest = b""
        while data := stream.read(1 << 20):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


class MetricsLog:
    """Object stores cannot append, so for those a local copy grows, and is uploaded now and then."""

    def __init__(self, folder: Location, earlier: Location, step: int) -> None:
        """The log begins with the lines of the run in `earlier`, up to `step`."""
        self.file = folder / METRICS
        self.local = self.file if folder.is_local else Location.of(tempfile.mkdtemp()) / METRICS
        self.uploaded_at = time.monotonic()
        with writing_to(self.file), self.local.create() as file:
            for record in read_metrics(earlier):
                if record["step"] <= step:
                    file.write(json.dumps(record).encode() + b"\n")

    def append(self, record: dict[str, Any]) -> None:
        with writing_to(self.file), open(self.local.path, "a") as file:
            file.write(json.dumps(_finite(record)) + "\n")
        if not self.file.is_local and time.monotonic() - self.uploaded_at > _UPLOAD_EVERY_S:
            self.secure()

    def secure(self) -> None:
        """Called before each checkpoint, which must never be ahead of the log."""
        if self.file.is_local:
            with writing_to(self.file), open(self.file.path, "a") as file:
                os.fsync(file.fileno())
        else:
            arrow_fs.copy_files(self.local.path, self.file.path, destination_filesystem=self.file.fs)
            self.uploaded_at = time.monotonic()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
