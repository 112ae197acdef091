"""A head that gives each target's log-probability, and the likeliest tokens in its place."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packing.model.heads.base import Head


@dataclass(frozen=True)
class TopK(Head):
    """Its values are [targets, 1 + 2k]: see `unpack`. The ids travel as float32, which is exact up to 16 million."""

    k: int

    def values(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        top = log_probs.topk(self.k)
        return torch.cat([log_probs.gather(1, targets[:, None]), top.values, top.indices.float()], dim=1)

    def unpack(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the targets' log-probabilities [targets], and the top ones and their ids [targets, k], falling."""
        return values[:, 0], values[:, 1 : 1 + self.k], values[:, 1 + self.k :].astype(np.int32)
