"""The order in which a scan goes through a prefix tree: a depth at a time, each run from its parent's final state.

A run is the tokens between two forks. A short one, such as the first word of several answers, is not worth a depth of
its own: the runs that continue it scan it again.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from packing.model.batch import Segments, on_device
from packing.model.isolation.groups import MOST_PADDING
from packing.model.isolation.trees.branches import (
    Branch,
    branches_of,
    choose_copies,
    fill_from_the_end,
    once_for_a_pass,
    padded_grid,
)

USUAL_CHUNK = 64  # a scan works on whole chunks of tokens
MOST_KEPT = 1.5  # a scan keeps the activations of this many tokens for each of the pass, and recomputes the rest

_CHUNKS_WORTH_A_CALL = 8  # a call may have this much more padding than a group of documents, to save another call
_LEAST_KEPT_CHUNKS = 8
_SHORT_PATH_PARTS = 8  # where all paths are short, as in the check before step 1, this part of one is worth a depth


@dataclass(frozen=True, eq=False)
class _Run:
    tokens: np.ndarray
    parent: "_Run | None"
    depth: int


@dataclass(frozen=True)
class ScanCall:
    """One call of the kernel, on runs of one depth: a padded row for each, or all end to end in one row."""

    shape: tuple[int, int]  # rows and width
    segments: Segments | None  # the runs' boundaries, if they lie end to end
    parent_calls: list[int]  # the calls that hand states on to this depth, by their number in the pass
    parents: Tensor | None  # [runs]: each one's initial state among those. None at the roots.
    continued: Tensor | None  # the runs whose final state is handed on. None if all end in leaves.


@dataclass(frozen=True)
class ScanStage:
    """Consecutive calls whose inputs are gathered at once. All stages but the last are recomputed in backward."""

    calls: list[ScanCall]
    sources: Tensor  # [places]: the token at each place of the calls, one call after another
    is_real: Tensor  # bool [places]: false for padding
    chosen: Tensor  # the places whose outputs are used


@dataclass(frozen=True)
class ScanPlan:
    stages: list[ScanStage]
    order: Tensor  # [tokens]: each one's number among the chosen places of all stages

    @classmethod
    def of(cls, segments: Segments, chunk: int = USUAL_CHUNK, varlen: bool = False) -> "ScanPlan":
        """Return the plan of a pass. With `varlen` the kernel takes boundaries, so no run is padded."""
        return once_for_a_pass(segments, _make_plan, chunk, varlen)


def _make_plan(segments: Segments, chunk: int, varlen: bool) -> ScanPlan:
    device = segments.cu_seqlens.device
    to_device = functools.partial(on_device, device, dtype=np.int64)
    runs = _cut_into_runs(branches_of(segments))
    budget = max(MOST_KEPT * sum(segments.lengths) / chunk, _LEAST_KEPT_CHUNKS)
    groups = _group_runs(runs, chunk, varlen, budget)

    continued_runs = {run.parent for run in runs}
    calls_by_depth: dict[int, list[int]] = {}
    states_by_depth: dict[int, dict[_Run | None, int]] = {}  # each continued run's number among those of its depth
    calls: list[ScanCall] = []
    grids = []
    for group in groups:
        depth = group[0].depth
        continued = [row for row, run in enumerate(group) if run in continued_runs]
        if continued:
            calls_by_depth.setdefault(depth, []).append(len(calls))
            states = states_by_depth.setdefault(depth, {})
            for row in continued:
                states[group[row]] = len(states)
        rows = [run.tokens for run in group]
        grid, is_real = padded_grid([np.concatenate(rows)] if varlen else rows)
        grids.append((grid.ravel(), is_real.ravel()))
        call = ScanCall(
            shape=grid.shape,
            segments=Segments.of(np.array([len(row) for row in rows]), device) if varlen else None,
            parent_calls=calls_by_depth.get(depth - 1, []),
            parents=to_device(np.array([states_by_depth[depth - 1][run.parent] for run in group])) if depth else None,
            continued=to_device(np.array(continued)) if continued else None,
        )
        calls.append(call)

    parts = fill_from_the_end([_chunks_of_call(group, chunk, varlen) for group in groups], budget)
    sources = [np.concatenate([grid for grid, _ in grids[part]]) for part in parts]
    are_real = [np.concatenate([real for _, real in grids[part]]) for part in parts]
    chosen, order = choose_copies(sources, are_real)
    stages = [
        ScanStage(calls[part], to_device(stage_sources), on_device(device, is_real, np.bool_), to_device(places))
        for part, stage_sources, is_real, places in zip(parts, sources, are_real, chosen, strict=True)
    ]
    return ScanPlan(stages, to_device(order))


def _cut_into_runs(branches: list[Branch]) -> list[_Run]:
    """Cut the branches at their forks, but not where that would end a short run."""
    longest_path = max(len(branch.prefix) + branch.stop - branch.start for branch in branches)
    shortest_run = min(USUAL_CHUNK, longest_path // _SHORT_PATH_PARTS)
    forks = np.unique(np.array([branch.prefix[-1] + 1 for branch in branches if len(branch.prefix)], np.int64))
    no_tokens = np.zeros(0, np.int64)
    # For the place after each fork: the last run that ends before it, and the tokens since then.
    at_fork: dict[int, tuple[_Run | None, np.ndarray]] = {}
    runs = []
    for branch in branches:
        parent, pending = at_fork[branch.prefix[-1] + 1] if len(branch.prefix) else (None, no_tokens)
        first_fork, last_fork = np.searchsorted(forks, [branch.start + 1, branch.stop])
        for start, stop in itertools.pairwise([branch.start, *forks[first_fork:last_fork].tolist(), branch.stop]):
            pending = np.append(pending, np.arange(start, stop))
            if len(pending) >= shortest_run or stop == branch.stop:
                parent = _Run(pending, parent, depth=parent.depth + 1 if parent else 0)
                runs.append(parent)
                pending = no_tokens
            at_fork[stop] = (parent, pending)
    return runs


def _group_runs(runs: list[_Run], chunk: int, varlen: bool, budget: float) -> list[list[_Run]]:
    """Return the runs of each call, by depth. A depth takes several calls only to bound its padding and its size."""
    groups: list[list[_Run]] = []
    needed = 0  # the chunks of the last group, without padding
    for run in sorted(runs, key=lambda run: (run.depth, -len(run.tokens))):
        chunks = _chunks_of(run, chunk)
        needed += chunks
        if groups and groups[-1][0].depth == run.depth:
            group = groups[-1]
            size = needed if varlen else (len(group) + 1) * _chunks_of(group[0], chunk)
            if size <= min((1 + MOST_PADDING) * needed + _CHUNKS_WORTH_A_CALL, budget):
                group.append(run)
                continue
        groups.append([run])
        needed = chunks
    # The last calls are not recomputed, so those are the largest.
    return sorted(groups, key=lambda group: (group[0].depth, _chunks_of_call(group, chunk, varlen)))


def _chunks_of(run: _Run, chunk: int) -> int:
    return math.ceil(len(run.tokens) / chunk)


def _chunks_of_call(group: list[_Run], chunk: int, varlen: bool) -> int:
    if varlen:
        return sum(_chunks_of(run, chunk) for run in group)
    return len(group) * _chunks_of(group[0], chunk)
