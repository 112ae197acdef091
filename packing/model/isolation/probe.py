"""What a model asks of attention, where else it mixes tokens, and what it does to its logits. It needs no weights.

All is found by watching the model run. Configs do not say enough: some models carry their window only in the mask,
and others have a `sliding_window` key that they ignore.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten_with_path
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from packing.model.attention.backends import Needs, autocast
from packing.model.attention.varlen import unknown_tensors
from packing.model.heads.cross_entropy import LogitMap
from packing.model.isolation.check import Unfit
from packing.model.isolation.regroup import Masks, carry_segments, takes_keywords
from packing.model.packed import PackedModel, filler_batch
from packing.model.structure import base_of, layer_list, path_to_layers, using_attention
from packing.model.vision import token_types

_NAME = "packing_probe"
_CACHES = {"cache", "cache_params", "past_key_values", "layer_past"}  # a module needs one only if it looks back


@dataclass
class Findings:
    decoder: nn.Module  # the outermost module that takes the ids, but for the model itself if there is another
    windows: dict[nn.Module, int | None] = field(default_factory=dict)  # the attention that varlen kernels can do
    needs: dict[nn.Module, Needs] = field(default_factory=dict)  # of every attention module
    mixers: list[nn.Module] = field(default_factory=list)  # the other modules that are known to mix tokens
    masks: dict[nn.Module, Masks] = field(default_factory=dict)
    limit: float = math.inf  # the length past which the rotary embedding changes
    by_keyword: bool = True  # whether the model hands a keyword on to its attention
    opaque: str | None = None  # why its layers cannot be told apart

    def needs_of(self, modules: list[nn.Module]) -> Needs:
        return Needs(*map(max, zip(*(astuple(self.needs[each]) for each in modules), strict=True)))


def probe(packed: PackedModel, seq_len: int, dtype: torch.dtype, forward_tokens: float = 0) -> Findings:
    """Also sets the logit map. It leaves the model in training mode, where dropout shows."""
    model, device = base_of(packed.model), next(packed.parameters()).device
    if not takes_keywords(model):
        carry_segments(model)
    packed.train()
    with torch.no_grad(), nullcontext() if device.type == "meta" else autocast(device, dtype):
        found = _probe_layers(model, packed, device, seq_len)
        with using_attention(model, "eager" if found.opaque else _NAME):
            packed.logit_map = _probe_logit_map(model, packed, device)
            if packed.router_coefficient and not _has_router_logits(packed, found.decoder, device):
                packed.router_coefficient = 0
    _add_what_length_changes(model, found, seq_len, max(seq_len, forward_tokens))
    return found


@torch.no_grad()
def looking_ahead(packed: PackedModel, dtype: torch.dtype) -> set[nn.Module]:
    """The attention modules in which the first token of an image sees the second."""
    model, device, found = base_of(packed.model), next(packed.parameters()).device, set[nn.Module]()
    ids = torch.ones(1, 2, dtype=torch.long, device=device)

    def attention(module: nn.Module, query: Tensor, _key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attention_mask")
        if mask is not None and not mask[0, 0, 0, 1]:
            found.add(module)
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1]), None

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, eager_mask)
    with using_attention(model, _NAME), autocast(device, dtype):
        packed(input_ids=ids, use_cache=False, **token_types(model, ids))
    return found


def micro_batch_limit(config: Any) -> float:
    """The most tokens in a pass before Llama 4's attention temperature, which follows a token's place, sets in."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf


def _add_what_length_changes(model: Any, found: Findings, seq_len: int, forward_tokens: float) -> None:
    """These are too faint for a check in bfloat16, or begin only at a document's full length."""
    config = model.config.get_text_config()
    if forward_tokens > micro_batch_limit(config):
        tuned = [each for each in found.windows if not getattr(each, "use_rope", False)]
        found.mixers += tuned
        found.windows = {each: window for each, window in found.windows.items() if each not in tuned}
    for rope in _rope_settings(config):
        kind = rope.get("rope_type", "")
        if kind == "longrope" or "short_mscale" in rope:
            limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
            found.limit = min(found.limit, limit)
        elif "dynamic" in kind:
            found.limit = min(found.limit, config.max_position_embeddings)
    if seq_len > found.limit:
        rotary = [each for each in found.decoder.modules() if hasattr(each, "rope_type")]
        found.mixers += rotary
        found.opaque = found.opaque or (None if rotary else "its rotary embedding changes with the length")


def _rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    yield settings
    yield from (each for each in settings.values() if isinstance(each, dict))  # one for each kind of layer


def _probe_layers(model: Any, forward: Callable[..., Any], device: torch.device, seq_len: int) -> Findings:
    found, called, given_keyword = Findings(model), set[nn.Module](), list[bool]()
    made: list[tuple[Tensor, dict[str, Any]]] = []  # each stand-in for a mask, and what it was to be made from

    def mask(batch_size: int, q_length: int, kv_length: int, mask_function: Any, **options: Any) -> Tensor:
        options = {key: each for key, each in options.items() if key in ("local_size", "dtype", "allow_is_causal_skip")}
        stand_in = torch.zeros(batch_size, 1, q_length, kv_length, device=device)
        made.append((stand_in, options | {"mask_function": _AtAnyLength(mask_function)}))
        return stand_in

    def recipe_of(value: Any) -> dict[str, Any] | None:
        """Layers that share their keys get a slice that is all of the mask."""
        if not isinstance(value, Tensor):
            return None
        owner = value if value._base is None else value._base
        return next((recipe for each, recipe in made if each is owner and each.shape == value.shape), None)

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        recipe = recipe_of(args[0] if args else kwargs.pop("attention_mask", None))
        window = _window(recipe["mask_function"], seq_len, _with_values(device)) if recipe else 0
        if window != 0 and not unknown_tensors(kwargs) and key.shape[2] == query.shape[2]:
            found.windows[module] = window
        given_keyword.append("segments" in kwargs)
        softcap, sinks = (kwargs.get(name) is not None for name in ("softcap", "s_aux"))
        heads_per_key, dropout = query.shape[1] // key.shape[1], bool(kwargs.get("dropout"))
        found.needs[module] = Needs(query.shape[-1], dropout, softcap, sinks, bool(window), heads_per_key)
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1]), None

    def watch(module: nn.Module, args: Any, kwargs: Any) -> None:
        called.add(module)
        leaves = tree_flatten_with_path((args, kwargs))[0]
        found.masks[module] = {path: recipe for path, each in leaves if (recipe := recipe_of(each))}

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, mask)
    possible, layers = model._can_set_attn_implementation(), layer_list(model)
    keyword = {"segments": filler_batch(_with_values(device)).segments} if possible else {}
    with ExitStack() as stack:
        for module in [*path_to_layers(model), *layers.modules()]:
            stack.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        stack.enter_context(using_attention(model, _NAME))
        forward(input_ids=torch.ones(1, 2, dtype=torch.long, device=device), use_cache=False, **keyword)
    found.decoder = next((each for each in path_to_layers(model)[1:] if each in called), model)
    found.by_keyword = all(given_keyword)
    found.opaque = None if possible else "its attention does not go through transformers' attention interface"

    def mixers_in(owner: nn.Module) -> Iterator[nn.Module]:
        for module in (each for each in owner.children() if each not in found.windows):
            looks_back = module in called and _CACHES & inspect.signature(module.forward).parameters.keys()
            if module in found.needs or (looks_back and found.needs.keys().isdisjoint(module.modules())):
                yield module
            else:
                yield from mixers_in(module)

    found.mixers = list(dict.fromkeys(each for layer in layers for each in mixers_in(layer)))
    return found


@dataclass(frozen=True)
class _AtAnyLength:
    """A mask's rule may look each token up in a table as long as the probe, to tell text from images."""

    rule: Callable[..., Tensor]

    def __call__(self, *indices: Tensor) -> Tensor:
        with _LastEntryRepeats():
            return self.rule(*indices)


class _LastEntryRepeats(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and not args[0].is_meta:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(each, Tensor) and each.dtype == torch.long for each in indices):
                args = (table, tuple(each.clamp_max(size - 1) for each, size in zip(indices, table.shape)))  # noqa: B905
        elif function is Tensor.__getitem__:  # with no values, the rule is read as that of plain text
            return torch.full((), -1 if args[0].dtype != torch.bool else 0, dtype=args[0].dtype)
        return function(*args, **kwargs or {})


def _with_values(device: torch.device) -> torch.device:
    """`plan` probes a model that has no weights."""
    return torch.device("cpu") if device.type == "meta" else device


def _window(rule: Callable[..., Tensor], seq_len: int, device: torch.device) -> int | None:
    """Read a mask's rule at full length, which no short pass could show. None: causal. 0: no sliding window either."""
    keys = torch.arange(seq_len, device=device)
    zero = keys.new_zeros(())
    spread = torch.linspace(0, seq_len - 1, 7, device=device).round().long()
    queries = torch.cat([(spread - 1).clamp_min(0), spread])[:, None]  # a chunk's last token sees a whole window
    seen = rule(zero, zero, queries, keys).expand(len(queries), seq_len)
    window = int(seen[-1].sum())
    if (seen & (keys > queries)).any():
        raise Unfit("its attention is not causal: tokens see later tokens")
    if not torch.equal(seen, (keys <= queries) & (queries - keys < window)):
        return 0
    return window if window < seq_len else None


def _has_router_logits(forward: Callable[..., Any], decoder: nn.Module, device: torch.device) -> bool:
    """A config may ask for a router's loss where no layer has a router. Its model would then raise."""
    counts = []

    def take(_module: nn.Module, _args: Any, output: Any) -> None:
        if (logits := getattr(output, "router_logits", None)) is not None:
            counts.append(len(logits))
            output.router_logits = None

    with decoder.register_forward_hook(take):
        forward(input_ids=torch.ones(1, 2, dtype=torch.long, device=device), use_cache=False, output_router_logits=True)
    return counts != [0]


def _probe_logit_map(model: Any, forward: Callable[..., Any], device: torch.device) -> LogitMap | None:
    """The scaling and capping between the head and the logits, or None if it is something else."""
    head = model.get_output_embeddings()
    if head is None:
        return None
    values = torch.tensor([2.0**-10, 2.0**30, -40.0, -3.0, 0.5, 7.0, 25.0, 90.0], device=_with_values(device))
    fitting = []

    def substitute(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
        fitting.append(bool(args) and args[0].shape[:-1] == output.shape[:-1] == (1, len(values)))
        return values[:, None].expand(len(values), output.shape[-1])[None].clone() if fitting[-1] else output

    ids = torch.ones(1, len(values), dtype=torch.long, device=device)
    with head.register_forward_hook(substitute):
        logits = forward(input_ids=ids, use_cache=False).logits[0].float()
    if fitting != [True]:
        return None
    scale, top = (logits[0, 0] / values[0]).item(), logits[1, 0].item()
    logit_map = LogitMap(scale, top if top < 0.5 * scale * values[1] else None)
    return logit_map if torch.allclose(logit_map(values)[:, None].expand_as(logits), logits, rtol=1e-5) else None
