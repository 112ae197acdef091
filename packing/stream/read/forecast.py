"""What a run will read, worked out from the estimates. It decides schedules and warnings, and never the stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packing.core.stages import stages_of, value_at
from packing.stream.cursor import Cursor
from packing.stream.read.sample import Estimate
from packing.stream.read.source import Source

_START = Cursor()


@dataclass(frozen=True)
class Forecast:
    tokens: float  # at its end, counted from the run's first step
    packs: float  # from its start on
    passes: list[float]  # of each source, at its end
    shares: list[tuple[float, list[float]]]  # each holds from that token count on


def turns_of(sources: Sequence[Source]) -> tuple[int, ...]:
    """The token counts at which a weight changes."""
    starts = {start for each in sources for start, _ in stages_of(each.config.weight)}
    return tuple(sorted(starts - {0})) if len(sources) > 1 else ()


def forecast(
    sources: Sequence[Source],
    estimates: Sequence[Estimate],
    epochs: int | None = None,
    tokens: float = math.inf,
    start: Cursor = _START,
) -> Forecast:
    """Up to the first of the two limits, or until every source has reached its max_epochs."""
    sizes, marks = np.array([max(each.tokens, 1e-9) for each in estimates]), start.address.bookmarks
    passes = np.array([each.progress for each in marks] or [0.0] * len(sources))
    caps = np.array([each.config.max_epochs or math.inf for each in sources])
    due = np.floor(passes) - np.array([each.done for each in marks] or 0)
    goals = np.minimum(caps, due + (epochs - start.address.epoch if epochs else math.inf))
    weighted, turns = len(sources) > 1 and sources[0].config.weight is not None, turns_of(sources)

    def weights_at(count: float) -> np.ndarray:
        return np.array([value_at(each.config.weight, count) for each in sources], float) if weighted else sizes

    at, packs, shares, ends = float(start.tokens), 0.0, [], caps if weighted else goals
    clock = at  # ahead of `at` where a stage has nothing left to read
    while at < tokens:
        later = [each for each in turns if each > clock]
        awaited = (passes < goals) & (sum(map(weights_at, [clock, *later])) > 0)
        weights = weights_at(clock) * (passes < ends)
        if not awaited.any():
            break
        if not weights.any():
            clock = later[0]
            continue
        speeds = weights / weights.sum() / sizes  # passes a token
        with np.errstate(divide="ignore", invalid="ignore"):
            to_goal, to_end = (np.where(speeds > 0, (each - passes) / speeds, math.inf) for each in (goals, ends))
        stop = min([tokens, *later[:1]])
        length = min(stop - at, to_goal[awaited].max(), to_end.min())
        shares.append((at, (weights / weights.sum()).tolist()))
        if math.isinf(length):
            return Forecast(math.inf, math.inf, np.where(speeds > 0, math.inf, passes).tolist(), shares)
        passes = np.where(
            to_end <= length, ends, np.maximum(passes + speeds * length, np.where(to_goal <= length, goals, 0))
        )
        packs += length * float(speeds @ [each.packs for each in estimates])
        at = stop if length == stop - at else at + length
        clock = max(clock, at)
    return Forecast(at, packs, passes.tolist(), shares)
