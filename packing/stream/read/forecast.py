"""What a run will read, worked out from the estimates. It decides schedules and warnings, and never the stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packing.core.stages import stages_of, value_at
from packing.stream.cursor import Cursor
from packing.stream.read.estimates import SourceEstimate
from packing.stream.read.source import Source

_BEGINNING = Cursor()


class SharesFrom(NamedTuple):
    """The mixture from one token count of the run on."""

    tokens: float
    shares: list[float]  # each source's share of the tokens


@dataclass(frozen=True)
class Forecast:
    tokens: float  # at its end, counted from the run's first step
    packs: float  # from its start to its end
    passes: list[float]  # over each source, at its end
    shares: list[SharesFrom]


def weight_changes(sources: Sequence[Source]) -> tuple[int, ...]:
    """Return the token counts at which a weight changes. A lone source's weight has no effect."""
    if len(sources) <= 1:
        return ()
    stage_starts = {start for source in sources for start, _ in stages_of(source.config.weight)}
    return tuple(sorted(stage_starts - {0}))


def forecast_reading(
    sources: Sequence[Source],
    estimates: Sequence[SourceEstimate],
    epochs: int | None = None,
    tokens: float = math.inf,
    start: Cursor = _BEGINNING,
) -> Forecast:
    """Follow the run from `start` to the first of the limits `epochs` and `tokens`, or to every source's max_epochs.

    The shares are constant between two events: a weight changes, a source runs out, or a limit is reached. So this
    jumps from each event to the next. Every array is [sources].
    """
    pass_tokens = np.array([max(estimate.tokens, 1e-9) for estimate in estimates])
    pass_packs = [estimate.packs for estimate in estimates]
    max_passes = np.array([source.config.max_epochs or math.inf for source in sources])
    passes, goal_passes = _passes_and_goals(start, epochs, max_passes)
    is_weighted = len(sources) > 1 and sources[0].config.weight is not None
    # With weights, a source that has reached its goal goes on, to keep its share until the others reach theirs.
    end_passes = max_passes if is_weighted else goal_passes
    changes = weight_changes(sources)

    def weights_at(token_count: float) -> np.ndarray:
        if not is_weighted:
            return pass_tokens  # so that all sources end together
        return np.array([value_at(source.config.weight, token_count) for source in sources], float)

    position = float(start.tokens)
    weights_position = position  # runs ahead of `position` where a stage has nothing left to read
    packs = 0.0
    shares_from: list[SharesFrom] = []
    while position < tokens:
        later_changes = [change for change in changes if change > weights_position]
        will_be_read = sum(weights_at(count) for count in [weights_position, *later_changes]) > 0
        awaited = (passes < goal_passes) & will_be_read
        if not awaited.any():
            break
        weights = np.where(passes < end_passes, weights_at(weights_position), 0)
        if not weights.any():
            weights_position = later_changes[0]
            continue

        shares = weights / weights.sum()
        shares_from.append(SharesFrom(position, shares.tolist()))
        passes_per_token = shares / pass_tokens
        tokens_to_goal = _tokens_until(goal_passes, passes, passes_per_token)
        tokens_to_end = _tokens_until(end_passes, passes, passes_per_token)
        stage_end = min(tokens, later_changes[0]) if later_changes else tokens
        length = min(stage_end - position, tokens_to_goal[awaited].max(), tokens_to_end.min())
        if math.isinf(length):
            endless_passes = np.where(passes_per_token > 0, math.inf, passes)
            return Forecast(math.inf, math.inf, endless_passes.tolist(), shares_from)

        # Whatever is reached is set exactly. A rounding error would leave a sliver for another turn of the loop.
        passes = passes + passes_per_token * length
        passes = np.where(tokens_to_goal <= length, np.maximum(passes, goal_passes), passes)
        passes = np.where(tokens_to_end <= length, end_passes, passes)
        position = stage_end if length == stage_end - position else position + length
        weights_position = max(weights_position, position)
        packs += length * float(passes_per_token @ pass_packs)
    return Forecast(position, packs, passes.tolist(), shares_from)


def _passes_and_goals(start: Cursor, epochs: int | None, max_passes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how many passes each source has had at `start`, and how many it must have had when `epochs` end."""
    bookmarks = start.address.bookmarks
    if bookmarks:
        passes = np.array([bookmark.progress for bookmark in bookmarks])
        is_done = np.array([bookmark.done for bookmark in bookmarks])  # it has finished its pass of this epoch
        passes_before_epoch = np.floor(passes) - is_done
        passes = passes + (start.passes_ahead or 0)
    else:
        passes = np.zeros(len(max_passes))
        passes_before_epoch = passes
    epochs_left = epochs - start.address.epoch if epochs else math.inf
    return passes, np.minimum(max_passes, passes_before_epoch + epochs_left)


def _tokens_until(target_passes: np.ndarray, passes: np.ndarray, passes_per_token: np.ndarray) -> np.ndarray:
    """Return the run's tokens until each source reaches its target: infinity for one that is not being read."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(passes_per_token > 0, (target_passes - passes) / passes_per_token, math.inf)
