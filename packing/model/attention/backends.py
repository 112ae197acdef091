"""Choosing the attention back end and the precision."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packing.core.errors import PackingError, brief
from packing.model.agreement import first_reason
from packing.model.attention import kernels
from packing.model.attention.varlen import KERNELS
from packing.model.failures import is_machine_failure
from packing.model.packed import make_batch

# The module that has each one's `flash_attn_varlen_func`.
PACKAGES = {"flash4": "flash_attn.cute", "flash3": "flash_attn_interface", "flash": "flash_attn"}
# A kernel against float32 SDPA, over the norm of each result. A wrong mask or scale gives 0.2 and more.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
_LENGTHS = np.array([300, 1, 3, 141])  # across the kernels' blocks of 128
WIDEST_HEAD = 256  # of the flash kernels
Capability = tuple[int, int] | None  # a CUDA GPU's; None for any other device
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}


@dataclass(frozen=True)
class Needs:
    """What a model's layers ask of attention."""

    head_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    window: bool = False
    heads_per_key: int = 1


@dataclass(frozen=True)
class Backend:
    name: str
    skipped: dict[str, str]  # each faster one, and why it is unsupported
    for_wide_heads: str | None = None  # where only some layers' are too wide for it

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names.setdefault(reason, []).append(name)
        reasons = "; ".join(f"{', '.join(each)}: {reason}" for reason, each in names.items())
        wide = f", and {self.for_wide_heads} for heads wider than {WIDEST_HEAD}" * bool(self.for_wide_heads)
        return self.name + f" ({reasons})" * bool(reasons) + wide


def choose_backend(wanted: str, needs: Needs, device: torch.device, dtype: torch.dtype, agree: bool = False) -> Backend:
    """The fastest that passes a check on this device. With `agree`, on every rank's device."""

    def obstacle(name: str) -> str | None:
        reason = unsupported(name, needs, capability(device), dtype) or _unloadable(name)
        return first_reason(reason or _fails_check(name, needs, device, dtype), agree)

    return first_backend(wanted, obstacle)


def first_backend(wanted: str, obstacle: Callable[[str], str | None]) -> Backend:
    skipped: dict[str, str] = {}
    for name in {"auto": list(KERNELS), "flash": ["flash", "flash4", "flash3"]}.get(wanted, [wanted]):
        reason = obstacle(name)
        if reason is None:
            return Backend(name, skipped)
        skipped[name] = reason
    raise PackingError(f"model.attention={wanted} is unsupported here: it {skipped[wanted]}. Use model.attention=auto.")


def unsupported(name: str, needs: Needs, gpu: Capability, dtype: torch.dtype) -> str | None:
    """Why a back end cannot run this model on this GPU, as far as that is known without trying."""
    if name == "sdpa":
        return None
    if gpu is None:
        return "needs a CUDA GPU"
    return next((reason for applies, reason in _limits(name, needs, gpu, dtype) if applies), None)


def _limits(name: str, needs: Needs, gpu: tuple[int, int], dtype: torch.dtype) -> Iterator[tuple[bool, str]]:
    size = needs.head_size
    yield needs.dropout and name != "flash", "has no attention dropout"
    if name == "flex":
        yield size < 16, f"takes head sizes from 16, not {size}"
        return
    yield name == "flash4" and gpu[0] < 9, "needs a Hopper or newer GPU"
    yield name == "flash3" and gpu[0] != 9, "needs a Hopper GPU"
    yield gpu[0] < 8, "needs an Ampere or newer GPU"
    yield dtype == torch.float32, "needs model.dtype=bfloat16"
    yield size > WIDEST_HEAD, f"takes head sizes up to {WIDEST_HEAD}, not {size}"
    yield size % 8 > 0 and name != "flash", f"needs a head size that divides by 8, not {size}"
    yield needs.sinks and name in ("flash3", "flash"), "has no attention sinks"
    yield needs.softcap and name == "torch_varlen", "has no soft-capping"
    yield needs.softcap and needs.dropout, "cannot combine soft-capping with dropout"


def _unloadable(name: str) -> str | None:
    try:
        # Version 4 makes a `flash_attn` package too, without the function.
        usable = name not in PACKAGES or hasattr(importlib.import_module(PACKAGES[name]), "flash_attn_varlen_func")
    except ModuleNotFoundError as error:
        return "is not installed" if PACKAGES[name].startswith(error.name or "") else f"does not load ({brief(error)})"
    except Exception as error:  # a binary for another torch, or a kernel compiler that does not start
        return f"does not load ({brief(error)})"
    return None if usable else "is not installed"


def _fails_check(name: str, needs: Needs, device: torch.device, dtype: torch.dtype) -> str | None:
    """Forward and backward on random states, with no collective, so that a kernel may raise and leave no harm."""
    if name == "sdpa":
        return None
    generator, tokens = torch.Generator().manual_seed(0), int(_LENGTHS.sum())
    heads = 2 * needs.heads_per_key
    shapes = [(tokens, each, needs.head_size) for each in (heads, heads, 2, 2)] + [(heads,)] * needs.sinks
    outer, *inputs = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    segments = make_batch(np.zeros(tokens), np.zeros(tokens), _LENGTHS, device).segments

    def results(kernel: Callable[..., torch.Tensor], precision: torch.dtype, options: kernels.Options) -> list:
        leaves = [each.detach().to(precision).requires_grad_() for each in inputs]
        output = kernel(*leaves[:3], segments, replace(options, sinks=leaves[3] if needs.sinks else None))
        return [output, *torch.autograd.grad(output, leaves, outer.to(precision))]

    for window in [None, 5] if needs.window else [None]:
        options = kernels.Options(2 * needs.head_size**-0.5, window=window, softcap=2.0 if needs.softcap else None)
        try:
            with torch.enable_grad():
                pairs = zip(results(KERNELS[name], dtype, options), results(kernels.sdpa, torch.float32, options))  # noqa: B905
            difference = torch.stack([(actual - right).norm() / right.norm() for actual, right in pairs]).max().item()
        except Exception as error:  # kernels and their compilers raise many kinds
            if is_machine_failure(error):
                raise
            return f"fails its check ({brief(error)})"
        if not difference <= _TOLERANCE[dtype]:
            return f"fails its check (it differs from the reference by {difference:.1e})"
    return None


def capability(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def compute_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware has instructions for it. Emulated, it is far slower."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if gpu := capability(device):
        native = gpu[0] >= 8
    elif hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    else:  # torch 2.11
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Its cache would hold a copy of every weight, also of the layers that are recomputed."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


def random_states(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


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
