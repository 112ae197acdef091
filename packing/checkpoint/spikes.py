"""train.skip_spikes: telling a step whose loss or gradient norm lies far above those of the steps before it."""

import statistics
from dataclasses import dataclass
from typing import Any

_MOST_STEPS, _LEAST_STEPS = 128, 16


@dataclass(frozen=True)
class Spikes:
    recent: tuple[tuple[float, float], ...] = ()  # the loss and gradient norm of steps that were taken
    in_a_row: int = 0

    def is_spike(self, loss: float, norm: float, deviations: float) -> bool:
        return len(self.recent) >= _LEAST_STEPS and any(
            value > statistics.fmean(past) + deviations * statistics.pstdev(past)
            for value, past in zip((loss, norm), zip(*self.recent, strict=True), strict=True)
        )

    def after(self, loss: float, norm: float, skipped: bool, most_in_a_row: int) -> "Spikes":
        """What lasts is no spike but a new level, as after a change of the mixture. So the rule starts again."""
        if not skipped:
            return Spikes((*self.recent, (loss, norm))[-_MOST_STEPS:])
        return Spikes(self.recent, self.in_a_row + 1) if self.in_a_row + 1 < most_in_a_row else Spikes()

    def to_json(self) -> dict[str, Any]:
        return {"recent": self.recent, "in_a_row": self.in_a_row}

    @classmethod
    def from_json(cls, saved: dict[str, Any] | None) -> "Spikes":
        return cls(tuple((loss, norm) for loss, norm in saved["recent"]), saved["in_a_row"]) if saved else cls()
