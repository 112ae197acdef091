"""Keeping documents apart where varlen attention cannot: a module, or the whole decoder, runs on groups of them."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_unflatten
from transformers.masking_utils import eager_mask, sdpa_mask

from packing.core.errors import PackingError
from packing.model.attention.varlen import NAME, NO_BOUNDARIES, Carrier
from packing.model.isolation.groups import Groups
from packing.model.packed import Segments
from packing.model.structure import layer_list
from packing.model.vision import with_images
from packing.model.weights.matmuls import replace_forward

Masks = dict[Any, dict[str, Any]]  # by its place among a module's arguments: what transformers made a mask from
_OPTIONAL = ("position_ids", "use_cache", "num_items_in_batch")
_MEDIA = ("pixel_values", "input_features")


@dataclass
class Regrouping:
    """Set on a module as `packing_regrouping`."""

    carrier: Carrier
    attention: str  # transformers' own, for any attention inside the module
    masks: Masks = field(default_factory=dict)
    limit: float = math.inf  # the length past which its rotary embedding changes
    attends: bool = False  # it holds attention
    native: bool = False  # its kernels take the boundaries, so it needs no groups
    whole: bool = False  # it is the decoder
    rare_weights: tuple[str, ...] = ()  # those that only long documents use


def carry_segments(model: Any) -> Carrier:
    """From now on the boundaries reach every module, whatever keywords the model passes on."""
    if not hasattr(model, "packing_carrier"):
        model.packing_carrier = Carrier(model.config.get_text_config())
        replace_forward(model, _in_model)
        for layer in dict.fromkeys(layer_list(model)):
            layer.packing_carrier = model.packing_carrier
            replace_forward(layer, _in_layer)
            replace_forward(layer, _call_layer, "__call__")
    return model.packing_carrier


@contextmanager
def carrying(carrier: Carrier, segments: Segments | None) -> Iterator[None]:
    before, carrier.segments = carrier.segments, segments
    try:
        yield
    finally:
        carrier.segments = before


def _in_model(former: Any, model: Any, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
    if segments and (media := [key for key, each in kwargs.items() if key.startswith(_MEDIA) and each is not None]):
        raise PackingError(f"A packed batch cannot be given `{media[0]}`. `Batches` brings the data's images along.")
    if segments and (kwargs.get("images") or getattr(model, "packing_vision", None)):
        segments, kwargs = with_images(model, segments, kwargs)
    positions = kwargs.get("position_ids")
    if not segments and positions is not None and not kwargs.get("use_cache") and (positions.diff() < 0).any():
        raise PackingError(NO_BOUNDARIES)
    if not takes_keywords(model):
        known = inspect.signature(model.forward).parameters
        kwargs = {key: each for key, each in kwargs.items() if key in known or key not in _OPTIONAL}
    with carrying(model.packing_carrier, segments):
        return former(model, *args, **kwargs)


def _call_layer(former: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """As an argument, the boundaries are kept for the layer's recomputation, which may follow another pass."""
    return former(layer, *args, packing_segments=layer.packing_carrier.segments, **kwargs)


def _in_layer(former: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    carrier = layer.packing_carrier
    before, carrier.segments = carrier.segments, kwargs.pop("packing_segments", carrier.segments)
    try:  # not `carrying`, which the compiler cannot resume inside
        return former(layer, *args, **kwargs)
    finally:
        carrier.segments = before


def regroup(module: Any, regrouping: Regrouping) -> None:
    if not hasattr(module, "packing_regrouping"):
        replace_forward(module, _in_groups)
        if hasattr(module, "packing_carrier"):  # a layer or the model itself, whose boundaries must be set first
            replace_forward(module, _in_model if regrouping.whole else _in_layer)
    module.packing_regrouping = regrouping


def regrouped(model: nn.Module) -> dict[nn.Module, Regrouping]:
    return {each: way for each in model.modules() if (way := getattr(each, "packing_regrouping", None))}


@torch.compiler.disable  # its groups differ in number and shape from pack to pack
def _in_groups(former: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    way: Regrouping | None = module.packing_regrouping
    if way is None or (segments := way.carrier.segments) is None:
        if way and not way.carrier.inside and way.carrier.config._attn_implementation == NAME:
            raise PackingError(NO_BOUNDARIES)
        return former(module, *args, **kwargs)
    with _inside(module, way):
        if way.native:
            return former(module, *args, **kwargs | native_boundaries(segments))
        groups = Groups.of(segments, way.limit)
        if way.whole:  # it counts its own positions, which need not begin at 0
            kwargs = {key: each for key, each in kwargs.items() if key != "position_ids"}
            groups = Groups.of(segments, way.limit, _most_on_any_rank(module, len(groups.shapes)))
        outputs = []
        for (_, width), arguments in zip(groups.shapes, groups.split((args, kwargs)), strict=True):
            positional, named = _with_masks(arguments, way, width) if way.masks else arguments
            outputs.append(former(module, *positional, **named))
    output = groups.join(outputs)
    if way.rare_weights and torch.is_grad_enabled():  # DDP and FSDP need the same gradients from every rank
        tree_leaves(output)[0].add_(sum(module.get_parameter(each).flatten()[:0].sum() for each in way.rare_weights))
    return output


@contextmanager
def _inside(module: nn.Module, way: Regrouping) -> Iterator[None]:
    configs = [getattr(each, "config", None) for each in (() if way.whole else module.modules())]
    packed: list[Any] = [each for each in configs if getattr(each, "_attn_implementation", None) == NAME]
    for config in packed:
        config._attn_implementation_internal = way.attention
    way.carrier.inside = True
    try:
        with carrying(way.carrier, None):
            yield
    finally:
        way.carrier.inside = False
        for config in packed:
            config._attn_implementation_internal = NAME


def _with_masks(arguments: Any, way: Regrouping, width: int) -> Any:
    """A pack has no masks. Each is made as transformers would have made it for rows of this width."""
    leaves, structure = tree_flatten_with_path(arguments)
    states = next(each for _, each in leaves if isinstance(each, Tensor))
    make: Callable[..., Any] = sdpa_mask if way.attention == "sdpa" else eager_mask
    sizes = {"batch_size": 1, "q_length": width, "kv_length": width, "device": states.device}

    def mask(path: Any) -> Tensor | None:
        made = make(**way.masks[path] | sizes)
        return None if made is None else made.expand(len(states), -1, -1, -1)

    return tree_unflatten([mask(path) if path in way.masks else each for path, each in leaves], structure)


def native_boundaries(segments: Segments) -> dict[str, Tensor]:
    """As transformers passes them to causal-conv1d and mamba-ssm, and to fla."""
    if "native" not in segments.groups:
        bounds = segments.cu_seqlens
        places = torch.arange(int(segments.host_cu_seqlens[-1]), dtype=bounds.dtype, device=bounds.device)
        numbers = torch.searchsorted(bounds, places, right=True, out_int32=True) - 1
        segments.groups["native"] = {"seq_idx": numbers[None], "cu_seq_lens_q": bounds}
    return segments.groups["native"]


def takes_keywords(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


def _most_on_any_rank(decoder: Any, count: int) -> int:
    """FSDP gathers each layer once for every group, so all ranks must run as many."""
    if not any(hasattr(each, "unshard") for each in layer_list(decoder)):
        return count
    most = torch.tensor(count, device=next(decoder.parameters()).device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
