"""What `model.dtype=auto` becomes: bfloat16 if the hardware has it and the model's gradient survives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from packing.core.errors import brief
from packing.engine.checks.precision import MOST_GRADIENT_ERROR, bfloat16_gradient_error
from packing.model.devices import compute_dtype


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    bfloat16_usable: bool | None = None  # the verdict of the gradient check, which a checkpoint keeps. None: not run.

    @classmethod
    def of(cls, asked: str, device: torch.device, bfloat16_usable: bool | None) -> "Precision":
        """`asked` is model.dtype."""
        if asked == "auto" and bfloat16_usable is False:
            return cls(torch.float32, bfloat16_usable)
        return cls(compute_dtype(asked, device), bfloat16_usable)

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_precision(
    asked: str,
    device: torch.device,
    load_model: Callable[[], Any],
    log: Callable[[str], Any],
    *,
    seq_len: int,
    from_scratch: bool,
    bfloat16_usable: bool | None = None,
) -> Precision:
    """Resolve `asked`, which is model.dtype.

    `load_model` gives the whole model on the CPU. It is not called if a checkpoint has `bfloat16_usable` already.
    """
    may_take_bfloat16 = asked == "auto" and compute_dtype("auto", device) == torch.bfloat16
    if may_take_bfloat16 and bfloat16_usable is None and not from_scratch:
        bfloat16_usable = _check_gradient(load_model(), device, seq_len, log)
    if may_take_bfloat16 and bfloat16_usable is False:
        log(
            "Warning: this model's gradient is mostly rounding error in bfloat16, so it computes in float32. "
            "That is several times slower on a GPU. model.dtype=bfloat16 overrides this."
        )
    return Precision.of(asked, device, bfloat16_usable)


def _check_gradient(model: Any, device: torch.device, seq_len: int, log: Callable[[str], Any]) -> bool | None:
    log("Checking the model's gradient in bfloat16...")
    try:
        error = bfloat16_gradient_error(model, device, seq_len)
    except Exception as failure:  # a model may raise anything. If it cannot run at all, the isolation check says so.
        log(f"Warning: could not compare the bfloat16 gradient with the float32 one: {brief(failure)}")
        return None
    log(f"Precision: the bfloat16 gradient is {error:.0%} off the float32 one (limit {MOST_GRADIENT_ERROR:.0%}).")
    return error <= MOST_GRADIENT_ERROR
