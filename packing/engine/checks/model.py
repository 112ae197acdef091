"""The checks that a model passes before it trains: that packing, and sharing prefixes, leave its maths alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing.engine.distributed.layout import ParallelLayout
from packing.engine.settings import AUTO, EngineSettings
from packing.model.attention.backends import why_trees_fail
from packing.model.isolation.check import IsolationCheck, check_sequence_parallel
from packing.model.isolation.prepare import PrepareResult, prepare
from packing.model.isolation.sharing import (
    DROPOUT_REASON,
    inexact_sharing_error,
    why_not_shared,
    why_sharing_saves_nothing,
)
from packing.model.packed import PackedModel


@dataclass(frozen=True)
class CheckedModel:
    prepared: PrepareResult  # the attention back end, and how documents are kept apart
    shares_prefixes: bool = False
    why_not_shared: str | None = None  # if sharing was wanted, and is off


def check_model(
    packed: PackedModel, settings: EngineSettings, layout: ParallelLayout, dtype: torch.dtype
) -> CheckedModel:
    """Make the model safe for packs, in place, and decide whether it shares prefixes. Every rank calls it."""
    if settings.trains:
        return _check_model(packed, settings, layout, dtype)
    with packed.model.get_input_embeddings().register_forward_hook(_start_gradient):
        return _check_model(packed, settings, layout, dtype)


def _start_gradient(_embedding: nn.Module, _args: Any, output: Tensor) -> Tensor:
    """Give the checks' backward passes somewhere to end, in a model whose weights are all frozen."""
    return output.requires_grad_().clone() if torch.is_grad_enabled() else output


def _check_model(
    packed: PackedModel, settings: EngineSettings, layout: ParallelLayout, dtype: torch.dtype
) -> CheckedModel:
    has_other_ranks = layout.ranks > 1
    needs_weight_gradients = has_other_ranks or settings.sharded
    prepared = prepare(
        packed,
        settings.seq_len,
        dtype,
        attention=settings.attention,
        forward_tokens=settings.most_pass_tokens,
        weight_gradients=needs_weight_gradients,
        agree=has_other_ranks,
        images=settings.images,
        tolerated_len=settings.tolerated_len,
    )
    if layout.sequence_group:
        check_sequence_parallel(packed, dtype, settings.seq_len, layout.sequence_group)
    if not settings.wants_sharing:
        return CheckedModel(prepared)

    reason = settings.why_router_prevents_sharing(packed.router_coefficient)
    if reason is None:
        reason = why_trees_fail(prepared.backend, next(packed.parameters()).device, dtype, has_other_ranks)
    if reason is None:
        check = IsolationCheck(packed, dtype, settings.seq_len)
        reason = why_not_shared(check, prepared.isolation.tolerance, has_other_ranks)
    if reason in (None, DROPOUT_REASON) and settings.share_prefixes == AUTO:  # then dropout is not to blame
        reason = why_sharing_saves_nothing(packed.model) or reason
    if reason and settings.share_prefixes is True:
        raise inexact_sharing_error(reason)
    return CheckedModel(prepared, shares_prefixes=not reason, why_not_shared=reason)
