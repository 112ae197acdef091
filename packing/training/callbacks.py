"""Callbacks: what happens beside the training step."""

import copy
import functools
import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch.distributed as dist

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError, whole_traceback
from packing.core.image_spans import IMAGE_KEYS
from packing.core.tokens import IGNORE, Packs
from packing.core.user_code import UserFunction
from packing.engine.engine import TrainStep
from packing.stream.cursor import Cursor
from packing.tokenization.encoder import Encoder
from packing.training.context import WorkerContext
from packing.training.job import History, Job
from packing.training.network import from_all_ranks

_EVENTS = ("on_step", "on_evaluate", "on_save", "on_end")
_SAMPLE_TOKENS, _OPENING_TOKENS = 64, 16


class Callback:
    """Those in `CALLBACKS` run on every rank. The driver's own, such as the trackers, get `on_step` alone."""

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        """It comes before that step's `on_step`."""

    def on_step(self, metrics: dict[str, Any]) -> None:
        """What the first rank adds to `metrics` is logged."""

    def on_save(self, checkpoint: Checkpoint) -> None:
        """The checkpoint is complete. Saving runs in the background, so this may be some steps later."""

    def on_end(self) -> None:
        """The run has reached a limit or was stopped, and its last checkpoint is complete."""


@dataclass
class TrainerState:
    job: Job
    context: WorkerContext
    step: TrainStep  # with the model and the optimizer
    cursor: Cursor
    history: History
    # Set on any rank, it stops all, with a checkpoint: at this step from `on_evaluate` or where the config has
    # train.callbacks, and otherwise at the next.
    stop: bool = False
    failure: str | None = None  # of a user's callback. It is raised once all ranks know of it, and have saved.


class WorkerCallback(Callback):
    def __init__(self, state: TrainerState) -> None:
        self.state = state


class BestEvaluation(WorkerCallback):
    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        state, best = self.state, self.state.history.best_loss
        if metrics["eval_loss"] < (math.inf if best is None else best):
            state.history = replace(state.history, best_loss=metrics["eval_loss"], best_step=state.cursor.step, stale=0)
        elif state.job.config.train.early_stopping:
            state.history = replace(state.history, stale=state.history.stale + 1)


class Samples(WorkerCallback):
    """Greedy answers to the evaluation set's first prompts. Each token is a packed pass, so any layout can do it."""

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        job = self.state.job
        if not job.config.train.eval_samples:
            return
        given = from_all_ranks(self._prompts() if dist.get_rank() == 0 else [])[0]
        prompts = [each.ids.tolist() for each in given]
        texts, room = [list(each) for each in prompts], job.config.data.seq_len
        for _ in range(_SAMPLE_TOKENS):
            going = [
                (e, own)
                for e, p, own in zip(texts, prompts, given, strict=True)
                if len(e) < room and (e == p or e[-1] not in job.spec.stop_tokens)
            ]
            together = max(room // max((len(each) for each, _ in going), default=room), 1)
            for some in (going[at : at + together] for at in range(0, len(going), together)):
                tokens = self.state.step.next_tokens([_like(own, [*text, 0]) for text, own in some])
                for (text, _), token in zip(some, tokens, strict=True):
                    text.append(token)
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=False)
        pairs = zip(prompts, texts, strict=True)
        metrics["eval_samples"] = [{"prompt": decode(p), "completion": decode(e[len(p) :])} for p, e in pairs]

    @functools.cached_property
    def tokenizer(self) -> Any:
        return Encoder(self.state.job.spec.tokenizer).reference

    def _prompts(self) -> list[Packs]:
        """What precedes a document's first target, or of plain text its beginning."""
        job, prompts = self.state.job, dict[tuple[int, ...], Packs]()
        assert job.evaluation_set
        for packs in (step.packs for step in job.evaluation_set.steps()):
            for start, stop in pairwise(packs.offsets.tolist()):
                if (first := int((packs.labels[start:stop] != IGNORE).argmax())) == 1:
                    first = min(_OPENING_TOKENS, (stop - start) // 2)
                own = slice(start, start + first)
                if first:
                    prompt = Packs.of(packs.ids[own], packs.ids[own], np.array([first]))
                    prompt.token_columns[IMAGE_KEYS] = packs.column(IMAGE_KEYS, np.int64)[own]
                    prompts[tuple(prompt.prefix_ids.tolist())] = prompt.with_images(packs.images)
                if len(prompts) == job.config.train.eval_samples:
                    return list(prompts.values())
        return list(prompts.values())


def _like(prompt: Packs, ids: list[int]) -> Packs:
    """With its images, and with these ids, which begin as its own do."""
    keys = np.pad(prompt.token_columns[IMAGE_KEYS], (0, len(ids) - len(prompt.ids)))
    return replace(prompt, ids=np.array(ids), lengths=np.array([len(ids)]), token_columns={IMAGE_KEYS: keys})


@dataclass(frozen=True)
class RunView:
    """What a user's callback is given."""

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
        return self._state.step.packed.model

    def stop(self) -> None:
        self._state.stop = True


class UserCallbacks(WorkerCallback):
    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self.made: list[tuple[str, Any]] = []
        for given in state.job.config.train.callbacks:
            with self._guarded(given.name):
                self.made.append((given.name, given.function() if inspect.isclass(given.function) else given.function))

    def on_evaluate(self, metrics: dict[str, Any]) -> None:
        self._with_metrics("on_evaluate", metrics)

    def on_step(self, metrics: dict[str, Any]) -> None:
        self._with_metrics("on_step", metrics)

    def on_save(self, checkpoint: Checkpoint) -> None:
        for name, method in self._methods("on_save"):
            with self._guarded(f"{name}, in on_save,"):
                method(str(checkpoint.folder), RunView(self.state))

    def on_end(self) -> None:
        for name, method in self._methods("on_end"):
            with self._guarded(f"{name}, in on_end,"):
                method(RunView(self.state))

    def _with_metrics(self, event: str, metrics: dict[str, Any]) -> None:
        """It gets a copy, since the run relies on its own fields."""
        for name, method in self._methods(event):
            with self._guarded(f"{name}, in {event},"):
                method(given := copy.deepcopy(metrics), RunView(self.state))
                added = {key: each for key, each in given.items() if key not in metrics}
                metrics |= json.loads(json.dumps(added, default=_plain))

    def _methods(self, event: str) -> Iterator[tuple[str, Any]]:
        for name, made in self.made:
            only_a_function = event == "on_step" and not any(hasattr(made, each) for each in _EVENTS)
            if method := made if only_a_function else getattr(made, event, None):
                yield name, method

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # the user's own code
            told = f"The callback {what} failed on rank {dist.get_rank()}:\n{whole_traceback(error)}"
            self.state.failure = self.state.failure or told


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a metric cannot be of the type {type(value).__name__}")
    return value.tolist()


def check_callbacks(callbacks: Sequence[UserFunction]) -> None:
    for given in callbacks:
        unknown = [each for each in dir(given.function) if each.startswith("on_") and each not in _EVENTS]
        known = any(hasattr(given.function, each) for each in _EVENTS)
        if unknown or not (known or (callable(given.function) and not inspect.isclass(given.function))):
            has = (
                f"has {unknown[0]}, which is no event" if unknown else "is no function, and has no method for an event"
            )
            raise PackingError(f"train.callbacks: {given.name} {has}. The events are {', '.join(_EVENTS)}.")


class CompiledGraphs(WorkerCallback):
    def on_step(self, metrics: dict[str, Any]) -> None:
        if compiler := self.state.step.compiler:
            metrics["compiled_graphs"] = compiler.graphs


class ReportCheckpoints(WorkerCallback):
    def on_save(self, checkpoint: Checkpoint) -> None:
        self.state.context.report(checkpoint)


CALLBACKS: list[type[WorkerCallback]] = [BestEvaluation, Samples, CompiledGraphs, ReportCheckpoints, UserCallbacks]
