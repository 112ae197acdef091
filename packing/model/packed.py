"""A transformers model with the packed loss on top."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from packing.model.batch import Batch
from packing.model.loss import LogitMap, head_loss


class PackedModel(nn.Module):
    """The unit that DDP wraps. The loss is inside it because the loss uses the head's weight."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.logit_map: LogitMap | None = None  # None: not known, so the model makes its own logits

    def forward(self, batch: Batch | None = None, **inputs: Any) -> Any:
        """With a batch: the weighted sum of its losses, and each target's loss. Otherwise the model's own output."""
        if batch is None:
            return self.model(**inputs)
        if self.logit_map is None:
            logits = self.model(**batch.inputs()).logits[0, batch.predictors]
            losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
            return (losses * batch.weights).sum(), losses.detach()
        head = self.model.get_output_embeddings()
        caught = []

        def catch(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0])
            return (args[0][:, :1].detach(),)  # the model goes on to make one token's logits, unused

        with head.register_forward_pre_hook(catch):
            vocab_size = self.model(**batch.inputs()).logits.shape[-1]
        hidden = caught[0][0].index_select(0, batch.predictors)
        return head_loss(head, self.logit_map, hidden, batch.targets, batch.weights, vocab_size)
