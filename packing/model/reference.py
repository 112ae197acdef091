"""The attention that packed attention is compared with: the model's own eager function, on one document."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

_NAME = "packing_reference"


def use_reference_attention(model: Any, dtype: torch.dtype) -> None:
    """Eager is the only attention that every model implements in full.

    In bfloat16 it rounds its scores, which fused kernels do not, and for a model with large scores, such as Pythia,
    that is by far the larger error. So there it gets the same rounded inputs as a kernel, and computes in float32.
    """
    known = all(_own_eager(each) for each in model.modules() if hasattr(each, "packing_setting"))
    model.set_attn_implementation(_NAME if known and dtype == torch.bfloat16 else "eager")


def _own_eager(module: nn.Module) -> Any:
    homes = (sys.modules.get(each.__module__) for each in type(module).__mro__)
    return next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)


def _in_float32(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(query.device.type, enabled=False):
        states = (each.bfloat16().float() for each in (query, key, value))
        return _own_eager(module)(module, *states, *args, **kwargs)[0].bfloat16(), None


AttentionInterface.register(_NAME, _in_float32)
AttentionMaskInterface.register(_NAME, eager_mask)
