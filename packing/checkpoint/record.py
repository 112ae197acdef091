"""The stored forms of a run's progress: a checkpoint's record, a `Batches` state, and an unfinished `pack`.

They are written with `to_stored`, and read with the functions of upgrade.py. The names of the fields, here and in
every dataclass that these contain, are the keys of the stored JSON. Renaming one changes the format.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from packing.checkpoint.spikes import Spikes
from packing.config.model import ModelConfig
from packing.config.schema import Config
from packing.stream.cursor import Address, Bookmark, Cursor
from packing.stream.fingerprint import Fingerprint
from packing.tokenization.model_source import ModelSource

FORMAT_VERSION = 2

_ADDRESS = TypeAdapter(Address)
_BOOKMARKS = TypeAdapter(tuple[Bookmark, ...])


@dataclass(frozen=True)
class History:
    """What a run remembers of its earlier steps, beside the cursor."""

    skipped: int = 0  # steps that were not finite, or were spikes
    skipped_in_a_row: int = 0  # the latest steps that were not finite
    best_loss: float | None = None  # the lowest evaluation loss
    best_step: int | None = None
    spikes: Spikes = field(default_factory=Spikes)
    stale: int = 0  # evaluations since the best, for train.early_stopping


@dataclass(frozen=True)
class TeacherRecord:
    """Which model a run is distilled from. Its weights are in no checkpoint."""

    name: str  # a hub id or an absolute path; of its base, if it has an adapter
    revision: str | None  # the commit of a hub model
    digest: str | None  # of a folder's files
    adapter_digest: str | None = None

    def is_same_model(self, other: "TeacherRecord") -> bool:
        """Whether both have the same weights. A folder may have moved."""
        if self.adapter_digest != other.adapter_digest:
            return False
        if self.digest or other.digest:
            return self.digest == other.digest
        return self.name == other.name and self.revision == other.revision


@dataclass(frozen=True)
class LossRecord:
    """What the losses in a `History` were measured with, as far as the config and the training stream do not say."""

    objective_code: str | None = None  # the digest of a user's own objective
    evaluation: Fingerprint | None = None  # None if the run has no data.eval, or if it is not known
    teacher: TeacherRecord | None = None


@dataclass(frozen=True)
class ScheduleRecord:
    """What a resumed run or a branch needs in order to continue the learning rate schedule."""

    steps: int
    warmup: int  # in steps
    next_rate: float  # the learning rate of the step after the checkpoint
    in_tokens: tuple[float, float] | None = None  # if it follows tokens: the lengths of the warm-up and of wsd's decay
    branched_at: int | None = None  # the step at which train.rewarmup began, if that is set
    # Its lengths are kept as they are here, and not estimated again from the data, until the run's limits change.
    fixed: bool = False


@dataclass(frozen=True)
class ModelRecord:
    """The model that the run began with, and what the run added to it."""

    source: ModelSource
    digest: str | None  # of the base model's files. None for a hub model, or if not known.
    new_tokens: tuple[int, ...]  # the tokens that the run added to the tokenizer
    fresh_tokens: tuple[int, ...]  # those, and the base's tokens that had never been trained
    # Under LoRA, the fields of `Adapter`. They are plain values, so that reading a record does not import torch.
    adapter: dict[str, Any] | None = None
    bfloat16_usable: bool | None = None  # what the check of the precision found, if it has run


class StoredForm(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex", ser_json_inf_nan="constants")

    cursor: Cursor
    stream: Fingerprint
    # What reading it has shown, to tell the user who goes on from it. It is never written.
    notices: tuple[str, ...] = Field(default=(), exclude=True)

    def to_stored(self) -> dict[str, Any]:
        """Return it as JSON values, with the version of the format."""
        return {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}


class Record(StoredForm):
    """All of a checkpoint but its tensors. Dropout is seeded by the step, so there is no random state to save."""

    origin: Cursor  # where the run or the branch began
    history: History
    losses: LossRecord = LossRecord()
    schedule: ScheduleRecord
    model: ModelRecord
    config: dict[str, Any]  # as `Config.saved` gives it
    # The size and checksum of each file. It is empty until the checkpoint is committed.
    files: dict[str, tuple[int, str]] = {}

    @property
    def is_of_own_loop(self) -> bool:
        """Whether `packing.Engine` has saved it. It then has no stream to go on with, and no `settings`."""
        return not self.stream.sources

    @property
    def settings(self) -> Config:
        """The run's config, parsed."""
        return Config.model_validate(self.config)

    @property
    def model_settings(self) -> ModelConfig:
        """The config's `model` section alone. Parsing it needs none of the user's code, such as an objective."""
        return ModelConfig.model_validate(self.config["model"])

    @property
    def revisions(self) -> list[str | None]:
        """The `revision` key of each source."""
        return [source["revision"] for source in self.config["data"]["sources"]]


class BatchesState(StoredForm):
    """What `Batches.state_dict` returns."""

    revisions: list[str | None]  # the `revision` key of each source


class PackProgress(StoredForm):
    """How far an unfinished `packing pack` has come. The cursor stands after the last complete part file."""

    revisions: list[str | None]  # the `revision` key of each source
    parts: int = 0  # complete part files
    columns: list[list[str]] = []  # each distinct set of columns among those files
    max_tokens: int | None = None
    journal: list[str] = []  # the digest of each saved entry of the next part file's journal
    journal_cursor: Cursor | None = None  # the place after those entries, if there are any


def place_for_metrics(cursor: Cursor) -> dict[str, Any]:
    """Return the keys of a line of metrics.jsonl that say where its step begins, for `packing trace`."""
    address = cursor.address
    place: dict[str, Any] = {"cursor": [*address.key, cursor.pack, cursor.singles]}
    if address.bookmarks:
        bookmarks = _BOOKMARKS.dump_python(address.bookmarks, mode="json")
        place["mixture"] = {"bookmarks": bookmarks, "turn_in": address.turn_in, "ended": address.ended}
        if address.part:
            place["mixture"]["part"] = address.part
    return place


def place_from_metrics(line: dict[str, Any]) -> Cursor:
    """Read back what `place_for_metrics` wrote. The cursor has the place, and none of the counts."""
    epoch, stage, block, pack, singles = line["cursor"]
    address = _ADDRESS.validate_python({"epoch": epoch, "stage": stage, "block": block, **line.get("mixture", {})})
    return Cursor(address=address, pack=pack, singles=singles)
