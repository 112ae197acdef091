"""The callbacks in `train.callbacks`. docs/own-loop.md describes what they see."""

import copy
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError, whole_traceback
from packing.core.user_code import UserFunction
from packing.training.callbacks.builtin import TrainerState, WorkerCallback

_EVENTS = ("on_step", "on_evaluate", "on_save", "on_end")


@dataclass(frozen=True)
class RunView:
    """What a user's callback is given as `run`."""

    _state: TrainerState

    @property
    def step(self) -> int:
        return self._state.cursor.step

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def dir(self) -> str:
        return str(self._state.job.folder)

    @property
    def model(self) -> Any:
        return self._state.engine.model

    def stop(self) -> None:
        self._state.stop = True


class UserCallbacks(WorkerCallback):
    """Calls each of the user's callbacks. One that raises sets `state.failure`, so that all ranks can still save."""

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self._callbacks: list[tuple[str, Any]] = []  # each with its name
        for code in state.job.config.train.callbacks:
            with self._recording_failure(code.name):
                callback = code.function() if inspect.isclass(code.function) else code.function
                self._callbacks.append((code.name, callback))

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        self._call_with_metrics("on_evaluate", metrics)

    def on_step(self, metrics: dict[str, Any]) -> None:
        self._call_with_metrics("on_step", metrics)

    def on_save(self, checkpoint: Checkpoint) -> None:
        for name, handler in self._handlers("on_save"):
            with self._recording_failure(f"{name}, in on_save,"):
                handler(str(checkpoint.folder), RunView(self.state))

    def on_end(self) -> None:
        for name, handler in self._handlers("on_end"):
            with self._recording_failure(f"{name}, in on_end,"):
                handler(RunView(self.state))

    def _call_with_metrics(self, event: str, metrics: dict[str, Any]) -> None:
        """Give each handler a copy, since the run relies on its own fields, and keep only the keys that it adds."""
        for name, handler in self._handlers(event):
            with self._recording_failure(f"{name}, in {event},"):
                copied = copy.deepcopy(metrics)
                handler(copied, RunView(self.state))
                added = {key: value for key, value in copied.items() if key not in metrics}
                metrics |= json.loads(json.dumps(added, default=_as_json_value))

    def _handlers(self, event: str) -> Iterator[tuple[str, Any]]:
        for name, callback in self._callbacks:
            if handler := getattr(callback, event, None):
                yield name, handler
            elif event == "on_step" and not _has_events(callback):
                yield name, callback  # a plain function stands for `on_step`

    @contextmanager
    def _recording_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # the user's own code may raise anything
            failure = f"The callback {what} failed on rank {dist.get_rank()}:\n{whole_traceback(error)}"
            self.state.failure = self.state.failure or failure


def check_callbacks(callbacks: Sequence[UserFunction]) -> None:
    """Refuse a callback that would never be called, or that has a misspelt event."""
    for code in callbacks:
        callback = code.function
        is_function = callable(callback) and not inspect.isclass(callback)
        if misspelt := [name for name in dir(callback) if name.startswith("on_") and name not in _EVENTS]:
            problem = f"has {misspelt[0]}, which is no event"
        elif not is_function and not _has_events(callback):
            problem = "is no function, and has no method for an event"
        else:
            continue
        raise PackingError(f"train.callbacks: {code.name} {problem}. The events are {', '.join(_EVENTS)}.")


def _has_events(callback: Any) -> bool:
    return any(hasattr(callback, event) for event in _EVENTS)


def _as_json_value(value: Any) -> Any:
    """Convert a tensor or an array."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a metric cannot be of the type {type(value).__name__}")
    return value.tolist()
