"""A job: all that the driver sends to a worker. start.py works it out from the config and the run's folder."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.limits import has_finished, limit_reached
from packing.checkpoint.record import History, LossRecord, ModelRecord, Record, TeacherRecord
from packing.config.model import ModelConfig
from packing.config.schema import Config
from packing.core.image_spans import ImageSetup
from packing.core.pack_limits import PackLimits
from packing.exporting.tokenizer_files import make_processor_files, make_tokenizer_files
from packing.storage.location import Location
from packing.storage.lock import Lease
from packing.stream.batching.cost import Cost
from packing.stream.branch import find_bookmarks
from packing.stream.cursor import Cursor
from packing.stream.evaluation import EvaluationSet
from packing.stream.fingerprint import Fingerprint, fingerprint
from packing.stream.spec import StreamSpec
from packing.tokenization.model_source import ModelSource
from packing.tokenization.pretrained import Pretrained
from packing.training.job.history import continue_history, describe_losses
from packing.training.job.schedule import Schedule


@dataclass(frozen=True)
class JobModel:
    """The model to train, as plain data.

    A custom config or tokenizer cannot be unpickled before its code is loaded, and Ray Train's controller, which the
    job passes through, loads no torch.
    """

    source: ModelSource
    digest: str | None  # of the base model's files, if it is a folder
    vocab_size: int
    new_tokens: tuple[int, ...]
    tokenizer_files: dict[str, bytes]  # by name, for checkpoints and exports
    processor_files: dict[str, bytes]
    adapter: dict[str, Any] | None  # under LoRA, the fields of `Adapter`

    @classmethod
    def of(cls, pretrained: Pretrained, own_template: bool, adapter: dict[str, Any] | None) -> "JobModel":
        """Describe the loaded model. With `own_template`, the run's chat template replaces the processor's."""
        source = pretrained.source
        return cls(
            source=source,
            digest=source.digest(),
            vocab_size=pretrained.vocab_size,
            new_tokens=pretrained.new_tokens,
            tokenizer_files=make_tokenizer_files(pretrained, own_template),
            processor_files=make_processor_files(pretrained, own_template),
            adapter=adapter,
        )


@dataclass(frozen=True)
class JobTeacher:
    """The objective's teacher, as plain data."""

    config: ModelConfig  # the `model` section that would load it
    source: ModelSource
    digest: str | None  # as in `JobModel`
    vocab_size: int
    new_tokens: tuple[int, ...]  # those whose rows only its adapter has
    adapter: dict[str, Any] | None
    adapter_digest: str | None

    def record(self) -> TeacherRecord:
        return TeacherRecord(self.source.name, self.source.revision, self.digest, self.adapter_digest)


@dataclass(frozen=True)
class DataTraits:
    """What the model and the planner must know of the rows before the first step."""

    added_tokens: dict[str, int]  # all of the tokenizer's
    used_tokens: tuple[int, ...]  # those of them that the rows have
    stop_tokens: tuple[int, ...]  # those that end an answer, a tool call or a text
    shared: float  # this and the rest are as in `EngineSettings`
    images: ImageSetup | None
    limits: PackLimits
    tolerated_len: int | None = None


@dataclass(frozen=True, kw_only=True)
class EngineJob(ABC):
    """All that a worker needs in order to start its engine."""

    config: Config
    saved_config: dict[str, Any]  # made on the driver, since workers have another working directory
    model: JobModel
    cost: Cost
    dropout_warning: str | None = None  # for the workers to give, if dropout is what keeps them from sharing prefixes
    teacher: JobTeacher | None = None
    memory_limit: float | None = None  # the GPU memory for `auto` to plan for, once the run has had an OOM

    @property
    @abstractmethod
    def traits(self) -> DataTraits: ...

    def model_record(self, fresh_tokens: Sequence[int], bfloat16_usable: bool | None) -> ModelRecord:
        return ModelRecord(
            source=self.model.source,
            digest=self.model.digest,
            new_tokens=tuple(self.model.new_tokens),
            fresh_tokens=tuple(fresh_tokens),
            adapter=self.model.adapter,
            bfloat16_usable=bfloat16_usable,
        )


@dataclass(frozen=True, kw_only=True)
class Job(EngineJob):
    spec: StreamSpec
    evaluation_set: EvaluationSet | None
    schedule: Schedule
    folder: Location
    start: Cursor  # where the run or the branch began
    parent: Checkpoint | None  # what a branch begins with, as long as it has no checkpoint of its own
    differs_from_parent: bool = False  # that branch reads another stream than its parent did
    lease: Lease | None = None  # on the folder, if its storage has no locks

    @property
    def evaluation(self) -> StreamSpec | None:
        return self.evaluation_set.spec if self.evaluation_set else None

    @property
    def images(self) -> ImageSetup | None:
        """How the model takes images, if the training or the evaluation data has any."""
        for spec in (self.spec, self.evaluation):
            if spec and spec.processor:
                return spec.processor.setup
        return None

    @property
    def traits(self) -> DataTraits:
        spec = self.spec
        return DataTraits(
            added_tokens=spec.tokenizer.added,
            used_tokens=spec.added_tokens,
            stop_tokens=spec.stop_tokens,
            shared=spec.remarks.shared,
            images=self.images,
            limits=spec.limits,
        )

    @property
    def resolved_config(self) -> dict[str, Any]:
        """The tree of resolved.yaml: the saved config, with the hub commits of the model and the data."""
        tree = copy.deepcopy(self.saved_config)
        tree["model"]["revision"] = self.model.source.revision
        for entry, source in zip(tree["data"]["sources"], self.spec.sources, strict=True):
            entry["revision"] = source.commit or entry["revision"]
        evaluated = self.evaluation.sources if self.evaluation else ()  # data.eval's, and then any held-out rows
        for entry, source in zip(tree["data"]["eval"], evaluated, strict=False):
            entry["revision"] = source.commit or entry["revision"]
        return tree

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self.spec, self.config.train)

    @cached_property
    def _losses(self) -> LossRecord:
        losses = describe_losses(self.config, self.evaluation)
        return replace(losses, teacher=self.teacher.record() if self.teacher else None)

    def confirm_lease(self) -> None:
        """Raise if another command has taken over the run's folder."""
        if self.lease:
            self.lease.confirm()

    def cursor_of(self, checkpoint: Checkpoint | None) -> Cursor:
        """Return where training goes on from: after one of the run's own checkpoints, or else at its start."""
        if checkpoint is None:
            return self.start
        return find_bookmarks(checkpoint.cursor, self.spec)

    def history_of(self, checkpoint: Checkpoint | None) -> tuple[History, str | None]:
        """Return the history that goes with `cursor_of`, and a notice if the best loss so far no longer counts."""
        origin = checkpoint or self.parent
        if origin is None:
            return History(), None
        if checkpoint and limit_reached(self.config.train, checkpoint.cursor):
            return checkpoint.record.history, None  # nothing more will be measured
        return continue_history(
            origin.record,
            self.config,
            self.evaluation,
            branch=checkpoint is None,
            same_stream=checkpoint is not None or not self.differs_from_parent,
        )

    def has_finished(self, checkpoint: Checkpoint) -> str | None:
        """Name the limit that the run has reached at one of its own checkpoints, if it has reached one."""
        history, _ = self.history_of(checkpoint)
        return has_finished(self.config.train, checkpoint, history)

    def record(
        self, cursor: Cursor, history: History, fresh_tokens: Sequence[int], bfloat16_usable: bool | None
    ) -> Record:
        """Make the record of a checkpoint at this cursor."""
        return Record(
            cursor=cursor,
            origin=self.start,
            stream=self._fingerprint,
            history=history,
            losses=self._losses,
            schedule=self.schedule.record(cursor),
            model=self.model_record(fresh_tokens, bfloat16_usable),
            config=self.saved_config,
        )
