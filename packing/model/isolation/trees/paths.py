"""Running any causal module on a prefix tree: it sees each path whole, and each token takes one copy's result.

The paths may hold many times the tokens of the pass. So they run in pieces that are no larger than the pass, and all
but the largest are recomputed in backward. The module then keeps no more activations than it does with no sharing.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from packing.compat.pytree import tree_flatten, tree_unflatten
from packing.model.batch import Segments, on_device
from packing.model.isolation.groups import DocumentGroups, group_by_length
from packing.model.isolation.trees.branches import (
    branches_of,
    choose_copies,
    fill_from_the_end,
    once_for_a_pass,
    padded_grid,
)


@dataclass(frozen=True)
class PathPieces:
    """The paths of a pass, in groups of like length, and those in pieces."""

    pieces: list[DocumentGroups]  # each joins its outputs to those of the tokens that it answers for
    joiner: DocumentGroups  # joins the pieces' outputs to the pass's

    @classmethod
    def of(cls, segments: Segments) -> "PathPieces":
        return once_for_a_pass(segments, _divide_paths)


def _divide_paths(segments: Segments) -> PathPieces:
    paths = [branch.path for branch in branches_of(segments)]
    tokens = sum(segments.lengths)
    grids = []
    for group in group_by_length([len(path) for path in paths]):
        most_rows = tokens // len(paths[group[0]])
        for first in range(0, len(group), most_rows):
            grids.append(padded_grid([paths[number] for number in group[first : first + most_rows]]))

    grids_by_piece = [grids[run] for run in fill_from_the_end([grid.size for grid, _ in grids], budget=tokens)]
    sources = [np.concatenate([grid.ravel() for grid, _ in piece]) for piece in grids_by_piece]
    is_real = [np.concatenate([real.ravel() for _, real in piece]) for piece in grids_by_piece]
    # The last copy is in the narrowest group. The keys that an indexer chooses there exist in every other row too.
    chosen, order = choose_copies(sources, is_real)

    to_device = functools.partial(on_device, segments.cu_seqlens.device, dtype=np.int64)
    pieces = [
        DocumentGroups(
            shapes=[grid.shape for grid, _ in piece],
            sources=to_device(piece_sources),
            places=to_device(places),
            tokens=tokens,
            repeats_tokens=True,
        )
        for piece, piece_sources, places in zip(grids_by_piece, sources, chosen, strict=True)
    ]
    joiner = DocumentGroups(
        shapes=[(1, len(places)) for places in chosen],
        sources=to_device(np.argsort(order)),
        places=to_device(order),
        tokens=tokens,
    )
    return PathPieces(pieces, joiner)


def run_on_paths(run_groups: Callable[[DocumentGroups, Any], Any], segments: Segments, arguments: Any) -> Any:
    """Return a module's output for the tree. `run_groups(groups, arguments)` returns its joined output for groups."""
    paths = PathPieces.of(segments)
    # A checkpoint around the layer can drop only those tensors that are the inner checkpoint's own arguments.
    leaves, structure = tree_flatten(arguments)

    def run_piece(piece: DocumentGroups, *piece_leaves: Any) -> Any:
        return run_groups(piece, tree_unflatten(list(piece_leaves), structure))

    outputs: list[Any] = [None] * len(paths.pieces)
    # The largest runs last, so that backward has freed its activations before it recomputes another.
    *smaller, largest = sorted(range(len(outputs)), key=lambda number: len(paths.pieces[number].sources))
    for number in smaller:
        piece = paths.pieces[number]
        if torch.is_grad_enabled():
            outputs[number] = checkpoint(run_piece, piece, *leaves, use_reentrant=False, preserve_rng_state=False)
        else:
            outputs[number] = run_piece(piece, *leaves)
    outputs[largest] = run_piece(paths.pieces[largest], *leaves)
    return paths.joiner.join(outputs)
