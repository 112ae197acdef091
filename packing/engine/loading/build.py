"""From the initial weights to the model on its devices: precision, float8 and FSDP's shards."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from packing.engine.distributed.layout import ParallelLayout, fill_shards, named_tensors
from packing.engine.loading.initial_weights import InitialWeights, LazyModel, WholeModel
from packing.engine.settings import EngineSettings
from packing.model.devices import Capability, capability
from packing.model.packed import PackedModel
from packing.model.structure import layers_of
from packing.model.weights.experts.forward import use_grouped_matmuls
from packing.model.weights.matmuls import use_float8
from packing.model.weights.quantized import formats_of, view_quantized_bytes_as
from packing.model.weights.random_weights import RandomWeights
from packing.model.weights.reward_model import score_layer_of
from packing.model.weights.towers import parked_tensors


@dataclass(frozen=True)
class BuiltModel:
    packed: PackedModel  # on its device; sharded under FSDP
    fresh_tokens: list[int]
    untied: bool = False  # as in `Blueprint`


def build(
    lazy_model: LazyModel,
    settings: EngineSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
    downloading: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> BuiltModel:
    """Put the model on this rank's device. Every rank calls it. Whatever may download runs inside `downloading()`."""
    weights = lazy_model.weights
    if not settings.sharded:
        with downloading():
            loaded = lazy_model.take()
        packed = assemble(loaded.model, settings, layout, dtype, capability(device))
        return BuiltModel(packed.to(device), loaded.fresh_tokens, loaded.untied)

    with downloading():
        random = weights.random_layers()
        on_first_rank = lazy_model.take() if layout.rank == 0 and not random else None
    if random:
        return _shard_random_layers(weights, random, settings, layout, device, dtype)
    return _shard_from_first_rank(weights, on_first_rank, settings, layout, device, dtype)


def assemble(
    model: Any, settings: EngineSettings, layout: ParallelLayout, dtype: torch.dtype, gpu: Capability
) -> PackedModel:
    """Apply, in place and in this order: precision, the experts' grouped matmuls, float8, sharding."""
    if not settings.trains:
        model.requires_grad_(False)
    set_precision(model, dtype, lightest=not settings.trains)
    if settings.float8:
        use_float8(layers_of(model), dtype, gpu)
    packed = PackedModel(model)
    if settings.sharded:
        view_quantized_bytes_as(model, dtype)
        layout.shard(packed, dtype)
    return packed


def set_precision(model: Any, dtype: torch.dtype, lightest: bool = False) -> None:
    """Make the weights float32, which is how they are saved.

    Under an adapter, or with `lightest`, the frozen weights are in the compute precision `dtype` instead.
    """
    frozen_dtype = dtype if hasattr(model, "peft_config") or lightest else torch.float32
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen_dtype)
    use_grouped_matmuls(model, dtype)


def _shard_from_first_rank(
    weights: InitialWeights,
    loaded: WholeModel | None,
    settings: EngineSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
) -> BuiltModel:
    """Only the first rank has `loaded`. It sends the others their shards, a tensor at a time."""
    structure: list[Any] = [None, None, None]
    if loaded:
        structure = [loaded.fresh_tokens, formats_of(loaded.model), loaded.untied]
    dist.broadcast_object_list(structure)
    fresh_tokens, formats, untied = structure
    blueprint = replace(weights.blueprint, trained_tokens=tuple(fresh_tokens), quantized=formats, untied=untied)
    skeleton = blueprint.skeleton()
    if loaded:
        view_quantized_bytes_as(loaded.model, dtype)
        if not score_layer_of(skeleton):
            skeleton.generation_config = loaded.model.generation_config
        skeleton.packing_parked = parked_tensors(loaded.model)
    packed = assemble(skeleton, settings, layout, dtype, capability(device))
    shards = named_tensors(skeleton.to_empty(device=device))
    fill_shards(shards, named_tensors(loaded.model) if loaded else None)
    return BuiltModel(packed, fresh_tokens, untied)


def _shard_random_layers(
    weights: InitialWeights,
    random: RandomWeights,
    settings: EngineSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
) -> BuiltModel:
    """The ranks take turns at making a layer, so that none ever holds more than one whole."""
    skeleton = weights.blueprint.skeleton()
    weights.set_stop_tokens(skeleton)
    packed = assemble(skeleton, settings, layout, dtype, capability(device))
    shards = named_tensors(skeleton.to_empty(device=device))
    for first in range(0, len(random.parts), layout.ranks):
        parts = random.parts[first : first + layout.ranks]
        made_here = random.make(first + layout.rank) if layout.rank < len(parts) else None
        for sender, names in enumerate(parts):
            fill_shards({name: shards[name] for name in names}, made_here if sender == layout.rank else None, sender)
        del made_here
    return BuiltModel(packed, list(weights.tokens.new))
