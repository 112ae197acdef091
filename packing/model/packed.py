"""A transformers model with the packed loss on top."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from packing.model.batch import Batch
from packing.model.loss import LogitMap, Slope, head_loss


class Losses(NamedTuple):
    total: Tensor  # the weighted sum
    each: Tensor  # for each target, detached
    router: Tensor | None  # a mixture of experts' auxiliary loss, before its coefficient


class PackedModel(nn.Module):
    """The unit that DDP or FSDP wraps. The loss is inside it because the loss uses the head's weight."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.logit_map: LogitMap | None = None  # None: not known, so the model makes its own logits
        self.fused_slope: Slope | None = None  # set with compilation
        config = model.config.get_text_config()
        self.router_coefficient = (
            getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
        )

    def forward(self, batch: Batch | None = None, **inputs: Any) -> Any:
        """With a batch, its `Losses`. Otherwise the model's own output."""
        if batch is None:
            return self.model(**inputs)
        inputs = batch.inputs() | ({"output_router_logits": self.training} if self.router_coefficient else {})
        if self.logit_map is None:
            output = self.model(**inputs)
            each = F.cross_entropy(output.logits[0, batch.predictors].float(), batch.targets, reduction="none")
            return Losses((each * batch.weights).sum(), each.detach(), getattr(output, "aux_loss", None))
        head = self.model.get_output_embeddings()
        caught = []

        def catch(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            caught.append(args[0])
            return (args[0][:, :1].detach(),)  # the model goes on to make one token's logits, unused

        with head.register_forward_pre_hook(catch):
            output = self.model(**inputs)
        hidden = caught[0][0].index_select(0, batch.predictors)
        vocab_size, fused = output.logits.shape[-1], self.fused_slope if self.training else None
        total, each = head_loss(head, self.logit_map, hidden, batch.targets, batch.weights, vocab_size, fused)
        return Losses(total, each, getattr(output, "aux_loss", None))
