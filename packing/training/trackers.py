"""Sending each step's numbers to TensorBoard, Weights & Biases or MLflow. It all runs on the driver."""

import importlib.util
import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from packing.checkpoint.run_folder import LOGS
from packing.core.console import warn
from packing.core.errors import PackingError, brief, whole_traceback
from packing.storage.location import Location, log_failure
from packing.storage.retries import without_retries
from packing.storage.scratch import temporary_folder

_UPLOAD_EVERY_S = 60
_MAX_EVENT_FILE_BYTES = 1 << 20  # on object storage, where a file is uploaded whole each time that it has grown


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of the run."""

    folder: Location
    id: str  # it stays the same when the run resumes, so a tracker goes on with the same entry
    config: dict[str, Any]  # as in resolved.yaml

    @property
    def name(self) -> str:
        return self.config["run"]["name"] or self.folder.name


class _Tracker(Protocol):
    library: ClassVar[str]  # to import, and to install

    def __init__(self, run: TrackedRun) -> None: ...

    def log(self, step: int, numbers: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    """Writes event files into the run's folder. For object storage they are written locally, and uploaded."""

    library: ClassVar[str] = "tensorboardX"

    def __init__(self, run: TrackedRun) -> None:
        self.target = run.folder / "tensorboard"
        self.local_folder = self.target.path if run.folder.is_local else tempfile.mkdtemp(dir=temporary_folder())
        self.writer: Any = None
        self.last_step = 0
        self.opened_at = 0.0
        self.uploaded_at = time.monotonic()
        self.uploaded_sizes: dict[str, int] = {}  # by file name

    def log(self, step: int, numbers: dict[str, float]) -> None:
        has_gone_back = step <= self.last_step  # to a checkpoint, after a failure
        if self.writer is None or has_gone_back or self._is_file_full():
            self._open_new_file(step)
        self.last_step = step
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)
        if time.monotonic() - self.uploaded_at > _UPLOAD_EVERY_S:
            self.uploaded_at = time.monotonic()  # also if the upload fails
            with suppress(OSError), without_retries():  # the next upload has it all
                self._upload()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            self._upload()

    def _is_file_full(self) -> bool:
        """Tell whether the open file was over the size limit when it was last uploaded."""
        if not self.uploaded_sizes or self.uploaded_at <= self.opened_at:
            return False
        newest_file = max(self.uploaded_sizes)  # their names begin with the time
        return self.uploaded_sizes[newest_file] > _MAX_EVENT_FILE_BYTES

    def _open_new_file(self, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        self.close()
        # `purge_step` has TensorBoard drop what earlier files say of this step and later ones.
        self.writer = SummaryWriter(
            self.local_folder, purge_step=first_step, flush_secs=10, filename_suffix=f".{time.time_ns()}"
        )
        self.opened_at = time.monotonic()

    def _upload(self) -> None:
        if not self.target.is_local:
            for file in Path(self.local_folder).iterdir():
                size = file.stat().st_size
                if size != self.uploaded_sizes.get(file.name):
                    with file.open("rb") as content:
                        (self.target / file.name).upload(content)
                    self.uploaded_sizes[file.name] = size
        self.uploaded_at = time.monotonic()


class _WandB:
    library: ClassVar[str] = "wandb"

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self.run = wandb.init(
            id=run.id,
            name=run.name,
            resume="allow",
            dir=run.folder.path if run.folder.is_local else tempfile.mkdtemp(dir=temporary_folder()),
            config=run.config,
            settings=wandb.Settings(quiet=True, console="off"),
        )
        self.run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.run.log({"step": step, **numbers})

    def close(self) -> None:
        self.run.finish()


class _MLflow:
    library: ClassVar[str] = "mlflow"

    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        self.mlflow = mlflow
        # MLflow chooses its own ids, so a resumed run finds its entry by a tag.
        earlier = mlflow.search_runs(filter_string=f"tags.packing_run = '{run.id}'", output_format="list")
        mlflow_id = earlier[0].info.run_id if earlier else None
        mlflow.start_run(mlflow_id, run_name=run.name, tags={"packing_run": run.id})
        mlflow.log_dict(run.config, "config.json")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.mlflow.log_metrics(numbers, step, synchronous=False)

    def close(self) -> None:
        self.mlflow.flush_async_logging()
        self.mlflow.end_run()


_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB, "mlflow": _MLflow}


def check_trackers(names: Sequence[str]) -> None:
    """Raise if the library of one of `run.trackers` is not installed."""
    for name in names:
        library = _TRACKERS[name].library
        if not importlib.util.find_spec(library):
            raise PackingError(f"run.trackers has {name}, which is not installed: pip install {library}")


class Trackers:
    """A run's trackers, as a context that closes them. Each is opened when the first step is logged.

    One that fails is dropped with a warning: metrics.jsonl has everything, and training goes on.
    """

    def __init__(self, names: Sequence[str], run: TrackedRun) -> None:
        self.run = run
        self.working = list(dict.fromkeys(names))  # the names of those that have not failed
        self.opened: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, tracker in list(self.opened.items()):
            with self._dropping_on_error(name):
                tracker.close()

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        """Log the numbers among one step's metrics."""
        for name in list(self.working):
            with self._dropping_on_error(name):
                if name not in self.opened:
                    self.opened[name] = _TRACKERS[name](self.run)
                self.opened[name].log(metrics["step"], _flatten_numbers(metrics))

    @contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library has its own kinds
            self.working.remove(name)
            self.opened.pop(name, None)
            log_hint = log_failure(self.run.folder / LOGS, whole_traceback(error))
            warn(f"{name} failed, and gets no more metrics: {brief(error)}.{log_hint}")


def _flatten_numbers(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Collect the finite numbers in nested metrics, under names such as "source_loss/web". The step is left out."""
    numbers: dict[str, float] = {}
    for key, value in metrics.items():
        name = prefix + re.sub(r"[^\w.-]", "_", key)  # sources may be called anything
        if isinstance(value, dict):
            numbers |= _flatten_numbers(value, f"{name}/")
        elif isinstance(value, int | float) and math.isfinite(value) and name != "step":
            numbers[name] = value
    return numbers
