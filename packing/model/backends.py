"""Choosing the attention back end and the precision."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from packing.errors import PackingError, brief
from packing.model import kernels

KERNELS: dict[str, Callable[..., torch.Tensor]] = {  # fastest first
    "flash": kernels.flash,
    "torch_varlen": kernels.torch_varlen,
    "sdpa": kernels.sdpa,
}


@dataclass(frozen=True)
class Needs:
    """What a model's layers ask of attention."""

    head_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False


@dataclass(frozen=True)
class Backend:
    name: str
    passed_over: dict[str, str]  # each faster one, and why it cannot serve

    def __str__(self) -> str:
        reasons = "; ".join(f"{name} {reason}" for name, reason in self.passed_over.items())
        return f"{self.name} ({reasons})" if reasons else self.name


def choose_backend(wanted: str, needs: Needs, device: torch.device, dtype: torch.dtype) -> Backend:
    passed_over: dict[str, str] = {}
    for name in KERNELS if wanted == "auto" else [wanted]:
        reason = _obstacle(name, needs, device, dtype)
        if reason is None:
            return Backend(name, passed_over)
        passed_over[name] = reason
    raise PackingError(f"model.attention={wanted} cannot serve: it {passed_over[wanted]}. Use model.attention=auto.")


def _obstacle(name: str, needs: Needs, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "sdpa":
        return None
    if not is_ampere(device):
        return "needs a CUDA GPU, Ampere or newer"
    if dtype == torch.float32:
        return "needs model.dtype=bfloat16"
    if needs.head_size > 256:
        return f"takes head sizes up to 256, not {needs.head_size}"
    if needs.sinks:
        return "has no attention sinks"
    if name == "flash" and needs.softcap and needs.dropout:
        return "cannot combine soft-capping with dropout"
    if name == "torch_varlen":
        if needs.dropout or needs.softcap:
            return "has no attention dropout" if needs.dropout else "has no soft-capping"
        if needs.head_size % 8:
            return f"needs a head size that divides by 8, not {needs.head_size}"
        return None
    try:
        # Version 4 installs the same top-level name without this function.
        importlib.import_module("flash_attn").flash_attn_varlen_func  # noqa: B018
    except ModuleNotFoundError:
        return "is not installed"
    except (ImportError, OSError, AttributeError) as error:
        return f"does not load ({brief(error)})"
    return None


def is_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def compute_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware has instructions for it. Emulated, it is far slower."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if device.type == "cuda":
        native = is_ampere(device)
    else:
        found = torch.cpu.get_capabilities()
        native = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
