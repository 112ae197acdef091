"""The plan: which part of each source every window of every epoch reads. It is pure and seeded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from packing.config import DataConfig
from packing.data.sample import Estimate
from packing.data.source import Source

_WINDOW_BLOCKS = 32
_WINDOW_GROUPS = 8  # of each source, so that a window mixes topics, and reading into a group costs little
_SNAP = 0.02  # how much of a window a source may gain or lose so that the window ends with a group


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
    per_epoch: int  # positions
    first_window: int
    windows: int
    alone: bool  # no other source shares its windows

    def position(self, epoch: int, window: int, seed: int | None) -> int:
        """Where the source stands when the window begins."""
        done = min(max(window - self.first_window, 0), self.windows)
        start = epoch * self.per_epoch
        exact = start + self.per_epoch * done // self.windows
        if done in (0, self.windows):
            return exact
        _, edges = self.source.pass_order(exact // self.source.size, seed)
        edge = int(edges[np.abs(edges - exact).argmin()])
        return edge if self.alone or abs(edge - exact) <= _SNAP * self.per_epoch / self.windows else exact


@dataclass(frozen=True)
class Plan:
    tracks: tuple[Track, ...]
    windows: int  # in each epoch
    seed: int | None  # None: no shuffling
    tokens: float  # in each epoch, estimated
    packs: float

    def positions(self, epoch: int, window: int) -> tuple[int, ...]:
        return tuple(track.position(epoch, window, self.seed) for track in self.tracks)

    def windows_from(self, epoch: int, index: int, epochs: int | None) -> Iterator[Window]:
        while epochs is None or epoch < epochs:
            yield Window(epoch, index, self.positions(epoch, index), self.positions(epoch, index + 1))
            epoch, index = divmod(epoch * self.windows + index + 1, self.windows)


def make_plan(config: DataConfig, sources: Sequence[Source], estimates: Sequence[Estimate]) -> Plan:
    passes = _passes_per_epoch(sources, estimates)
    epoch_bytes = [each.bytes * count for each, count in zip(estimates, passes, strict=True)]
    group_bytes = [_group_bytes(source, each) for source, each in zip(sources, estimates, strict=True)]

    def windows(total: float, group: float) -> int:
        return max(1, int(total / max(_WINDOW_BLOCKS * config.block_bytes, _WINDOW_GROUPS * group)))

    one_by_one = len(sources) == 1 or (not config.shuffle and sources[0].config.weight is None)
    if one_by_one:
        counts = [windows(total, group) for total, group in zip(epoch_bytes, group_bytes, strict=True)]
        firsts = [0, *accumulate(counts)]
    else:
        counts = [windows(sum(epoch_bytes), sum(group_bytes))] * len(sources)
        firsts = [0] * len(sources)
    tracks = tuple(
        Track(source, round(source.size * passes[s]), firsts[s], counts[s], one_by_one)
        for s, source in enumerate(sources)
    )
    return Plan(
        tracks,
        windows=tracks[-1].first_window + tracks[-1].windows,
        seed=config.seed if config.shuffle else None,
        tokens=math.fsum(each.tokens * count for each, count in zip(estimates, passes, strict=True)),
        packs=math.fsum(each.packs * count for each, count in zip(estimates, passes, strict=True)),
    )


def _passes_per_epoch(sources: Sequence[Source], estimates: Sequence[Estimate]) -> list[float]:
    """With weights, an epoch lasts until the slowest source has been read once, and the others repeat."""
    if len(sources) == 1 or sources[0].config.weight is None:
        return [1.0] * len(sources)
    spans = [each.tokens / (source.config.weight or 1) for source, each in zip(sources, estimates, strict=True)]
    return [max(spans) / span for span in spans]


def _group_bytes(source: Source, estimate: Estimate) -> float:
    """The size of the group that a typical row lies in."""
    sizes = source.groups[:, 2].tolist()
    return sum(size * size for size in sizes) / source.size * estimate.bytes / source.size
