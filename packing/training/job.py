"""A job: all that the driver sends to a worker, worked out from the config and from what the run folder holds."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.spikes import Spikes
from packing.config.schema import Config
from packing.core.image_spans import ImageSetup
from packing.storage.location import Location, files_in
from packing.storage.lock import Lease
from packing.stream.batching.balance import Cost
from packing.stream.cursor import Cursor
from packing.stream.evaluation import EvaluationSet
from packing.stream.spec import Fingerprint, StreamSpec, fingerprint
from packing.stream.version1.branch import plan_of
from packing.tokenization.pretrained import ModelSource, Pretrained
from packing.training.schedule import Schedule


@dataclass(frozen=True)
class History:
    """What a run remembers beside its cursor."""

    skipped: int = 0  # steps that were not finite, or were spikes
    skipped_in_a_row: int = 0  # that were not finite
    best_loss: float | None = None  # in evaluation
    best_step: int | None = None
    spikes: Spikes = field(default_factory=Spikes)
    stale: int = 0  # under train.early_stopping: evaluations since the best

    def to_json(self) -> dict[str, Any]:
        skipped = {"skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}
        spikes = {"spikes": self.spikes.to_json()} if self.spikes.recent else {}
        return {**skipped, "best_loss": self.best_loss, "best_step": self.best_step, **spikes} | (
            {"stale": self.stale} if self.stale else {}
        )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "History":
        skipped, spikes = (saved["skipped"], saved["skipped_in_a_row"]), Spikes.from_json(saved.get("spikes"))
        return cls(*skipped, saved["best_loss"], saved["best_step"], spikes, saved.get("stale", 0))


@dataclass(frozen=True)
class JobModel:
    """Plain data, since a custom config or tokenizer cannot be unpickled before its code is loaded, and Ray
    Train's controller loads no torch."""

    source: ModelSource
    digest: str | None
    vocab_size: int
    new_tokens: tuple[int, ...]
    tokenizer_files: dict[str, bytes]
    processor_files: dict[str, bytes]
    adapter: dict[str, Any] | None

    @classmethod
    def of(cls, pretrained: Pretrained, own_template: bool, adapter: dict[str, Any] | None) -> "JobModel":
        source = pretrained.source
        with tempfile.TemporaryDirectory() as folder:
            pretrained.tokenizer.save_pretrained(folder)
            files = files_in(folder), source.processor_files(not own_template) if pretrained.config.sub_configs else {}
        return cls(source, source.digest(), pretrained.vocab_size, pretrained.new_tokens, *files, adapter)


@dataclass(frozen=True)
class Job:
    config: Config
    saved_config: dict[str, Any]  # made on the driver, since workers have another working directory
    model: JobModel
    spec: StreamSpec
    evaluation_set: EvaluationSet | None
    cost: Cost
    schedule: Schedule
    folder: Location
    start: Cursor  # where the run or the branch began
    parent: Checkpoint | None  # what a branch begins with
    upgrades: dict[str, Cursor]  # by a checkpoint's name: where to go on from, if not from its own cursor
    memory_limit: float | None = None  # for `auto` to plan for, once the run has been out of GPU memory
    lease: Lease | None = None  # on the folder, where that has no locks

    @property
    def evaluation(self) -> StreamSpec | None:
        return self.evaluation_set.spec if self.evaluation_set else None

    @property
    def images(self) -> ImageSetup | None:
        processor = self.spec.processor or (self.evaluation and self.evaluation.processor)
        return processor.setup if processor else None

    @cached_property
    def _stream(self) -> Fingerprint:
        return fingerprint(self.spec, self.config.train)

    def confirm_lease(self) -> None:
        if self.lease:
            self.lease.confirm()

    def cursor_of(self, checkpoint: Checkpoint | None) -> Cursor:
        return self.upgrades.get(checkpoint.folder.name, checkpoint.cursor) if checkpoint else self.start

    def record(
        self, cursor: Cursor, history: History, fresh_tokens: list[int], bfloat16_usable: bool | None
    ) -> dict[str, Any]:
        """All of a checkpoint but its tensors. Dropout is seeded by the step, so no random state is needed."""
        place: dict[str, Any] = {"origin": self.start.to_json()}
        if self.spec.config.version == 1:
            plan = plan_of(self.spec)
            positions = zip(self.spec.sources, plan.positions(*cursor.address.key[:2]), strict=True)
            place = {"positions": {source.name: at for source, at in positions}, "origin": plan.origin.to_json()}
        return {
            "cursor": cursor.to_json(),
            "history": history.to_json(),
            **place,
            "stream": self._stream,
            "schedule": self.schedule.to_json(cursor),
            "model": {
                "source": self.model.source.to_json(),
                "digest": self.model.digest,
                "new_tokens": self.model.new_tokens,
                "fresh_tokens": fresh_tokens,
                **({"adapter": self.model.adapter} if self.model.adapter else {}),
                **({} if bfloat16_usable is None else {"bfloat16_usable": bfloat16_usable}),
            },
            "config": self.saved_config,
        }
