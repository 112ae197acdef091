"""Callbacks: what happens beside the training step."""

import math
from dataclasses import dataclass, replace
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.record import History
from packing.engine.engine import Engine
from packing.planner.search import Choice
from packing.stream.cursor import Cursor
from packing.training.job.job import Job
from packing.training.worker.context import WorkerContext


class Callback:
    """The events of a run. A `WorkerCallback` runs on every rank. Those on the driver get only `on_step`."""

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        """An evaluation has ended. This comes before that step's `on_step`."""

    def on_step(self, metrics: dict[str, Any]) -> None:
        """A step has ended. What the first rank adds to `metrics` is logged."""

    def on_save(self, checkpoint: Checkpoint) -> None:
        """A checkpoint is complete. Saving runs in the background, so this may come some steps after its own."""

    def on_end(self) -> None:
        """The run has reached a limit or was stopped, and its last checkpoint is complete."""


@dataclass
class TrainerState:
    job: Job
    context: WorkerContext
    engine: Engine
    cursor: Cursor
    history: History
    planned: Choice | None = None
    is_profiling: bool = False
    # Set on any rank, it stops all ranks, with a checkpoint. They stop at this step if it is set in `on_evaluate` or if
    # the config has train.callbacks, and otherwise at the next.
    stop: bool = False
    failure: str | None = None  # of a user's callback. It is raised once all ranks know of it, and have saved.


class WorkerCallback(Callback):
    def __init__(self, state: TrainerState) -> None:
        self.state = state


class BestEvaluation(WorkerCallback):
    """Keeps track of the lowest evaluation loss, for run.keep_best and train.early_stopping."""

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        state = self.state
        best_loss = math.inf if state.history.best_loss is None else state.history.best_loss
        if metrics["eval_loss"] < best_loss:
            state.history = replace(state.history, best_loss=metrics["eval_loss"], best_step=state.cursor.step, stale=0)
        elif state.job.config.train.early_stopping:
            state.history = replace(state.history, stale=state.history.stale + 1)


class CompiledGraphs(WorkerCallback):
    def on_step(self, metrics: dict[str, Any]) -> None:
        if compiler := self.state.engine.compiler:
            metrics["compiled_graphs"] = compiler.graphs


class ReportCheckpoints(WorkerCallback):
    def on_save(self, checkpoint: Checkpoint) -> None:
        self.state.context.report(checkpoint)
