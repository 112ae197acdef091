"""Making a transformers model safe for packed input, in the cheapest way that passes the isolation check."""

import collections
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from packing.core.errors import PackingError, brief
from packing.core.image_spans import ImageSetup
from packing.model.attention.backends import Backend
from packing.model.failures import is_machine_failure
from packing.model.isolation.check import IsolationCheck, IsolationRefused, IsolationResult
from packing.model.isolation.groups import MOST_PADDING
from packing.model.isolation.instruments import noise_in_zero_weights
from packing.model.isolation.probe import ProbeFindings, probe
from packing.model.isolation.regroup import regrouped, stop_regrouping
from packing.model.isolation.scan_kernels import drop_failing_kernels, missing_kernel_warnings
from packing.model.isolation.search import IsolationSearch, install_isolation, transformers_attention
from packing.model.isolation.vision_check import prepare_images
from packing.model.packed import PackedModel
from packing.model.structure import base_of


@dataclass(frozen=True)
class PrepareResult:
    """What `prepare` has chosen and found."""

    backend: Backend
    isolation: IsolationResult
    way: str = "varlen attention"  # for the user: how documents are kept apart, and what that costs
    warnings: tuple[str, ...] = ()
    plain_attention: str = "eager"  # the fastest of transformers' own functions that is exact for the model


def prepare(
    packed: PackedModel,
    seq_len: int,
    dtype: torch.dtype,
    attention: str = "auto",
    forward_tokens: int | None = 0,
    weight_gradients: bool = True,
    agree: bool = False,
    images: ImageSetup | None = None,
    tolerated_len: int | None = None,
) -> PrepareResult:
    """Make the model safe for packs, in place, or raise `PackingError`. It is left in training mode.

    Args:
        seq_len: The length of the longest document.
        dtype: The precision that the model will compute in.
        attention: `model.attention`.
        forward_tokens: The most tokens in one pass, where that is more than `seq_len`. None if it is not known.
        weight_gradients: Whether the check computes them. That is slower, and DDP and FSDP need it.
        agree: Whether all ranks are calling this, and must take each decision together.
        images: The processor's setup, if the data has images.
        tolerated_len: Documents may be longer than `seq_len`, up to this. The model's masks are read at that length.
    """
    model = base_of(packed.model)
    # Undo what an earlier call has chosen.
    vars(model).pop("packing_vision", None)
    stop_regrouping(model)
    drop_hub_kernels(model)

    with naming_failures(model), noise_in_zero_weights(packed):
        kernel_warnings = drop_failing_kernels(packed, seq_len, dtype, agree)
        findings = probe(
            packed, tolerated_len or seq_len, dtype, math.inf if forward_tokens is None else forward_tokens
        )
        # Only now: the check's packs read the embedding's weight. With trained token rows under FSDP, that can be
        # read only once a pass has gathered it.
        check = IsolationCheck(packed, dtype, seq_len, forward_tokens or 0)
        search = IsolationSearch(check, findings, agree=agree, weight_gradients=weight_gradients)
        backend = search.choose_backend(attention)
        install_isolation(model, findings, backend)
        isolation = search.run()
    packed.train()

    if images:
        if findings.opaque:
            raise PackingError(f"{type(model).__name__} cannot be packed with images, because {findings.opaque}.")
        isolation = prepare_images(check, images, isolation, agree)
    plain_attention = transformers_attention(model, findings)
    if not findings.windows:
        backend = Backend(plain_attention, {"varlen attention": "no layer of this model can take it"})
    warnings = (*kernel_warnings, *search.warnings, *missing_kernel_warnings(model, check.device))
    return PrepareResult(backend, isolation, describe_way(model, findings), warnings, plain_attention)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo transformers' `use_kernels`, which is on by default.

    On a GPU, each `train()` or `eval()` would download kernels from the hub, and fail where it cannot. They would
    replace layers after the isolation check has passed, and `plan` has traced none of them.
    """
    module: Any
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False


@contextmanager
def naming_failures(model: PreTrainedModel) -> Iterator[None]:
    """Turn a refusal by the check, or an error of the model, into a `PackingError` that names the model's class."""
    name = type(base_of(model)).__name__
    try:
        yield
    except IsolationRefused as reason:
        raise PackingError(f"{name} is refused by the isolation check: {reason}.") from None
    except Exception as error:  # a model may raise anything
        if isinstance(error, PackingError) or is_machine_failure(error):
            raise
        raise PackingError(f"{name} does not run on text alone: {type(error).__name__}: {brief(error)}") from error


def describe_way(model: nn.Module, findings: ProbeFindings, counted: bool = True) -> str:
    """Tell the user how documents are kept apart. With `counted`, say how many modules of each class are regrouped."""
    regroupings = regrouped(model)
    on_groups = f"on groups of documents of like length, with at most {MOST_PADDING:.0%} padding"
    if any(regrouping.whole for regrouping in regroupings.values()):
        how = on_groups if findings.limit else "on each length of document by itself"
        return (
            f"the whole decoder runs {how}, because {findings.opaque}. "
            "That takes a pass for each group, about ten to a pack, and its layers are not compiled"
        )

    native = [module for module, regrouping in regroupings.items() if regrouping.native]
    grouped = [module for module, regrouping in regroupings.items() if not regrouping.native]
    parts = []
    if findings.windows:
        parts.append("varlen attention")
    if native:
        parts.append(f"{_list_classes(native, counted)} give the boundaries to their own kernels, with no padding")
    if grouped:
        names = _list_classes(grouped, counted)
        parts.append(f"{names} run {on_groups} and about ten calls to a pack; the rest stays packed")
    return "; ".join(parts) or "no layer mixes tokens"


def _list_classes(modules: list[nn.Module], counted: bool) -> str:
    counts = collections.Counter(type(module).__name__ for module in modules)
    if not counted:
        return ", ".join(counts)
    return ", ".join(f"{count} × {name}" for name, count in counts.items())
