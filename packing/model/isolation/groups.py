"""A pack as a few batches of right-padded rows, one document to a row; and back.

No causal layer looks to its right, so the padding changes no real token, and needs no mask.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from packing.model.packed import Segments, on_device

MOST_PADDING = 0.09  # of a group's real tokens


def like_lengths(lengths: Sequence[int], limit: float = np.inf) -> list[list[int]]:
    """The documents of each group, longest first. One over `limit` shares a group only with its equals."""
    groups: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        most = MOST_PADDING if width <= limit else 0
        if not groups or width * (len(groups[-1]) + 1) > (1 + most) * (real + length):
            groups, width, real = [*groups, []], length, 0
        groups[-1].append(index)
        real += length
    return groups


@dataclass(frozen=True)
class Groups:
    shapes: list[tuple[int, int]]  # the rows and the width of each
    sources: Tensor  # for each place in the groups, its token. Padding repeats the row's last.
    places: Tensor  # for each token, its place

    @classmethod
    def of(cls, segments: Segments, limit: float = np.inf, at_least: int = 0) -> "Groups":
        """Made once for all layers. Groups that are added to make `at_least` give no token its result."""
        if (limit, at_least) not in segments.groups:
            offsets, lengths = np.cumsum([0, *segments.lengths]), segments.lengths
            grids = [
                np.array([offsets[e] + np.minimum(np.arange(lengths[group[0]]), lengths[e] - 1) for e in group])
                for group in like_lengths(lengths, limit)
            ]
            grids += [np.zeros((1, 2), int)] * (at_least - len(grids))
            sources = np.concatenate([each.ravel() for each in grids])
            indices = (sources, np.unique(sources, return_index=True)[1])
            tensors = (on_device(segments.cu_seqlens.device, each, np.int64) for each in indices)
            segments.groups[limit, at_least] = cls([each.shape for each in grids], *tensors)
        return segments.groups[limit, at_least]

    def split(self, arguments: Any) -> list[Any]:
        """A module's arguments, for each group."""
        leaves, structure = tree_flatten(arguments)
        parts = zip(*map(self._parts, leaves), strict=True)
        return [tree_unflatten(each, structure) for each in parts]

    def _parts(self, value: Any) -> list[Any]:
        tokens = len(self.places)
        if (dim := token_dim(value, tokens)) is not None:
            # One gather, or backward would allocate the whole pack for each group.
            padded = value.index_select(dim, self.sources).squeeze(dim - 1)
            parts = padded.split([rows * width for rows, width in self.shapes], dim - 1)
            return [each.unflatten(dim - 1, shape) for each, shape in zip(parts, self.shapes, strict=True)]
        if _is_counts(value, tokens):
            return [(torch.arange(w + 1, device=value.device)).to(value.dtype).expand(r, -1) for r, w in self.shapes]
        return [value] * len(self.shapes)

    def join(self, outputs: list[Any]) -> Any:
        """A module's output for the pack, from those for the groups."""
        flat = [tree_flatten(each) for each in outputs]
        leaves = zip(*(leaves for leaves, _ in flat), strict=True)
        return tree_unflatten([self._joined(each) for each in leaves], flat[0][1])

    def _joined(self, values: Sequence[Any]) -> Any:
        if not all(isinstance(each, Tensor) for each in values):
            return values[0]
        lead: tuple[None, ...]
        pairs = list(zip(values, self.shapes, strict=True))
        if all(each.shape[:2] == shape for each, shape in pairs):
            rows, lead = [each.flatten(0, 1) for each in values], (None,)
        elif all(each.ndim == 2 and len(each) == r * w for each, (r, w) in pairs):  # a router's logits
            rows, lead = list(values), ()
        else:  # such as attention weights, which have no place in a pack
            return None
        if rows[0].ndim > 1 and not rows[0].is_floating_point():  # a short row has fewer keys to choose from
            widest = max(each.shape[-1] for each in rows)
            rows = [F.pad(each, (0, widest - each.shape[-1]), value=-1) for each in rows]
        if len({each.shape[1:] for each in rows}) > 1:
            return None
        return torch.cat(rows).index_select(0, self.places)[lead]


def token_dim(value: Any, tokens: int) -> int | None:
    """The dimension that runs over a pack's tokens. It follows that of the batch, which is 1."""
    shape = tuple(value.shape) if isinstance(value, Tensor) else ()
    return next((dim for dim in range(1, len(shape)) if shape[dim - 1 : dim + 1] == (1, tokens)), None)


def _is_counts(value: Any, tokens: int) -> bool:
    """Sparse attention's mask: how many tokens lie before each place."""
    return isinstance(value, Tensor) and value.shape == (1, tokens + 1) and not value.is_floating_point()


def last_tokens(arguments: Any, tokens: int, count: int) -> Any:
    """A module's arguments or output, as for a pack of only these."""

    def cut(value: Any) -> Any:
        if (dim := token_dim(value, tokens)) is not None:
            return value.narrow(dim, tokens - count, count).clone()
        if _is_counts(value, tokens):
            return value[:, : count + 1]
        return copy.copy(value) if isinstance(value, Mapping) else value  # layers may pass keys on in one

    return tree_map(cut, arguments)
