"""A run's metrics.jsonl, which has a line for each step, once, however often the run has gone back to a checkpoint."""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from packing.core.errors import brief
from packing.storage.location import Location, writing_to
from packing.storage.scratch import temporary_folder

METRICS = "metrics.jsonl"
_TAILS = "metrics-tails"  # in object storage: files with the lines that metrics.jsonl has yet to take in
_MAX_TAILS = 256
_UPLOAD_EVERY_S = 30
_READ_BYTES = 1 << 20


def read_metrics(folder: Location) -> Iterator[dict[str, Any]]:
    """Yield each step's line from a run's folder, including those that are still in tails."""
    tails = folder / _TAILS
    tail_names = tails.children()
    last_step = 0
    for line in _read_lines(folder / METRICS):
        last_step = line["step"]
        yield line
    for name in tail_names:
        for line in _read_lines(tails / name):
            if line["step"] == last_step + 1:  # a kill may have left tails that the file has since taken in
                last_step = line["step"]
                yield line


class MetricsLog:
    """Appends to metrics.jsonl.

    Object stores cannot append, so for those a local copy grows. Now and then its new lines are uploaded as a tail.
    The whole file is uploaded only when it has doubled, when the tails are many, and at the end.
    """

    def __init__(
        self,
        folder: Location,
        earlier: Location,
        step: int,
        confirm: Callable[[], None],
        tell: Callable[[str], object],
    ) -> None:
        """Begin the log in `folder` with the lines up to `step` of the run in `earlier`: itself, or its parent.

        `confirm` is called before each upload, and raises if the folder is no longer this job's. `tell` gets warnings.
        """
        self._confirm = confirm
        self._tell = tell
        self._file = folder / METRICS
        self._tails = folder / _TAILS
        self._local_file = (
            self._file if folder.is_local else Location.of(tempfile.mkdtemp(dir=temporary_folder())) / METRICS
        )

        self._uploader = ThreadPoolExecutor(max_workers=1)
        self._background_upload: Future[None] | None = None
        self._uploaded_at = time.monotonic()
        self._uploaded_bytes = 0  # in the file and the tails together
        self._uploaded_file_bytes = 0  # in the file alone
        self._tail_count = 0

        with writing_to(self._file), self._local_file.create() as file:
            for line in read_metrics(earlier):
                if line["step"] <= step:
                    file.write(_encode(line))
            self.size = file.tell()  # in bytes. It counts only whole lines, so the uploader may read it at any time.
        if folder.is_local:  # a run that was copied from object storage may have some
            self._tails.delete()

    def append(self, record: dict[str, Any]) -> None:
        with writing_to(self._file), open(self._local_file.path, "ab") as file:
            written = file.write(_encode(_replace_non_finite(record)))
        self.size += written

        is_due = not self._file.is_local and time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_S
        is_uploading = self._background_upload is not None and not self._background_upload.done()
        if is_due and not is_uploading:
            self._background_upload = self._uploader.submit(self._upload, whole=False)

    def secure(self, whole: bool = False) -> None:
        """Make every line so far survive a crash, as a checkpoint must not be ahead of the log.

        With `whole`, they all go into metrics.jsonl itself, and no tail is left.
        """
        if self._file.is_local:
            with writing_to(self._file), open(self._file.path, "a") as file:
                os.fsync(file.fileno())
        else:
            self._uploader.submit(self._upload, whole=whole).result()

    def _upload(self, whole: bool) -> None:
        size = self.size
        whole = whole or size >= 2 * self._uploaded_file_bytes or self._tail_count >= _MAX_TAILS
        try:
            self._confirm()
            if whole and size > self._uploaded_file_bytes:
                self._upload_file(size)
            elif size > self._uploaded_bytes:
                self._upload_tail(size)
            self._uploaded_bytes = size
        except OSError as error:
            self._tell(f"Warning: {self._file} could not be uploaded, and training goes on: {brief(error)}")
        self._uploaded_at = time.monotonic()

    def _upload_file(self, size: int) -> None:
        with open(self._local_file.path, "rb") as source:
            self._file.upload(source)
        self._tails.delete()
        self._uploaded_file_bytes = size
        self._tail_count = 0

    def _upload_tail(self, size: int) -> None:
        start = self._uploaded_bytes
        with open(self._local_file.path, "rb") as source:
            source.seek(start)
            lines = source.read(size - start)
        (self._tails / f"{start:016}.jsonl").write(lines)  # named by its offset, so that tails sort in order
        self._tail_count += 1


def _read_lines(file: Location) -> Iterator[dict[str, Any]]:
    """Yield the lines of a file that need not exist. One that a kill cut short is left out."""
    with suppress(FileNotFoundError), file.open() as stream:
        unfinished = b""
        while data := stream.read(_READ_BYTES):
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                try:
                    parsed = json.loads(line)
                except ValueError:
                    continue
                yield parsed


def _encode(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _replace_non_finite(value: Any) -> Any:
    """Put None in place of each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
