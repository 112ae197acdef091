"""The tensors of one forward pass."""

from dataclasses import dataclass

import numpy as np
import torch

IGNORE = -100


@dataclass(frozen=True)
class Segments:
    """The boundaries of one forward pass. They travel with its tensors, so they cannot go stale."""

    cu_seqlens: torch.Tensor  # int32 [segments + 1], on the device
    lengths: tuple[int, ...]  # the same on the host, so that no layer waits for the device
    longest: int


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor  # [1, tokens], from 0 in each segment
    segments: Segments
    predictors: torch.Tensor  # [targets], the token before each target
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor  # float32 [targets], each target's part in the loss

    def inputs(self) -> dict[str, object]:
        """The arguments of a transformers model's forward."""
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "segments": self.segments,
            "use_cache": False,
        }


def make_batch(
    ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray, device: torch.device, weight: float = 1.0
) -> Batch:
    """`labels` are unshifted. A segment's first token is never a target: nothing of its own precedes it."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    positions = np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)
    targets = np.flatnonzero((labels != IGNORE) & (positions > 0))

    def tensor(array: np.ndarray, dtype: type) -> torch.Tensor:
        host = torch.from_numpy(array.astype(dtype))
        return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host

    return Batch(
        input_ids=tensor(ids[None], np.int64),
        position_ids=tensor(positions[None], np.int64),
        segments=Segments(tensor(offsets, np.int32), tuple(lengths.tolist()), int(lengths.max())),
        predictors=tensor(targets - 1, np.int64),
        targets=tensor(labels[targets], np.int64),
        weights=tensor(np.full(len(targets), weight), np.float32),
    )


def filler_batch(device: torch.device) -> Batch:
    """A batch with no weight, for a rank that has no pack but must join the collectives."""
    ids = np.ones(2, np.int64)
    return make_batch(ids, ids, np.array([2]), device, weight=0.0)
