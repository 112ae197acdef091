"""A micro-batch's tensors, and the transformers model that takes them."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packing.core.prefixes import PrefixTree
from packing.core.tokens import IGNORE, Packs, offsets_of, ranges
from packing.model.heads.cross_entropy import PLAIN, Extras, HeadLoss, LogitMap, Slope, head_loss, losses_of, weighted
from packing.objectives.base import Targets


@dataclass(frozen=True)
class Segments:
    """The boundaries of one forward pass. They travel with its tensors, so they cannot go stale."""

    cu_seqlens: torch.Tensor  # int32 [segments + 1], on the device
    host_cu_seqlens: torch.Tensor  # the same on the host, so that no layer waits for the device
    longest: int  # at least 2: the compiler, and flash kernels, have a special case for 1
    group: Any = None  # under sequence parallelism, the ranks that each hold a slice of these tokens
    # With shared prefixes a segment is a branch, whose keys are its prefix's and then its own.
    key_places: torch.Tensor | None = None  # int32, the token of each key
    keys: "Segments | None" = None  # their boundaries
    blocks: "Blocks | None" = None  # for a model whose image tokens see each other both ways
    groups: dict[Any, Any] = field(default_factory=dict, init=False)  # what regrouping has made of them, for all layers

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device, *more: Any) -> "Segments":
        offsets = offsets_of(lengths).astype(np.int32)
        made = cls(on_device(device, offsets, np.int32), torch.from_numpy(offsets), max(int(lengths.max()), 2), *more)
        vars(made)["lengths"] = tuple(lengths.tolist())  # in `plan`, tensors have no values to give them back
        return made

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        """Not for compiled code, where each number of segments would need its own graph."""
        return tuple(self.host_cu_seqlens.diff().tolist())


@dataclass(frozen=True)
class Blocks:
    """Runs of tokens that attend a second time, to all of their document up to the run's end."""

    queries: torch.Tensor  # their tokens
    segments: Segments  # one for each, with its keys
    outputs: torch.Tensor  # for each token, its row among the causal outputs and then these


@dataclass(frozen=True)
class BatchImages:
    """On the host. What it becomes on the device depends on the model: see vision.py."""

    packs: Packs
    tree: PrefixTree | None
    own: slice  # this rank's, of the tokens that are computed


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor  # [1, tokens], from 0 in each segment
    segments: Segments
    predictors: torch.Tensor  # [targets], the token before each target
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor | None  # float32 [targets], each one's part in the loss, if that is a weighted sum
    copies: torch.Tensor | None  # with shared prefixes, for each target of the packs: which of those above it is
    source_ids: torch.Tensor  # for each target of the packs
    target_places: torch.Tensor | None  # likewise, under sequence parallelism: its number among those of all ranks
    computed_tokens: int  # of all ranks that share the micro-batch, less any padding
    images: BatchImages | None = None

    def inputs(self) -> dict[str, object]:
        """The arguments of a transformers model's forward."""
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "segments": self.segments,
            "use_cache": False,
            **({"images": self.images} if self.images else {}),
        }


def make_batch(
    ids: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    device: torch.device,
    weight: float | np.ndarray | None = 1.0,
    source: int | np.ndarray = 0,
    group: Any = None,
    multiple: int = 1,
    least: int = 1,
    share: bool = False,
    images: Packs | None = None,
) -> Batch:
    """`labels` are unshifted; `weight` may differ by token, and `source` by segment. A `group` gives this rank's slice.

    A segment's first token is never a target: nothing of its own precedes it. Each rank's tokens are padded to
    at least `least`, and to a multiple of `multiple`. With `share`, the tokens are those of the prefix tree.
    `images` are the packs themselves, if they may have any.
    """
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)
    positions = ranges(np.zeros_like(lengths), lengths)
    wanted = np.flatnonzero((labels != IGNORE) & (positions > 0))
    sources = np.broadcast_to(source, len(lengths))[np.searchsorted(offsets_of(lengths), wanted, side="right") - 1]
    weights = None if weight is None else np.broadcast_to(weight, len(ids))[wanted]
    images = images if images and images.images else None
    predictors, tree = wanted - 1, PrefixTree.of(images.prefix_ids if images else ids, lengths) if share else None
    if tree:
        ids, positions, lengths, predictors = (
            ids[tree.tokens],
            positions[tree.tokens],
            tree.lengths,
            tree.places[predictors],
        )

    computed, size = len(ids), max(len(ids), least * ranks)
    padding = np.arange(size + -size % (multiple * ranks) - computed)
    last = np.array([len(padding)] * bool(len(padding)), np.int64)  # one more segment, with no target
    # It repeats a real token: a padding token's row may be zero, where a router's loss has a huge gradient.
    ids, positions = np.pad(ids, (0, len(padding)), "edge"), np.append(positions, padding)
    start, stop = len(ids) // ranks * rank, len(ids) // ranks * (rank + 1)
    own = np.flatnonzero((predictors >= start) & (predictors < stop))  # a target belongs where its predictor is
    predictors, targets, copies = predictors[own] - start, labels[wanted[own]].astype(np.int64), None
    weights = None if weights is None else weights[own]

    tensor, keys = functools.partial(on_device, device), []
    if tree:  # a shared target goes through the head once, with the weight of all its copies
        pairs, copies = np.unique(predictors << 32 | targets, return_inverse=True)
        predictors, targets = np.divmod(pairs, 1 << 32)
        weights = None if weights is None else np.bincount(copies, weights)
        places = tensor(np.append(tree.keys, computed + padding), np.int32)
        keys = [places, Segments.of(np.append(tree.key_lengths, last), device)]
    return Batch(
        input_ids=tensor(ids[None, start:stop], np.int64),
        position_ids=tensor(positions[None, start:stop], np.int64),
        segments=Segments.of(np.append(lengths, last), device, group, *keys),
        predictors=tensor(predictors, np.int64),
        targets=tensor(targets, np.int64),
        weights=None if weights is None else tensor(weights, np.float32),
        copies=None if copies is None else tensor(copies, np.int64),
        source_ids=tensor(sources[own], np.int64),
        target_places=tensor(own, np.int64) if group else None,
        computed_tokens=computed,
        images=BatchImages(images, tree, slice(start, stop)) if images else None,
    )


def targets_of(packs: Packs, device: torch.device) -> Targets:
    """What an objective is told of a whole micro-batch."""
    places = np.flatnonzero(packs.labels != IGNORE)
    segment, examples = np.searchsorted(packs.offsets, places, side="right") - 1, packs.examples
    by_token, by_segment = packs.own_columns()
    columns = {name: each[places] for name, each in by_token.items()}
    columns |= {name: each[segment] for name, each in by_segment.items()}
    return Targets(
        segment=on_device(device, segment, np.int64),
        example=on_device(device, examples[segment], np.int64),
        columns={name: on_device(device, each, each.dtype) for name, each in columns.items()},
        num_segments=len(examples),
        num_examples=int(examples[-1]) + 1,
    )


def on_device(device: torch.device, array: np.ndarray, dtype: Any) -> torch.Tensor:
    """On a GPU the host does not wait, and the copy runs beside the kernels of the pass before."""
    host = torch.from_numpy(array.astype(dtype))
    if device.type != "cuda":
        return host
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        copy = host.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def filler_batch(device: torch.device, **options: Any) -> Batch:
    """A batch with no target, for a rank that has no pack but must join the collectives."""
    return make_batch(np.ones(2, np.int64), np.full(2, IGNORE), np.array([2]), device, **options)


class Losses(NamedTuple):
    total: Tensor  # the weighted sum
    token_losses: Tensor  # for each target; detached if the batch has weights
    router: Tensor | None  # a mixture of experts' auxiliary loss, before its coefficient
    z: Tensor | None  # the z-loss before its coefficient. `total` has it too.
    predictions: Tensor | None  # for each target, the likeliest token


def router_coefficient(config: Any) -> float:
    config = config.get_text_config()
    return getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0


class PackedModel(nn.Module):
    """The unit that DDP or FSDP wraps. The loss is inside it because the loss uses the head's weight."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.logit_map: LogitMap | None = None  # None: not known, so the model makes its own logits
        self.fused_slope: Slope | None = None  # set with compilation
        self.router_coefficient = router_coefficient(model.config)
        self.extras = PLAIN

    def forward(self, batch: Batch | None = None, **inputs: Any) -> Any:
        """With a batch, its `Losses`. Otherwise the model's own output."""
        if batch is None:
            return self.model(**inputs)
        inputs = batch.inputs() | ({"output_router_logits": self.training} if self.router_coefficient else {})
        extras = self.extras if self.training and batch.weights is not None else Extras(0, self.extras.predict)
        if self.logit_map is None:
            output = self.model(**inputs)
            losses = losses_of(output.logits[0, batch.predictors].float(), batch.targets, extras)
            return _losses(batch, output, weighted(losses, batch.weights, extras))

        head = self.model.get_output_embeddings()
        caught = []

        def catch(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0])
            return (args[0][:, :1].detach(),)  # the model goes on to make one token's logits, unused

        with head.register_forward_pre_hook(catch):
            output = self.model(**inputs)
        hidden = caught[0][0].index_select(0, batch.predictors)
        vocab_size, fused = output.logits.shape[-1], self.fused_slope if self.training else None
        targets = (batch.targets, batch.weights, vocab_size)
        return _losses(batch, output, head_loss(head, self.logit_map, hidden, *targets, fused, extras))


def _losses(batch: Batch, output: Any, head: HeadLoss) -> Losses:
    def for_each_copy(values: Any) -> Any:
        return values if values is None or batch.copies is None else values.index_select(0, batch.copies)

    router = getattr(output, "aux_loss", None)
    return Losses(head.total, for_each_copy(head.token_losses), router, head.z, for_each_copy(head.predictions))
