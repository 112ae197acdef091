"""The tensors of one micro-batch, made from its packs."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.core.prefixes import PrefixTree
from packing.core.ragged import offsets_of, ranges
from packing.core.tokens import IGNORE, Packs


@dataclass(frozen=True)
class Segments:
    """The segment boundaries of one forward pass. They travel with its tensors, so they cannot go stale."""

    cu_seqlens: Tensor  # int32 [segments + 1], on the device
    host_cu_seqlens: Tensor  # the same on the host, so that no layer waits for the device
    longest: int  # at least 2: the compiler and the flash kernels have a special case for 1
    group: Any = None  # under sequence parallelism, the ranks that each hold a slice of these tokens
    # With shared prefixes a segment is a branch. Its keys are its prefix's tokens, and then its own. Attention relies
    # on the tree's order, in which a branch's prefix is the start of the keys of the branch before it.
    key_places: Tensor | None = None  # int32 [keys]: which token each key is
    keys: "Segments | None" = None  # the boundaries between the branches' keys
    blocks: "Blocks | None" = None  # for a model whose image tokens attend to each other in both directions

    @classmethod
    def of(
        cls,
        lengths: np.ndarray,
        device: torch.device,
        group: Any = None,
        key_places: Tensor | None = None,
        keys: "Segments | None" = None,
    ) -> "Segments":
        offsets = offsets_of(lengths).astype(np.int32)
        segments = cls(
            cu_seqlens=on_device(device, offsets, np.int32),
            host_cu_seqlens=torch.from_numpy(offsets),
            longest=max(int(lengths.max()), 2),
            group=group,
            key_places=key_places,
            keys=keys,
        )
        # The planner's tensors have no values, so there the property could not read the lengths back.
        vars(segments)["lengths"] = tuple(lengths.tolist())
        return segments

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        """Each segment's length. Compiled code must not read it: each number of segments would need its own graph."""
        return tuple(self.host_cu_seqlens.diff().tolist())

    @functools.cached_property
    def groups(self) -> dict[Any, Any]:
        """Regrouping's results, cached for all layers.

        It is not a field, because torch 2.11's compiler would then recompile a layer whenever the contents change.
        """
        return {}


@dataclass(frozen=True)
class Blocks:
    """Runs of image tokens. Each attends a second time, to all of its document up to the run's end."""

    queries: Tensor  # the tokens of all runs
    segments: Segments  # one segment for each run, with its keys
    outputs: Tensor  # for each token, its row among the causal outputs followed by these outputs


@dataclass(frozen=True)
class BatchImages:
    """A micro-batch's images, still on the host. vision.py makes the tensors, which depend on the model."""

    packs: Packs
    tree: PrefixTree | None
    rank_tokens: slice  # the computed tokens that this rank holds


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass.

    With shared prefixes, a target that occurs in several segments is computed once. `predictors`, `targets` and
    `weights` have an entry for each distinct target. `copies`, `source_ids` and `target_places` have one for each
    target of the packs.
    """

    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], from 0 in each segment
    segments: Segments
    predictors: Tensor  # [distinct targets]: the place of the token before each target
    targets: Tensor  # [distinct targets]: their ids
    weights: Tensor | None  # float32 [distinct targets], if the loss is a weighted sum of cross-entropies
    copies: Tensor | None  # [targets], with shared prefixes: which distinct target each one is
    source_ids: Tensor  # [targets]
    target_places: Tensor | None  # [targets], under sequence parallelism: its number among the targets of all ranks
    computed_tokens: int  # on all ranks that share the micro-batch, without padding
    images: BatchImages | None = None

    def inputs(self) -> dict[str, object]:
        """Return the keyword arguments of a transformers model's forward."""
        inputs: dict[str, object] = {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "segments": self.segments,
            "use_cache": False,
        }
        if self.images:
            inputs["images"] = self.images
        return inputs

    def for_each_copy(self, values: Tensor) -> Tensor:
        """Spread [distinct targets, ...] to [targets, ...]."""
        return values if self.copies is None else values.index_select(0, self.copies)


def make_batch(
    ids: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    device: torch.device,
    weight: float | np.ndarray | None = 1.0,
    *,
    source: int | np.ndarray = 0,
    group: Any = None,
    multiple: int = 1,
    least: int = 1,
    share: bool = False,
    merge_copies: bool = True,
    images: Packs | None = None,
    scored: np.ndarray | None = None,
) -> Batch:
    """Make the tensors for segments of these lengths.

    labels: unshifted. A segment's first token is never a target, since nothing of its own precedes it.
    weight: in the loss, for all tokens or for each. None if the objective is no weighted sum of cross-entropies.
    source: the source's id, for all segments or for each.
    group: under sequence parallelism, the ranks that share the tokens. The batch is then this rank's slice.
    multiple, least: each rank's tokens are padded to a multiple of the one, and to at least the other.
    share: compute each common prefix once. The tokens are then those of the prefix tree.
    merge_copies: with `share`, a target that several segments have is one distinct target.
    images: the packs themselves, if they may have images.
    scored: for a reward model, the tokens whose own states the head reads. They take the place of the targets.
    """
    if images is not None and not images.images:
        images = None
    positions = ranges(np.zeros_like(lengths), lengths)
    if scored is None:
        target_tokens = np.flatnonzero((labels != IGNORE) & (positions > 0))
        predictors = target_tokens - 1
    else:
        target_tokens = scored
        predictors = scored
        labels = ids
    target_segments = np.searchsorted(offsets_of(lengths), target_tokens, side="right") - 1
    sources = np.broadcast_to(source, len(lengths))[target_segments]
    weights = None if weight is None else np.broadcast_to(weight, len(ids))[target_tokens]

    tree = None
    if share:
        tree = PrefixTree.of(ids if images is None else images.prefix_ids, lengths)
        ids = ids[tree.tokens]
        positions = positions[tree.tokens]
        lengths = tree.lengths
        predictors = tree.places[predictors]

    # The padding is one more segment, with no target. It repeats a real token, since the padding token's embedding
    # may be zero, and there a router's loss has a huge gradient.
    ranks = group.size() if group else 1
    computed_tokens = len(ids)
    padded_tokens = max(computed_tokens, least * ranks)
    padded_tokens += -padded_tokens % (multiple * ranks)
    padding_positions = np.arange(padded_tokens - computed_tokens)
    padding_lengths = np.array([len(padding_positions)] if len(padding_positions) else [], np.int64)
    ids = np.pad(ids, (0, len(padding_positions)), "edge")
    positions = np.append(positions, padding_positions)

    # A target belongs to the rank that holds its predictor.
    rank_tokens = padded_tokens // ranks
    start = rank_tokens * (group.rank() if group else 0)
    stop = start + rank_tokens
    rank_targets = np.flatnonzero((predictors >= start) & (predictors < stop))
    predictors = predictors[rank_targets] - start
    targets = labels[target_tokens[rank_targets]].astype(np.int64)
    if weights is not None:
        weights = weights[rank_targets]

    to_device = functools.partial(on_device, device)
    copies = None
    key_places = None
    keys = None
    if tree is not None and merge_copies:
        # A shared target goes through the head once, with the summed weight of its copies.
        distinct_pairs, copies = np.unique(predictors << 32 | targets, return_inverse=True)
        predictors, targets = np.divmod(distinct_pairs, 1 << 32)
        if weights is not None:
            weights = np.bincount(copies, weights)
    if tree is not None:
        key_places = to_device(np.append(tree.keys, computed_tokens + padding_positions), np.int32)
        keys = Segments.of(np.append(tree.key_lengths, padding_lengths), device)

    return Batch(
        input_ids=to_device(ids[None, start:stop], np.int64),
        position_ids=to_device(positions[None, start:stop], np.int64),
        segments=Segments.of(np.append(lengths, padding_lengths), device, group, key_places, keys),
        predictors=to_device(predictors, np.int64),
        targets=to_device(targets, np.int64),
        weights=None if weights is None else to_device(weights, np.float32),
        copies=None if copies is None else to_device(copies, np.int64),
        source_ids=to_device(sources[rank_targets], np.int64),
        target_places=to_device(rank_targets, np.int64) if group else None,
        computed_tokens=computed_tokens,
        images=None if images is None else BatchImages(images, tree, slice(start, stop)),
    )


def filler_batch(device: torch.device, **options: Any) -> Batch:
    """Make a batch with no target, for a rank that has no pack but must join the collectives."""
    return make_batch(np.ones(2, np.int64), np.full(2, IGNORE), np.array([2]), device, **options)


def on_device(device: torch.device, array: np.ndarray, dtype: Any) -> Tensor:
    """Copy an array to the device. On a GPU the host does not wait, and the copy overlaps the previous pass."""
    host = torch.from_numpy(array.astype(dtype))
    if device.type != "cuda":
        return host
    copy_stream = _copy_stream(device)
    compute_stream = torch.cuda.current_stream(device)
    with torch.cuda.stream(copy_stream):
        copy = host.pin_memory().to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    copy.record_stream(compute_stream)
    return copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
