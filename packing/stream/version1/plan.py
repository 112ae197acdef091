"""The plan: which part of each source every window of every epoch reads. It is pure and seeded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from packing.config.schema import DataConfig
from packing.stream.read.sample import Estimate
from packing.stream.read.source import Source

_WINDOW_BLOCKS = 32
_WINDOW_GROUPS = 8  # of each source, so that a window mixes topics, and reading into a group costs little
_SNAP = 0.02  # how much of a window a source may gain or lose so that the window ends with a group


@dataclass(frozen=True)
class Remainder:
    """The unread part of a source's line of passes: all from `start` on, but for the holes.

    Rows are shuffled within a window, so a run that stops inside one has read scattered parts of it.
    """

    start: int = 0
    holes: tuple[tuple[int, int], ...] = ()  # in order, apart from each other, and after `start`

    def without(self, read: list[tuple[int, int]], start: int) -> "Remainder":
        """What is left once everything before `start`, and `read`, have been read too."""
        holes: list[tuple[int, int]] = []
        for a, b in sorted([*self.holes, *read]):
            if a <= start:
                start = max(start, b)
            elif holes and a <= holes[-1][1]:
                holes[-1] = (holes[-1][0], max(holes[-1][1], b))
            else:
                holes.append((a, b))
        return Remainder(start, tuple(holes))

    def position(self, unread: int) -> int:
        """The position that has this many unread places before it."""
        position = self.start + unread
        for a, b in self.holes:
            if a > position:
                break
            position += b - a
        return position

    def left_in_pass(self, size: int) -> int:
        """Unread places up to the end of the last pass that has been begun."""
        last = self.holes[-1][1] - 1 if self.holes else self.start
        return (last // size + 1) * size - self.start - sum(b - a for a, b in self.holes)


@dataclass(frozen=True)
class Origin:
    """A plan's beginning. The default is that of a run which is no branch."""

    epoch: int = 0
    step: int = 0
    tokens: int = 0
    remainders: dict[str, Remainder] = field(default_factory=dict)  # by source name

    def to_json(self) -> dict[str, Any]:
        remainders = {name: {"start": each.start, "holes": each.holes} for name, each in self.remainders.items()}
        return {"epoch": self.epoch, "step": self.step, "tokens": self.tokens, "remainders": remainders}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Origin":
        remainders = {
            name: Remainder(each["start"], tuple((a, b) for a, b in each["holes"]))
            for name, each in saved["remainders"].items()
        }
        return cls(saved["epoch"], saved["step"], saved["tokens"], remainders)


@dataclass(frozen=True)
class Window:
    """One read task: the positions `starts[s]:stops[s]` of each source."""

    epoch: int  # from 0
    index: int
    starts: tuple[int, ...]
    stops: tuple[int, ...]


@dataclass(frozen=True)
class Track:
    """How one source moves through an epoch."""

    source: Source
    remainder: Remainder
    first_epoch: int  # places; fewer than `per_epoch` where a branch begins inside an epoch
    per_epoch: int
    first_window: int
    windows: int
    alone: bool  # no other source shares its windows

    def position(self, epoch: int, window: int, seed: int | None) -> int:
        """Where the source stands when the window begins. `epoch` counts from the plan's origin."""
        done = min(max(window - self.first_window, 0), self.windows)
        before, length = (
            (self.first_epoch + (epoch - 1) * self.per_epoch, self.per_epoch) if epoch else (0, self.first_epoch)
        )
        exact = self.remainder.position(before + length * done // self.windows)
        if done in (0, self.windows):
            return exact
        _, edges = self.source.pass_order(exact // self.source.size, seed)
        edge = int(edges[np.abs(edges - exact).argmin()])
        if not self.alone and abs(edge - exact) > _SNAP * length / self.windows:
            return exact
        return min(max(edge, self.remainder.position(before)), self.remainder.position(before + length))


@dataclass(frozen=True)
class Plan:
    tracks: tuple[Track, ...]
    windows: int  # in each epoch
    seed: int | None  # None: no shuffling
    tokens: float  # in each epoch, estimated
    packs: float
    origin: Origin = field(default_factory=Origin)
    first_share: float = 1.0  # the first epoch's length over that of the others

    @property
    def extents(self) -> list[list[int]]:
        return [[track.first_epoch, track.per_epoch, track.windows] for track in self.tracks]

    def steps(self, packs_per_step: int, epochs: int | None, tokens: int | None) -> list[int]:
        """To each of the limits that is given."""

        def steps_in(share: float) -> int:
            return max(1, math.ceil(round(self.packs * share, 6) / packs_per_step))

        origin, steps = self.origin, []
        if epochs:
            steps.append(origin.step + steps_in(self.first_share) + (epochs - origin.epoch - 1) * steps_in(1))
        if tokens:
            steps.append(origin.step + math.ceil((tokens - origin.tokens) * steps_in(1) / max(self.tokens, 1)))
        return steps

    def positions(self, epoch: int, window: int) -> tuple[int, ...]:
        return tuple(track.position(epoch - self.origin.epoch, window, self.seed) for track in self.tracks)

    def windows_from(self, epoch: int, index: int, epochs: int | None) -> Iterator[Window]:
        while epochs is None or epoch < epochs:
            yield Window(epoch, index, self.positions(epoch, index), self.positions(epoch, index + 1))
            epoch, index = divmod(epoch * self.windows + index + 1, self.windows)


def make_plan(
    config: DataConfig,
    sources: Sequence[Source],
    estimates: Sequence[Estimate],
    origin: Origin,
    kept: list[list[int]] | None = None,
) -> Plan:
    """`kept`: the `extents` of an earlier plan, to hold to whatever the estimates now say."""
    remainders = [origin.remainders.get(source.name, Remainder()) for source in sources]
    left = [each.left_in_pass(source.size) / source.size for source, each in zip(sources, remainders, strict=True)]
    first, passes = _passes(sources, estimates, left), _passes(sources, estimates, [1.0] * len(sources))
    epoch_bytes = [each.bytes * count for each, count in zip(estimates, passes, strict=True)]
    group_bytes = [_group_bytes(source, each) for source, each in zip(sources, estimates, strict=True)]

    def windows(total: float, group: float) -> int:
        return max(1, int(total / max(_WINDOW_BLOCKS * config.block_bytes, _WINDOW_GROUPS * group)))

    one_by_one = len(sources) == 1 or (not config.shuffle and sources[0].config.weight is None)
    if one_by_one:
        counts = [windows(total, group) for total, group in zip(epoch_bytes, group_bytes, strict=True)]
    else:
        counts = [windows(sum(epoch_bytes), sum(group_bytes))] * len(sources)
    extents = kept or [
        [round(each.size * first[s]), round(each.size * passes[s]), counts[s]] for s, each in enumerate(sources)
    ]
    firsts = [0, *accumulate(count * one_by_one for *_, count in extents)]
    tracks = tuple(
        Track(
            source,
            remainders[s],
            extents[s][0],
            extents[s][1],
            firsts[s],
            extents[s][2],
            one_by_one,
        )
        for s, source in enumerate(sources)
    )

    def total(field: str, counts: Sequence[float]) -> float:
        return math.fsum(getattr(each, field) * count for each, count in zip(estimates, counts, strict=True))

    return Plan(
        tracks,
        windows=tracks[-1].first_window + tracks[-1].windows,
        seed=config.seed if config.shuffle else None,
        tokens=total("tokens", passes),
        packs=total("packs", passes),
        origin=origin,
        first_share=total("bytes", first) / max(total("bytes", passes), 1),
    )


def _passes(sources: Sequence[Source], estimates: Sequence[Estimate], least: list[float]) -> list[float]:
    """With weights, an epoch lasts until the slowest source has made its `least` passes, and the others repeat."""
    if len(sources) == 1 or sources[0].config.weight is None:
        return least
    spans = [each.tokens / (source.config.weight or 1) for source, each in zip(sources, estimates, strict=True)]
    length = max(span * part for span, part in zip(spans, least, strict=True))
    return [length / span for span in spans]


def _group_bytes(source: Source, estimate: Estimate) -> float:
    """The size of the group that a typical row lies in."""
    sizes = source.groups[:, 2].tolist()
    return sum(size * size for size in sizes) / source.size * estimate.bytes / source.size
