"""What a device can compute, and the precision in which a model runs on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from packing.compat.lookup import MissingPrivateName
from packing.compat.torch import intercepting_operators
from packing.compat.torch_attention import cpu_has_bfloat16

Capability = tuple[int, int] | None  # a CUDA GPU's compute capability; None for any other device
AMPERE = 8  # major compute capabilities
HOPPER = 9
BLACKWELL = 10

_MATMULS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}


def capability(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def compute_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype`. `auto` is bfloat16 where the hardware has instructions for it: emulated, it is slow."""
    if wanted != "auto":
        return getattr(torch, wanted)
    gpu = capability(device)
    has_bfloat16 = gpu[0] >= AMPERE if gpu else cpu_has_bfloat16()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def autocast(device: torch.device, dtype: torch.dtype, keep_casts: bool = False) -> torch.autocast:
    """Return the autocast context for a forward pass in `dtype`. For float32 it switches autocast off.

    `keep_casts` holds a copy of every weight that trains until the context ends, also of layers that are recomputed.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=keep_casts)


def random_states(device: torch.device) -> list[torch.Tensor]:
    """Return the states of the generators that a pass on this device may draw from."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return states


@contextmanager
def replaying_random_states(device: torch.device, states: list[torch.Tensor]) -> Iterator[None]:
    """Draw from what `random_states` has returned. After the block, the generators go on from where they were."""
    before = random_states(device)
    _set_random_states(device, states)
    try:
        yield
    finally:
        _set_random_states(device, before)


def _set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[1], device)


def emulated(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context that makes bfloat16 matmuls fast on a CPU with no bfloat16. Elsewhere it does nothing.

    torch's own fallback is up to seventy times slower on the matmuls of a backward pass.
    """
    if device.type != "cpu" or dtype != torch.bfloat16 or compute_dtype("auto", device) == torch.bfloat16:
        return nullcontext()
    try:
        return intercepting_operators(_with_float32_sums)
    except MissingPrivateName:  # only speed is lost
        return nullcontext()


def _with_float32_sums(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a matmul as the hardware would: bfloat16 operands, sums in float32, and one rounding of the result."""
    if operator in _MATMULS and args[0].dtype == torch.bfloat16:
        operands = [operand.float() for operand in args]
        return operator(*operands, **kwargs).bfloat16()
    return operator(*args, **kwargs)
