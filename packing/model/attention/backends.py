"""Choosing the attention back end: the fastest that supports the model and the GPU, and that passes a check."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from packing.core.errors import PackingError, brief
from packing.model.agreement import first_reason
from packing.model.attention.custom_op import OWN_OPERATORS, RUN_TWICE
from packing.model.attention.kernels import AttentionKernel, AttentionOptions
from packing.model.attention.sdpa import sdpa
from packing.model.attention.varlen import KERNELS
from packing.model.batch import Segments, make_batch
from packing.model.devices import AMPERE, HOPPER, Capability, capability
from packing.model.failures import is_machine_failure

# For each back end that must be installed, the module that has its `flash_attn_varlen_func`.
PACKAGES = {"flash4": "flash_attn.cute", "flash3": "flash_attn_interface", "flash": "flash_attn"}
WIDEST_HEAD = 256  # of the flash kernels
_NARROWEST_FLEX_HEAD = 16

# A kernel against float32 SDPA, over the norm of each result. A wrong mask or scale gives 0.2 and more.
_CHECK_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
_CHECK_LENGTHS = np.array([300, 1, 3, 141])  # across the kernels' blocks of 128
_CHECK_PROMPT = 300  # of the tree, in which it becomes a stem
_CHECK_ANSWERS = (2, 1, 3, 2, 1, 1, 3, 2)
_CHECK_KV_HEADS = 2
_CHECK_WINDOW = 5
_CHECK_SOFTCAP = 2.0


@dataclass(frozen=True)
class AttentionNeeds:
    """What a model's layers ask of attention."""

    head_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    window: bool = False
    heads_per_key: int = 1


@dataclass(frozen=True)
class Backend:
    """The back end that was chosen."""

    name: str
    skipped: dict[str, str]  # each faster one, and why it is unsupported
    for_wide_heads: str | None = None  # the back end of those layers whose heads are too wide for this one
    needs: AttentionNeeds | None = field(default=None, compare=False)  # what it was checked for

    def __str__(self) -> str:
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names_by_reason.setdefault(reason, []).append(name)
        text = self.name
        if names_by_reason:
            reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items())
            text += f" ({reasons})"
        if self.for_wide_heads:
            text += f", and {self.for_wide_heads} for heads wider than {WIDEST_HEAD}"
        return text


def choose_backend(
    wanted: str, needs: AttentionNeeds, device: torch.device, dtype: torch.dtype, agree: bool = False
) -> Backend:
    """Resolve `model.attention` to a back end that passes a check on this device. With `agree`, on every rank's."""

    def find_obstacle(name: str) -> str | None:
        reason = (
            why_unsupported(name, needs, capability(device), dtype)
            or why_not_loadable(name)
            or _why_check_fails(name, needs, device, dtype)
        )
        if not reason and name in OWN_OPERATORS:  # gathered keys, also an image's, take other functions of theirs
            reason = _why_check_fails(name, needs, device, dtype, on_tree=True)
        return first_reason(reason, agree)

    return replace(first_backend(wanted, find_obstacle), needs=needs)


def why_trees_fail(backend: Backend, device: torch.device, dtype: torch.dtype, agree: bool = False) -> str | None:
    """Say why a chosen back end is wrong on a prefix tree that has a stem. This also builds the kernels for stems."""
    reason = None
    if backend.needs and backend.name not in RUN_TWICE:
        reason = _why_check_fails(backend.name, backend.needs, device, dtype, on_tree=True)
    return first_reason(reason and f"on a prefix tree, the attention back end {backend.name} {reason}", agree)


def first_backend(wanted: str, find_obstacle: Callable[[str], str | None]) -> Backend:
    """Return the first back end that `model.attention=wanted` allows, and for which `find_obstacle` returns None."""
    if wanted == "auto":
        candidates = list(KERNELS)
    elif wanted == "flash":  # any version will do
        candidates = ["flash", "flash4", "flash3"]
    else:
        candidates = [wanted]
    skipped: dict[str, str] = {}
    for name in candidates:
        reason = find_obstacle(name)
        if reason is None:
            return Backend(name, skipped)
        skipped[name] = reason
    # `auto` never gets here, since nothing stands in the way of sdpa.
    raise PackingError(f"model.attention={wanted} is unsupported here: it {skipped[wanted]}. Use model.attention=auto.")


def why_unsupported(name: str, needs: AttentionNeeds, gpu: Capability, dtype: torch.dtype) -> str | None:
    """Say why a back end cannot run this model on this GPU, as far as that is known without trying."""
    if name == "sdpa":
        return None
    if gpu is None:
        return "needs a CUDA GPU"
    if needs.dropout and name != "flash":
        return "has no attention dropout"
    if name != "flex":
        return _why_flash_is_unsupported(name, needs, gpu[0], dtype)
    if needs.head_size < _NARROWEST_FLEX_HEAD:
        return f"takes head sizes from {_NARROWEST_FLEX_HEAD}, not {needs.head_size}"
    return None


def _why_flash_is_unsupported(name: str, needs: AttentionNeeds, generation: int, dtype: torch.dtype) -> str | None:
    if name == "flash4" and generation < HOPPER:
        return "needs a Hopper or newer GPU"
    if name == "flash3" and generation != HOPPER:
        return "needs a Hopper GPU"
    if generation < AMPERE:
        return "needs an Ampere or newer GPU"
    if dtype == torch.float32:
        return "needs model.dtype=bfloat16"
    if needs.head_size > WIDEST_HEAD:
        return f"takes head sizes up to {WIDEST_HEAD}, not {needs.head_size}"
    if needs.head_size % 8 and name != "flash":
        return f"needs a head size that divides by 8, not {needs.head_size}"
    if needs.sinks and name in ("flash3", "flash"):
        return "has no attention sinks"
    if needs.softcap and name == "torch_varlen":
        return "has no soft-capping"
    if needs.softcap and needs.dropout:
        return "cannot combine soft-capping with dropout"
    return None


def why_not_loadable(name: str) -> str | None:
    """Say why a back end's package cannot be used. None if it loads, or if the back end needs none."""
    if name not in PACKAGES:
        return None
    try:
        # Version 4 makes a `flash_attn` package too, without the function.
        has_kernel = hasattr(importlib.import_module(PACKAGES[name]), "flash_attn_varlen_func")
    except ModuleNotFoundError as error:
        if PACKAGES[name].startswith(error.name or ""):
            return "is not installed"
        return f"does not load ({brief(error)})"  # one of its own dependencies is missing
    except Exception as error:  # a binary for another torch, or a kernel compiler that does not start
        return f"does not load ({brief(error)})"
    return None if has_kernel else "is not installed"


def _why_check_fails(
    name: str, needs: AttentionNeeds, device: torch.device, dtype: torch.dtype, on_tree: bool = False
) -> str | None:
    """Compare a back end's output and gradients with float32 SDPA's, and say what is wrong.

    The check uses random states and no collective, so a kernel may raise and leave no harm.
    """
    if name == "sdpa":
        return None
    trial = _KernelTrial(needs, _check_segments(device, on_tree), device, dtype)
    windows = [None, _CHECK_WINDOW] if needs.window else [None]
    for window in windows:
        options = AttentionOptions(
            scale=2 * needs.head_size**-0.5,  # not the default, so that a kernel that ignores it fails
            window=window,
            softcap=_CHECK_SOFTCAP if needs.softcap else None,
        )
        try:
            difference = trial.difference_from_sdpa(KERNELS[name], options)
        except Exception as error:  # kernels and their compilers raise many kinds
            if is_machine_failure(error):
                raise
            return f"fails its check ({brief(error)})"
        if not difference <= _CHECK_TOLERANCE[dtype]:  # NaN fails too
            return f"fails its check (it differs from the reference by {difference:.1e})"
    return None


def _check_segments(device: torch.device, on_tree: bool) -> Segments:
    """Return documents of awkward lengths, or the tree of one prompt with several answers."""
    if on_tree:
        prompt = np.zeros(_CHECK_PROMPT)
        documents = [np.append(prompt, [number] * length) for number, length in enumerate(_CHECK_ANSWERS, start=1)]
    else:
        documents = [np.zeros(length) for length in _CHECK_LENGTHS]
    ids = np.concatenate(documents).astype(np.int64)
    lengths = np.array([len(document) for document in documents])
    return make_batch(ids, ids, lengths, device, share=on_tree).segments


class _KernelTrial:
    """Random states with a model's head size, on which kernels run forward and backward."""

    def __init__(self, needs: AttentionNeeds, segments: Segments, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype)

        tokens = sum(segments.lengths)
        heads = _CHECK_KV_HEADS * needs.heads_per_key
        self.dtype = dtype
        self.grad_output = draw(tokens, heads, needs.head_size)
        self.query = draw(tokens, heads, needs.head_size)
        self.key = draw(tokens, _CHECK_KV_HEADS, needs.head_size)
        self.value = draw(tokens, _CHECK_KV_HEADS, needs.head_size)
        self.sinks = draw(heads) if needs.sinks else None
        self.segments = segments

    def difference_from_sdpa(self, kernel: AttentionKernel, options: AttentionOptions) -> float:
        """Return the largest relative difference, among the output and the gradients."""
        actual_results = self._run(kernel, self.dtype, options)
        expected_results = self._run(_sdpa_on_whole_paths, torch.float32, options)
        differences = [
            (actual - expected).norm() / expected.norm()
            for actual, expected in zip(actual_results, expected_results, strict=True)
        ]
        return torch.stack(differences).max().item()

    @torch.enable_grad()
    def _run(self, kernel: AttentionKernel, dtype: torch.dtype, options: AttentionOptions) -> list[Tensor]:
        """Return the output, and then the gradient of each input."""

        def as_leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().to(dtype).requires_grad_()

        query = as_leaf(self.query)
        key = as_leaf(self.key)
        value = as_leaf(self.value)
        leaves = [query, key, value]
        if self.sinks is not None:
            sinks = as_leaf(self.sinks)
            options = replace(options, sinks=sinks)
            leaves.append(sinks)
        output = kernel(query, key, value, self.segments, options)
        return [output, *torch.autograd.grad(output, leaves, self.grad_output.to(dtype))]


def _sdpa_on_whole_paths(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    if segments.key_places is not None:
        key = key.index_select(0, segments.key_places)
        value = value.index_select(0, segments.key_places)
    return sdpa(query, key, value, segments, options)
