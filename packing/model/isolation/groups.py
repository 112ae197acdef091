"""Turning a pack into a few batches of right-padded rows, one document to a row, and back.

No causal layer looks to its right, so the padding changes no real token, and needs no mask.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packing.compat.pytree import tree_flatten, tree_map, tree_unflatten
from packing.model.batch import Segments, on_device

MOST_PADDING = 0.09  # of a group's real tokens


def group_by_length(lengths: Sequence[int], limit: float = math.inf) -> list[list[int]]:
    """Return the documents of each group, longest first. One longer than `limit` shares a group only with equals."""
    groups: list[list[int]] = []
    width = 0  # this and the next are of the last group
    real_tokens = 0
    for document in sorted(range(len(lengths)), key=lambda document: -lengths[document]):
        length = lengths[document]
        allowed_padding = MOST_PADDING if width <= limit else 0
        fits = groups and width * (len(groups[-1]) + 1) <= (1 + allowed_padding) * (real_tokens + length)
        if not fits:
            groups.append([])
            width = length
            real_tokens = 0
        groups[-1].append(document)
        real_tokens += length
    return groups


@dataclass(frozen=True)
class DocumentGroups:
    """Where each token of a pack lies in the groups. Their places are counted row by row, and group after group."""

    shapes: list[tuple[int, int]]  # the rows and the width of each group
    sources: Tensor  # for each place in the groups, its token. Padding repeats the row's last.
    places: Tensor  # for each token that takes its result from these groups, its place
    tokens: int  # in the pack
    repeats_tokens: bool = False  # the rows are paths through a prefix tree

    @classmethod
    def of(cls, segments: Segments, limit: float = math.inf, at_least: int = 0) -> "DocumentGroups":
        """Return the groups of a pass, which are made once for all layers. `limit` is that of `group_by_length`.

        Idle groups are added until there are `at_least` in all. No token takes its result from those.
        """
        if (limit, at_least) not in segments.groups:
            grids = _token_grids(segments.lengths, limit)
            while len(grids) < at_least:
                grids.append(np.zeros((1, 2), int))
            sources = np.concatenate([grid.ravel() for grid in grids])
            _tokens, first_places = np.unique(sources, return_index=True)
            device = segments.cu_seqlens.device
            segments.groups[limit, at_least] = cls(
                shapes=[grid.shape for grid in grids],
                sources=on_device(device, sources, np.int64),
                places=on_device(device, first_places, np.int64),
                tokens=len(first_places),
            )
        return segments.groups[limit, at_least]

    def split(self, arguments: Any) -> list[Any]:
        """Turn a module's nested arguments for the pack into its arguments for each group."""
        leaves, structure = tree_flatten(arguments)
        parts_by_leaf = [self._split_leaf(leaf) for leaf in leaves]
        return [tree_unflatten(group_leaves, structure) for group_leaves in zip(*parts_by_leaf, strict=True)]

    def _split_leaf(self, value: Any) -> list[Any]:
        """[..., 1, tokens, ...] → for each group, [..., rows, width, ...]. Any other value is repeated."""
        tokens = self.tokens
        dim = token_dim(value, tokens)
        if dim is not None:
            batch_dim = dim - 1
            # One gather for all groups, or backward would allocate the whole pack for each.
            padded = self._gather(value, dim).squeeze(batch_dim)
            parts = padded.split([rows * width for rows, width in self.shapes], batch_dim)
            return [part.unflatten(batch_dim, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        if _is_token_counts(value, tokens):
            return [
                torch.arange(width + 1, device=value.device).to(value.dtype).expand(rows, -1)
                for rows, width in self.shapes
            ]
        return [value] * len(self.shapes)

    def _gather(self, value: Tensor, dim: int) -> Tensor:
        """Take each place's token. The gradients of a token's many copies are added in float32."""
        if self.repeats_tokens and value.dtype == torch.bfloat16:
            return value.float().index_select(dim, self.sources).bfloat16()
        return value.index_select(dim, self.sources)

    def join(self, outputs: list[Any]) -> Any:
        """Turn a module's nested outputs for the groups into its output for the pack."""
        flattened = [tree_flatten(output) for output in outputs]
        leaves_by_group = [leaves for leaves, _ in flattened]
        _, structure = flattened[0]
        joined = [self._join_leaf(values) for values in zip(*leaves_by_group, strict=True)]
        return tree_unflatten(joined, structure)

    def _join_leaf(self, values: Sequence[Any]) -> Any:
        """Join one leaf's value in each group. None if it has no form in a pack, as attention weights have not."""
        if not all(isinstance(value, Tensor) for value in values):
            return values[0]
        with_shapes = list(zip(values, self.shapes, strict=True))
        if all(value.shape[:2] == shape for value, shape in with_shapes):
            joined = self._in_pack_order([value.flatten(0, 1) for value in values])
            return None if joined is None else joined[None]
        if all(value.ndim == 2 and len(value) == rows * width for value, (rows, width) in with_shapes):
            return self._in_pack_order(list(values))  # a router's logits, which have no batch dimension
        return None

    def _in_pack_order(self, parts: list[Tensor]) -> Tensor | None:
        """For each group, [rows × width, ...] → [tokens, ...]. None if the groups' other dimensions differ."""
        if parts[0].ndim > 1 and not parts[0].is_floating_point():
            # The keys that an indexer has chosen. A short row has fewer to choose from.
            widest = max(part.shape[-1] for part in parts)
            parts = [F.pad(part, (0, widest - part.shape[-1]), value=-1) for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            return None
        return torch.cat(parts).index_select(0, self.places)


def laid_out_as_joined(output: Any) -> Any:
    """Copy a module's nested output for a pack into what `join` would give: views of [tokens, ...].

    The compiled code after the module would otherwise be compiled again for each way in which the module has run.
    """

    def copy_row(value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[:1] == (1,):
            return value.squeeze(0).clone(memory_format=torch.contiguous_format)[None]
        return value

    return tree_map(copy_row, output)


def _token_grids(lengths: Sequence[int], limit: float) -> list[np.ndarray]:
    """Return, for each group, the pack's token at each of its places, [rows, width]."""
    starts = np.cumsum([0, *lengths])
    grids = []
    for documents in group_by_length(lengths, limit):
        columns = np.arange(lengths[documents[0]])
        rows = [starts[document] + np.minimum(columns, lengths[document] - 1) for document in documents]
        grids.append(np.array(rows))
    return grids


def token_dim(value: Any, tokens: int) -> int | None:
    """Return the dimension that runs over a pack's tokens, or None. It follows that of the batch, whose size is 1."""
    if not isinstance(value, Tensor):
        return None
    shape = tuple(value.shape)
    for dim in range(1, len(shape)):
        if shape[dim - 1] == 1 and shape[dim] == tokens:
            return dim
    return None


def _is_token_counts(value: Any, tokens: int) -> bool:
    """Whether this is sparse attention's form of a mask: how many tokens lie before each place, [1, tokens + 1]."""
    return isinstance(value, Tensor) and value.shape == (1, tokens + 1) and not value.is_floating_point()


def last_tokens(arguments: Any, tokens: int, count: int) -> Any:
    """Copy a module's nested arguments for a pack of `tokens`, as they would be for its last `count` tokens alone."""

    def cut(value: Any) -> Any:
        dim = token_dim(value, tokens)
        if dim is not None:
            return value.narrow(dim, tokens - count, count).clone()
        if _is_token_counts(value, tokens):
            return value[:, : count + 1]
        if isinstance(value, Mapping):  # layers may pass keys on in one, and must not change the original
            return copy.copy(value)
        return value

    return tree_map(cut, arguments)
