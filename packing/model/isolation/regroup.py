"""Keeping documents apart where varlen attention cannot: a module, or the whole decoder, runs on groups of them.

Such a module needs the boundaries, which its model does not hand to it. So this file also carries them there. The
functions whose first argument is `former` replace a module's method: see `replace_forward`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionMaskInterface, PreTrainedModel

from packing.compat.pytree import TreePath, tree_flatten_with_path, tree_leaves, tree_unflatten
from packing.compat.transformers import attention_name, has_attention_name, set_attention_name
from packing.core.errors import PackingError
from packing.model.attention.varlen import NO_BOUNDARIES, VARLEN_ATTENTION, BoundaryCarrier
from packing.model.batch import Segments
from packing.model.isolation.groups import DocumentGroups, laid_out_as_joined
from packing.model.isolation.trees.branches import has_shared_tokens
from packing.model.isolation.trees.paths import run_on_paths
from packing.model.isolation.trees.scans import following_the_tree, may_pass_state
from packing.model.structure import layer_list
from packing.model.vision import add_images
from packing.model.weights.subclassing import replace_forward

MaskRecipe = dict[str, Any]  # the arguments from which transformers makes a mask, less the sizes
MaskRecipes = dict[TreePath, MaskRecipe]  # by each mask's place in a module's `(args, kwargs)`
_Method = Callable[..., Any]

_OPTIONAL_KEYWORDS = ("position_ids", "use_cache", "num_items_in_batch")  # left out for a model that lacks them
_MEDIA_PREFIXES = ("pixel_values", "input_features")


@dataclass
class Regrouping:
    """How one module runs on groups of documents. It is set on the module as `packing_regrouping`."""

    carrier: BoundaryCarrier
    attention: str  # transformers' own, for any attention inside the module
    masks: MaskRecipes = field(default_factory=dict)
    limit: float = math.inf  # a longer document is never padded, as the rotary embedding changes past this length
    attends: bool = False  # the module holds attention
    native: bool = False  # its kernels take the boundaries, so it needs no groups
    whole: bool = False  # it is the whole decoder
    rare_weights: tuple[str, ...] = ()  # the names of its weights that only long documents use
    passes_state: bool = False  # it scans a shared prefix once. Otherwise it sees each path of a prefix tree whole.

    @property
    def why_not_shared(self) -> str | None:
        """What about this module rules out shared prefixes, if anything does."""
        if self.whole:
            return "its whole decoder must see each document whole"
        if self.limit < math.inf:
            return f"its rotary embedding changes in documents of over {self.limit:,} tokens, for their prefixes too"
        return None


def carry_segments(model: PreTrainedModel) -> BoundaryCarrier:
    """Make the boundaries reach every module from now on, whatever keywords the model passes on."""
    if not hasattr(model, "packing_carrier"):
        model.packing_carrier = BoundaryCarrier(model.config.get_text_config())
        replace_forward(model, _model_forward)
        for layer in dict.fromkeys(layer_list(model)):  # a model may list one layer several times
            layer.packing_carrier = model.packing_carrier
            replace_forward(layer, _layer_forward)
            replace_forward(layer, _layer_call, "__call__")
    return model.packing_carrier


@contextmanager
def carrying(carrier: BoundaryCarrier, segments: Segments | None) -> Iterator[None]:
    """Put these boundaries in the carrier for the length of a `with` block."""
    before = carrier.segments
    carrier.segments = segments
    try:
        yield
    finally:
        carrier.segments = before


def _model_forward(former: _Method, model: Any, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
    """Take the boundaries out of the keywords, and carry them for the length of the pass."""
    if segments:
        for name, value in kwargs.items():
            if name.startswith(_MEDIA_PREFIXES) and value is not None:
                raise PackingError(
                    f"A packed batch cannot be given `{name}`. `Batches` brings the data's images along."
                )
        if kwargs.get("images") or getattr(model, "packing_vision", None):
            segments, kwargs = add_images(model, segments, kwargs)
    elif _looks_packed(kwargs):
        raise PackingError(NO_BOUNDARIES)
    if not takes_keywords(model):
        accepted = inspect.signature(model.forward).parameters
        kwargs = {name: value for name, value in kwargs.items() if name in accepted or name not in _OPTIONAL_KEYWORDS}
    with carrying(model.packing_carrier, segments):
        return former(model, *args, **kwargs)


def _looks_packed(kwargs: dict[str, Any]) -> bool:
    """Whether the positions start again within a row. A pass that generates is not judged."""
    positions = kwargs.get("position_ids")
    if positions is None or kwargs.get("use_cache"):
        return False
    return bool((positions.diff() < 0).any())


def _layer_call(former: _Method, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the boundaries an argument, so that they are kept for a recomputation, which may follow another pass."""
    return former(layer, *args, packing_segments=layer.packing_carrier.segments, **kwargs)


def _layer_forward(former: _Method, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Carry the boundaries that `_layer_call` has passed, for the length of the layer."""
    carrier = layer.packing_carrier
    before = carrier.segments
    carrier.segments = kwargs.pop("packing_segments", before)
    try:  # not `carrying`: after a graph break, the compiler cannot resume inside that
        return former(layer, *args, **kwargs)
    finally:
        carrier.segments = before


def regroup(module: Any, regrouping: Regrouping) -> None:
    """Make the module run on groups of documents from now on."""
    if not hasattr(module, "packing_regrouping"):
        replace_forward(module, _forward_in_groups)
        if hasattr(module, "packing_carrier"):
            # It is a layer or the model itself, whose boundaries must be set before the groups are made.
            replace_forward(module, _model_forward if regrouping.whole else _layer_forward)
    module.packing_regrouping = regrouping


def stop_regrouping(model: nn.Module) -> None:
    """Make every regrouped module of the model run on the pack again."""
    module: Any
    for module in regrouped(model):
        module.packing_regrouping = None


def regrouped(model: nn.Module) -> dict[nn.Module, Regrouping]:
    """Return the modules that run on groups of documents, and how each does."""
    regroupings = {}
    for module in model.modules():
        if regrouping := getattr(module, "packing_regrouping", None):
            regroupings[module] = regrouping
    return regroupings


def why_documents_stay_whole(model: nn.Module) -> str | None:
    """Name the modules that rule out sequence parallelism. None if there are none."""
    names = sorted({type(module).__name__ for module in regrouped(model)})
    if not names:
        return None
    return f"{' and '.join(names)} must see each document whole"


def why_prefixes_stay_apart(model: nn.Module) -> str | None:
    """Say why the way in which the model keeps documents apart rules out shared prefixes. None if it does not."""
    reasons = (regrouping.why_not_shared for regrouping in regrouped(model).values())
    return next(filter(None, reasons), None)


def on_whole_paths(model: nn.Module) -> list[nn.Module]:
    """Return the modules that see each path of a prefix tree whole."""
    return [module for module, regrouping in regrouped(model).items() if not regrouping.passes_state]


def state_passing_candidates(model: nn.Module) -> list[nn.Module]:
    """Return the regrouped modules that seem able to scan a shared prefix once."""
    return [
        module for module, regrouping in regrouped(model).items() if not regrouping.attends and may_pass_state(module)
    ]


@torch.compiler.disable  # the groups differ in number and shape from pack to pack
def _forward_in_groups(former: _Method, module: Any, *args: Any, **kwargs: Any) -> Any:
    regrouping: Regrouping | None = module.packing_regrouping
    if regrouping is None:
        return former(module, *args, **kwargs)
    carrier = regrouping.carrier
    segments = carrier.segments
    if segments is None:
        # That is right within another regrouped module, and once the user has set another attention to generate.
        if not carrier.inside_regrouped and attention_name(carrier.config) == VARLEN_ATTENTION:
            raise PackingError(NO_BOUNDARIES)
        return former(module, *args, **kwargs)

    run_groups = functools.partial(_run_groups, former, module, regrouping)
    if has_shared_tokens(segments):
        if reason := regrouping.why_not_shared:
            raise PackingError(f"This model cannot take a batch with shared prefixes, since {reason}.")
        if regrouping.passes_state:
            with _as_plain_transformers(module, regrouping), following_the_tree(module, segments, regrouping.native):
                return laid_out_as_joined(former(module, *args, **kwargs))
        output = run_on_paths(run_groups, segments, (args, kwargs))
    elif regrouping.native:
        with _as_plain_transformers(module, regrouping):
            output = former(module, *args, **(kwargs | _native_boundaries(segments)))
        if segments.keys:  # the next pass may have a tree
            output = laid_out_as_joined(output)
    else:
        groups = DocumentGroups.of(segments, regrouping.limit)
        if regrouping.whole:
            kwargs.pop("position_ids", None)  # the decoder counts its own positions, which need not begin at 0
            at_least = _most_groups_on_any_rank(module, len(groups.shapes))
            groups = DocumentGroups.of(segments, regrouping.limit, at_least)
        output = run_groups(groups, (args, kwargs))

    _use_weights(module, regrouping.rare_weights, output)
    return output


def always_use_weights(layer: Any, names: tuple[str, ...]) -> None:
    """Give these weights of a layer a gradient in every pass, where the whole decoder runs on groups.

    The layer must do so itself, since FSDP gathers its weights only while it runs.
    """
    if not hasattr(layer, "packing_rare_weights"):
        replace_forward(layer, _forward_using_rare_weights)
    layer.packing_rare_weights = names


def _forward_using_rare_weights(former: _Method, layer: Any, *args: Any, **kwargs: Any) -> Any:
    output = former(layer, *args, **kwargs)
    _use_weights(layer, layer.packing_rare_weights, output)
    return output


def _use_weights(module: nn.Module, names: tuple[str, ...], output: Any) -> None:
    """DDP and FSDP need the same gradients from every rank. An empty sum gives each weight a gradient of zero."""
    if names and torch.is_grad_enabled():
        zero = sum(module.get_parameter(name).flatten()[:0].sum() for name in names)
        tree_leaves(output)[0].add_(zero)


def _run_groups(former: _Method, module: Any, regrouping: Regrouping, groups: DocumentGroups, arguments: Any) -> Any:
    """Run the module on each group, and join its outputs. `arguments` are its `(args, kwargs)` for the pack."""
    outputs = []
    with _as_plain_transformers(module, regrouping):
        for (_rows, width), group_arguments in zip(groups.shapes, groups.split(arguments), strict=True):
            if regrouping.masks:
                group_arguments = _add_masks(group_arguments, regrouping, width)
            args, kwargs = group_arguments
            outputs.append(former(module, *args, **kwargs))
    return groups.join(outputs)


@contextmanager
def _as_plain_transformers(module: nn.Module, regrouping: Regrouping) -> Iterator[None]:
    """Let everything inside the module see no boundaries, and use transformers' own attention."""
    varlen_configs = []
    if not regrouping.whole:  # a whole decoder has its own attention all the time
        for inner in module.modules():
            config = getattr(inner, "config", None)
            if has_attention_name(config) and attention_name(config) == VARLEN_ATTENTION:
                varlen_configs.append(config)
    for config in varlen_configs:
        set_attention_name(config, regrouping.attention)
    regrouping.carrier.inside_regrouped = True
    try:
        with carrying(regrouping.carrier, None):
            yield
    finally:
        regrouping.carrier.inside_regrouped = False
        for config in varlen_configs:
            set_attention_name(config, VARLEN_ATTENTION)


def _add_masks(arguments: Any, regrouping: Regrouping, width: int) -> Any:
    """Give a group's `(args, kwargs)` the masks that transformers would make for rows of this width."""
    leaves_with_paths, structure = tree_flatten_with_path(arguments)
    states = next(leaf for _path, leaf in leaves_with_paths if isinstance(leaf, Tensor))  # [rows, width, hidden]
    make_mask = AttentionMaskInterface()["sdpa" if regrouping.attention == "sdpa" else "eager"]
    sizes = {"batch_size": 1, "q_length": width, "kv_length": width, "device": states.device}
    leaves = []
    for path, leaf in leaves_with_paths:
        if path in regrouping.masks:
            mask = make_mask(**(regrouping.masks[path] | sizes))  # None where SDPA's own causal rule will do
            leaves.append(None if mask is None else mask.expand(len(states), -1, -1, -1))
        else:
            leaves.append(leaf)
    return tree_unflatten(leaves, structure)


def _native_boundaries(segments: Segments) -> dict[str, Tensor]:
    """Return the boundaries as transformers passes them to causal-conv1d, mamba-ssm and fla. All layers share them."""
    if "native" not in segments.groups:
        bounds = segments.cu_seqlens
        places = torch.arange(int(segments.host_cu_seqlens[-1]), dtype=bounds.dtype, device=bounds.device)
        segment_numbers = torch.searchsorted(bounds, places, right=True, out_int32=True) - 1
        segments.groups["native"] = {"seq_idx": segment_numbers[None], "cu_seq_lens_q": bounds}
    return segments.groups["native"]


def takes_keywords(module: nn.Module) -> bool:
    """Whether the module's forward has `**kwargs`."""
    parameters = inspect.signature(module.forward).parameters.values()
    return any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters)


def _most_groups_on_any_rank(decoder: nn.Module, count: int) -> int:
    """Return how many groups this rank must run. FSDP gathers each layer once for every group, so all run as many."""
    is_sharded = any(hasattr(layer, "unshard") for layer in layer_list(decoder))
    if not is_sharded:
        return count
    most = torch.tensor(count, device=next(decoder.parameters()).device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
