"""A reward model's head: one score for each segment, read at the token where transformers reads it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from packing.core.tokens import Packs
from packing.model.batch import Batch
from packing.model.heads.base import FinalStates, Head, HeadOutput


@dataclass(frozen=True)
class Score(Head):
    """Gives the objective float32 [segments]. The batch's predictors are the `scored_tokens` of its packs."""

    def __call__(self, states: FinalStates, batch: Batch, predict: bool) -> HeadOutput:
        assert states.score_layer is not None, "only a reward model has a score"
        hidden = states.hidden.index_select(0, batch.predictors)
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would make ties of close scores
            scores = F.linear(hidden.float(), states.score_layer.weight.float())[:, 0]
        return HeadOutput(scores.sum(), token_losses=torch.zeros_like(scores), values=scores)


def scored_tokens(packs: Packs, pad_token: int | None) -> np.ndarray:
    """Return [segments]: the place of each one's last token that is not the pad token, or else of its first.

    So where the pad token is the EOS, a text that ends in it is read one token earlier.
    """
    if pad_token is None:
        return packs.offsets[1:] - 1
    starts = packs.offsets[:-1]
    places = np.where(packs.ids == pad_token, 0, np.arange(len(packs.ids)))
    return np.maximum(np.maximum.reduceat(places, starts), starts)
