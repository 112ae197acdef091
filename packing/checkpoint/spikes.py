"""train.skip_spikes: recognising a step whose loss or gradient norm lies far above those of the steps before it."""

import statistics
from dataclasses import dataclass

_MAX_REMEMBERED_STEPS = 128
_MIN_REMEMBERED_STEPS = 16  # with fewer, no step counts as a spike


@dataclass(frozen=True)
class Spikes:
    """The state of the rule. A checkpoint stores it under its field names."""

    recent: tuple[tuple[float, float], ...] = ()  # the loss and gradient norm of the latest steps that were not skipped
    in_a_row: int = 0  # the latest steps that were spikes

    def is_spike(self, loss: float, norm: float, deviations: float) -> bool:
        """Whether the loss or the gradient norm is more than this many standard deviations above its recent mean."""
        if len(self.recent) < _MIN_REMEMBERED_STEPS:
            return False
        losses, norms = zip(*self.recent, strict=True)
        return _is_far_above(loss, losses, deviations) or _is_far_above(norm, norms, deviations)

    def after(self, loss: float, norm: float, skipped: bool, most_in_a_row: int) -> "Spikes":
        """Return the state after one more step."""
        if not skipped:
            recent = (*self.recent, (loss, norm))
            return Spikes(recent[-_MAX_REMEMBERED_STEPS:])
        if self.in_a_row + 1 < most_in_a_row:
            return Spikes(self.recent, self.in_a_row + 1)
        # A rise that lasts is a new level, as after a change of the mixture. So the rule starts again.
        return Spikes()


def _is_far_above(value: float, earlier: tuple[float, ...], deviations: float) -> bool:
    return value > statistics.fmean(earlier) + deviations * statistics.pstdev(earlier)
