"""bfloat16 on a CPU that has no instructions for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packing.model.backends import compute_dtype

_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}


class _WideProducts(TorchDispatchMode):
    """The hardware's arithmetic: bfloat16 operands, sums in float32, and one rounding of the result.

    torch's own fallback is up to seventy times slower than this on the products of a backward pass.
    """

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return operation(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return operation(*args, **kwargs or {})


def emulated(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Does nothing unless the device is such a CPU and the precision is bfloat16."""
    needed = device.type == "cpu" and dtype == torch.bfloat16 and compute_dtype("auto", device) != dtype
    return _WideProducts() if needed else nullcontext()
