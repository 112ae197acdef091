"""`packing.prepare_model`, for a training loop of your own. It needs only torch, NumPy and transformers."""

from typing import Literal

import torch
from transformers import PreTrainedModel

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.core.image_spans import ImageSetup
from packing.core.tokens import LONGEST_AUTO_SEQ_LEN
from packing.model.attention.varlen import KERNELS
from packing.model.isolation.check import IsolationCheck
from packing.model.isolation.own_loss import prepare_own_loss
from packing.model.isolation.prepare import naming_failures, prepare
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel


def prepare_model(
    model: PreTrainedModel,
    seq_len: int | Literal["auto"],
    *,
    dtype: torch.dtype | None = None,
    attention: str = "auto",
    images: ImageSetup | None = None,
) -> PreTrainedModel:
    """Give a transformers causal language model packed attention, for your own training loop.

    ```python
    model = packing.prepare_model(model.to(device), seq_len=2048, dtype=torch.bfloat16)
    ```

    It changes the model in place, and returns it. Call it once the model is on its device, and before DDP or FSDP wraps
    the model. It raises `PackingError` if the model fails the [isolation check](models.md#the-isolation-check).

    - `seq_len`: the most tokens in a document, such as `Batches.seq_len`. `"auto"` prepares for the longest that
      `data.seq_len: auto` can be, which takes longer.
    - `dtype`: the compute precision, `torch.float32` or `torch.bfloat16`. It defaults to the dtype of the model's
      weights, so give it if you use autocast.
    - `attention`: an [attention back end](models.md#attention).
    - `images`: `Batches.images`, for data with [images](images.md).

    Afterwards the model refuses input that comes without its documents' boundaries, and its loss follows a batch's
    `loss_weights`. To generate with it, first call `model.set_attn_implementation("sdpa")`.
    """
    dtype = dtype or model.dtype
    if dtype not in (torch.float32, torch.bfloat16) or attention not in ("auto", *KERNELS):
        raise PackingError(f"dtype should be float32 or bfloat16, and attention auto or one of {', '.join(KERNELS)}.")
    if seq_len == "auto":
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        seq_len = min(context, LONGEST_AUTO_SEQ_LEN) if context > 0 else LONGEST_AUTO_SEQ_LEN
    was_training = model.training
    packed = PackedModel(model)
    prepared = prepare(packed, seq_len, dtype, attention=attention, forward_tokens=None, images=images)
    with naming_failures(model):
        loss_remarks = prepare_own_loss(model, IsolationCheck(packed, dtype, seq_len))
    if regrouped(model):
        notice(f"Isolation: {prepared.way}")
    for line in [*prepared.warnings, *loss_remarks]:
        notice(line)
    return model.train(was_training)
