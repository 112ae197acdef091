"""Sending each step's numbers to TensorBoard, Weights & Biases or MLflow. It all runs on the driver."""

import importlib.util
import math
import re
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from packing.checkpoint.run_folder import LOGS
from packing.config.schema import Config
from packing.core.console import warn
from packing.core.errors import PackingError, brief, whole_traceback
from packing.storage.location import Location, log_failure
from packing.storage.outages import impatient
from packing.training.callbacks import Callback

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb", "mlflow": "mlflow"}
_UPLOAD_EVERY_S = 60
_EVENT_FILE_BYTES = 1 << 20  # on object storage, where a file is uploaded whole


class _Tracker(Protocol):
    def log(self, step: int, numbers: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: Config) -> None:
    for name in config.run.trackers:
        if not importlib.util.find_spec(_MODULES[name]):
            raise PackingError(f"run.trackers has {name}, which is not installed: pip install {_MODULES[name]}")


class Trackers(ExitStack, Callback):
    """One that fails is dropped with a warning: metrics.jsonl has everything, and training goes on."""

    def __init__(self, config: Config, folder: Location, run_id: str) -> None:
        super().__init__()
        self.arguments = (config, folder, run_id)
        self.open: dict[str, _Tracker | None] = dict.fromkeys(config.run.trackers)
        self.callback(self._close_all)

    def _close_all(self) -> None:
        for name in [name for name, tracker in self.open.items() if tracker]:
            self._try(name, None)

    def on_step(self, metrics: dict[str, Any]) -> None:
        for name in list(self.open):
            self._try(name, metrics)

    def _try(self, name: str, record: dict[str, Any] | None) -> None:
        try:
            kind: Any = {"tensorboard": _TensorBoard, "wandb": _WandB, "mlflow": _MLflow}[name]
            tracker = self.open[name] = self.open[name] or kind(*self.arguments)
            if record:
                tracker.log(record["step"], _numbers(record))
            else:
                tracker.close()
        except Exception as error:  # each library has its own kinds
            del self.open[name]
            where = log_failure(self.arguments[1] / LOGS, whole_traceback(error))
            warn(f"{name} failed, and gets no more metrics: {brief(error)}.{where}")


def _numbers(record: dict[str, Any], prefix: str = "") -> dict[str, float]:
    numbers: dict[str, float] = {}
    for key, value in record.items():
        name = prefix + re.sub(r"[^\w.-]", "_", key)  # sources may be called anything
        if isinstance(value, dict):
            numbers |= _numbers(value, f"{name}/")
        elif isinstance(value, int | float) and math.isfinite(value) and name != "step":
            numbers[name] = value
    return numbers


class _TensorBoard:
    def __init__(self, config: Config, folder: Location, run_id: str) -> None:
        self.target = folder / "tensorboard"
        self.local = self.target.path if folder.is_local else tempfile.mkdtemp()
        self.writer: Any = None
        self.sent: dict[str, int] = {}  # each file's size when it was last uploaded
        self.step, self.opened_at, self.uploaded_at = 0, 0.0, time.monotonic()

    def log(self, step: int, numbers: dict[str, float]) -> None:
        from tensorboardX import SummaryWriter

        full = bool(self.sent) and self.sent[max(self.sent)] > _EVENT_FILE_BYTES and self.opened_at < self.uploaded_at
        if self.writer is None or step <= self.step or full:  # after going back, TensorBoard must drop the later steps
            self.close()
            self.writer = SummaryWriter(
                self.local, purge_step=step, flush_secs=10, filename_suffix=f".{time.time_ns()}"
            )
            self.opened_at = time.monotonic()
        self.step = step
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)
        if time.monotonic() - self.uploaded_at > _UPLOAD_EVERY_S:
            self.uploaded_at = time.monotonic()
            with suppress(OSError), impatient():  # the next upload has it all
                self._upload()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            self._upload()

    def _upload(self) -> None:
        for file in () if self.target.is_local else Path(self.local).iterdir():
            if (size := file.stat().st_size) != self.sent.get(file.name):
                with file.open("rb") as source:
                    (self.target / file.name).upload(source)
                self.sent[file.name] = size
        self.uploaded_at = time.monotonic()


class _WandB:
    def __init__(self, config: Config, folder: Location, run_id: str) -> None:
        import wandb

        where = folder.path if folder.is_local else tempfile.mkdtemp()
        settings = wandb.Settings(quiet=True, console="off")
        self.run = wandb.init(
            id=run_id, name=folder.name, resume="allow", dir=where, config=config.saved(), settings=settings
        )
        self.run.define_metric("*", step_metric="step")  # its own step cannot go back

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.run.log({"step": step, **numbers})

    def close(self) -> None:
        self.run.finish()


class _MLflow:
    def __init__(self, config: Config, folder: Location, run_id: str) -> None:
        import mlflow

        earlier: Any = mlflow.search_runs(filter_string=f"tags.packing_run = '{run_id}'", output_format="list")
        mlflow.start_run(
            earlier[0].info.run_id if earlier else None, run_name=folder.name, tags={"packing_run": run_id}
        )
        mlflow.log_dict(config.saved(), "config.json")
        self.mlflow = mlflow

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.mlflow.log_metrics(numbers, step, synchronous=False)

    def close(self) -> None:
        self.mlflow.flush_async_logging()
        self.mlflow.end_run()
