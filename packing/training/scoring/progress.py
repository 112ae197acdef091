"""How far a scoring job has come, as its folder stores that. The fields' names are the keys of the JSON."""

import json
from dataclasses import dataclass
from typing import Any

from packing.checkpoint.record import FORMAT_VERSION, StoredForm
from packing.core.errors import PackingError
from packing.sources.listing import SCORE_PROGRESS
from packing.storage.location import Location, writing_to


@dataclass(frozen=True)
class Sums:
    """Over the scored segments of one source."""

    segments: int = 0
    target_tokens: int = 0
    text_bytes: int = 0  # that the targets spell
    score: float = 0.0  # their log-probabilities, or the segments' rewards
    pairs: int = 0
    pairs_won: int = 0  # by the chosen side

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            segments=self.segments + other.segments,
            target_tokens=self.target_tokens + other.target_tokens,
            text_bytes=self.text_bytes + other.text_bytes,
            score=self.score + other.score,
            pairs=self.pairs + other.pairs,
            pairs_won=self.pairs_won + other.pairs_won,
        )


class ScoreProgress(StoredForm):
    """The cursor stands after the last block that has been written, and the sums are of all blocks before it."""

    revisions: list[str | None]  # the `revision` key of each source
    scorer: dict[str, Any]  # all that decides the scores beside the stream, by a name for messages
    sums: tuple[Sums, ...]  # for each of the stream's names

    @property
    def has_begun(self) -> bool:
        return self.is_finished or self.cursor.address.block > 0

    @property
    def is_finished(self) -> bool:
        return self.cursor.address.epoch > 0

    def save(self, folder: Location) -> None:
        with writing_to(folder):
            (folder / SCORE_PROGRESS).write(json.dumps(self.to_stored()), durable=True)


def read_progress(folder: Location) -> ScoreProgress:
    file = folder / SCORE_PROGRESS
    try:
        stored = json.loads(file.read())
        if stored["format_version"] <= FORMAT_VERSION:
            return ScoreProgress.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        pass
    raise PackingError(f"{file} is damaged or from a newer version. Delete {folder} to start again.")
