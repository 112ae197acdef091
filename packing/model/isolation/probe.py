"""The probe: what a model asks of attention, where else it mixes tokens, and what it does to its logits.

All is found by watching the model run on a few tokens, which needs no weights. Configs do not say enough: some models
carry their window only in the mask, and others have a `sliding_window` key that they ignore.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from packing.compat.pytree import tree_flatten_with_path
from packing.compat.torch_attention import view_base
from packing.compat.transformers import can_set_attention
from packing.model.attention.backends import AttentionNeeds
from packing.model.attention.varlen import unknown_tensors
from packing.model.batch import filler_batch
from packing.model.devices import autocast
from packing.model.heads.base import LogitMap
from packing.model.isolation.mask_rules import MaskRule, RuleForAnyLength, read_mask_rule
from packing.model.isolation.regroup import MaskRecipe, MaskRecipes, carry_segments, takes_keywords
from packing.model.packed import PackedModel
from packing.model.structure import base_of, layer_list, path_to_layers, using_attention
from packing.model.vision import token_types
from packing.model.weights.reward_model import output_layer_of

_PROBE_ATTENTION = "packing_probe"  # the name in transformers of whichever function is watching
_CACHE_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past"}  # a module has one only if it looks back
_MASK_OPTIONS = ("local_size", "dtype", "allow_is_causal_skip")  # those that hold for a mask of any size
# Outputs of the head, to see what becomes of them. The first is too small for any cap, and the second reaches any.
_HEAD_OUTPUTS = [2.0**-10, 2.0**30, -40.0, -3.0, 0.5, 7.0, 25.0, 90.0]


@dataclass
class ProbeFindings:
    """What is known of how a model mixes tokens. The search for a way to isolate it adds to this."""

    decoder: nn.Module  # the outermost module below the model that takes the ids, or else the model itself
    # The attention modules that varlen kernels can serve, each with its sliding window.
    windows: dict[nn.Module, int | None] = field(default_factory=dict)
    needs: dict[nn.Module, AttentionNeeds] = field(default_factory=dict)  # of every attention module
    mixers: list[nn.Module] = field(default_factory=list)  # the other modules that are known to mix tokens
    masks: dict[nn.Module, MaskRecipes] = field(default_factory=dict)  # those among each module's arguments
    limit: float = math.inf  # the length past which the rotary embedding changes
    by_keyword: bool = True  # the model hands the keyword `segments` on to its attention
    opaque: str | None = None  # why its modules cannot be isolated one by one

    def needs_of(self, modules: list[nn.Module]) -> AttentionNeeds:
        """Return what one back end must offer to serve all these attention modules."""
        all_needs = [self.needs[module] for module in modules]
        return AttentionNeeds(
            head_size=max(needs.head_size for needs in all_needs),
            dropout=any(needs.dropout for needs in all_needs),
            softcap=any(needs.softcap for needs in all_needs),
            sinks=any(needs.sinks for needs in all_needs),
            window=any(needs.window for needs in all_needs),
            heads_per_key=max(needs.heads_per_key for needs in all_needs),
        )

    def drop_from_varlen(self, modules: list[nn.Module]) -> None:
        """Note that varlen kernels will not serve these attention modules after all."""
        self.windows = {module: window for module, window in self.windows.items() if module not in modules}


def probe(packed: PackedModel, seq_len: int, dtype: torch.dtype, forward_tokens: float = 0) -> ProbeFindings:
    """Watch the model run, and return what was seen. `forward_tokens` is the most that one pass will have.

    It also sets `packed.logit_map`, and clears `packed.router_coefficient` if no layer has a router. The model is left
    in training mode, where dropout shows.
    """
    model = base_of(packed.model)
    device = next(packed.parameters()).device
    if not takes_keywords(model):
        carry_segments(model)
    packed.train()
    precision = nullcontext() if device.type == "meta" else autocast(device, dtype)
    with torch.no_grad(), precision:
        findings = _LayerWatcher(packed, device, seq_len).run()
        with using_attention(model, "eager" if findings.opaque else _PROBE_ATTENTION):
            packed.logit_map = _probe_logit_map(packed, device)
            if packed.router_coefficient and not _has_router_logits(packed, findings.decoder, device):
                packed.router_coefficient = 0
    _stop_watching()
    config = model.config.get_text_config()
    _note_attention_temperature(config, findings, max(seq_len, forward_tokens))
    _note_changing_rope(config, findings, seq_len)
    return findings


def _stop_watching() -> None:
    """Take the watching functions out of transformers' tables, where they would keep the model in memory for ever."""
    AttentionInterface.register(_PROBE_ATTENTION, AttentionInterface()["sdpa"])
    AttentionMaskInterface.register(_PROBE_ATTENTION, AttentionMaskInterface()["eager"])


class _LayerWatcher:
    """Stands in for transformers' attention and mask functions, and notes what each module is given."""

    def __init__(self, packed: PackedModel, device: torch.device, seq_len: int) -> None:
        self.packed = packed
        self.model = base_of(packed.model)
        self.device = device
        self.seq_len = seq_len
        self.findings = ProbeFindings(decoder=self.model)
        self.called: set[nn.Module] = set()
        self.always_got_segments = True
        self.mask_stand_ins: list[tuple[Tensor, MaskRecipe]] = []

    def run(self) -> ProbeFindings:
        """Run the model on two tokens. This watcher's functions stay registered, for the probe's later passes."""
        AttentionInterface.register(_PROBE_ATTENTION, self._attend)
        AttentionMaskInterface.register(_PROBE_ATTENTION, self._make_mask)
        model = self.model
        layers = layer_list(model)
        around_layers = path_to_layers(model)
        uses_interface = can_set_attention(model)
        inputs = _text_inputs(2, self.device)
        if uses_interface:
            inputs["segments"] = filler_batch(_device_with_values(self.device)).segments
        with ExitStack() as hooks, using_attention(model, _PROBE_ATTENTION):
            for module in [*around_layers, *layers.modules()]:
                hooks.enter_context(module.register_forward_pre_hook(self._note_call, with_kwargs=True))
            self.packed(**inputs)

        findings = self.findings
        findings.decoder = next((module for module in around_layers[1:] if module in self.called), model)
        findings.by_keyword = self.always_got_segments
        if not uses_interface:
            findings.opaque = "its attention does not go through transformers' attention interface"
        mixers = [module for layer in layers for module in self._find_mixers(layer)]
        findings.mixers = list(dict.fromkeys(mixers))
        return findings

    def _make_mask(
        self, batch_size: int, q_length: int, kv_length: int, mask_function: MaskRule, **options: Any
    ) -> Tensor:
        """Return a stand-in for a mask, by which its recipe is found again wherever the model passes it."""
        recipe = {name: value for name, value in options.items() if name in _MASK_OPTIONS}
        recipe["mask_function"] = RuleForAnyLength(mask_function)
        stand_in = torch.zeros(batch_size, 1, q_length, kv_length, device=self.device)
        self.mask_stand_ins.append((stand_in, recipe))
        return stand_in

    def _recipe_of(self, value: object) -> MaskRecipe | None:
        """Return the recipe if `value` is a stand-in for a mask, as it was made."""
        if not isinstance(value, Tensor):
            return None
        base = view_base(value)  # layers that share their keys get a slice that is all of the mask
        for stand_in, recipe in self.mask_stand_ins:
            if stand_in is base and stand_in.shape == value.shape:
                return recipe
        return None

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Note what the module asks of attention, and whether a varlen kernel can do that."""
        recipe = self._recipe_of(args[0] if args else kwargs.pop("attention_mask", None))
        mask = None
        if recipe:
            mask = read_mask_rule(recipe["mask_function"], self.seq_len, _device_with_values(self.device))
        has_a_key_for_each_query = key.shape[2] == query.shape[2]
        if mask and has_a_key_for_each_query and not unknown_tensors(kwargs):
            self.findings.windows[module] = mask.window
        if "segments" not in kwargs:
            self.always_got_segments = False
        self.findings.needs[module] = AttentionNeeds(
            head_size=query.shape[-1],
            dropout=bool(kwargs.get("dropout")),
            softcap=kwargs.get("softcap") is not None,
            sinks=kwargs.get("s_aux") is not None,
            window=mask is not None and mask.window is not None,
            heads_per_key=query.shape[1] // key.shape[1],
        )
        return _zero_attention(query, value)

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.called.add(module)
        leaves_with_paths, _structure = tree_flatten_with_path((args, kwargs))
        recipes = {}
        for path, leaf in leaves_with_paths:
            if recipe := self._recipe_of(leaf):
                recipes[path] = recipe
        self.findings.masks[module] = recipes

    def _find_mixers(self, parent: nn.Module) -> Iterator[nn.Module]:
        """Yield the outermost modules below `parent` that mix tokens where varlen attention has no say."""
        attention_modules = self.findings.needs.keys()
        for module in parent.children():
            if module in self.findings.windows:
                continue
            # A module around attention takes the cache only to pass it on.
            looks_back = (
                module in self.called and _takes_a_cache(module) and attention_modules.isdisjoint(module.modules())
            )
            if module in attention_modules or looks_back:
                yield module
            else:
                yield from self._find_mixers(module)


def _takes_a_cache(module: nn.Module) -> bool:
    return not _CACHE_ARGUMENTS.isdisjoint(inspect.signature(module.forward).parameters)


def _zero_attention(query: Tensor, value: Tensor) -> tuple[Tensor, None]:
    """Return an attention function's result, [1, tokens, heads, value size], with no work done."""
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1]), None


def _text_inputs(tokens: int, device: torch.device) -> dict[str, Any]:
    return {"input_ids": torch.ones(1, tokens, dtype=torch.long, device=device), "use_cache": False}


def _device_with_values(device: torch.device) -> torch.device:
    """Return a device whose tensors have values. `plan` probes a model on the meta device."""
    return torch.device("cpu") if device.type == "meta" else device


def micro_batch_limit(config: PreTrainedConfig) -> float:
    """Return the most tokens in a pass before Llama 4's attention temperature sets in. Other models have no limit."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf


def _note_attention_temperature(config: PreTrainedConfig, findings: ProbeFindings, forward_tokens: float) -> None:
    """Regroup Llama 4's layers without RoPE, whose temperature follows a token's place in the pass.

    That is read from the config, as it is too faint for a check in bfloat16 and begins only in a long pass.
    """
    if forward_tokens > micro_batch_limit(config):
        tuned = [module for module in findings.windows if not getattr(module, "use_rope", False)]
        findings.mixers += tuned
        findings.drop_from_varlen(tuned)


def _note_changing_rope(config: PreTrainedConfig, findings: ProbeFindings, seq_len: int) -> None:
    """Regroup a rotary embedding that changes with the longest position that it is given.

    That is read from the config, as it is too faint for a check in bfloat16 and begins only in a long document.
    """
    findings.limit = min(findings.limit, _fixed_rope_limit(config))
    if seq_len > findings.limit:
        rotary_modules = [module for module in findings.decoder.modules() if hasattr(module, "rope_type")]
        findings.mixers += rotary_modules
        if not rotary_modules and not findings.opaque:
            findings.opaque = "its rotary embedding changes with the length"


def _fixed_rope_limit(config: PreTrainedConfig) -> float:
    """Return the most positions up to which the rotary embedding does not depend on how many there are."""
    limit = math.inf
    settings = getattr(config, "rope_parameters", None) or {}
    settings_by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    for rope in [settings, *settings_by_layer_type]:
        rope_type = rope.get("rope_type", "")
        if rope_type == "longrope" or "short_mscale" in rope:
            original = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
            limit = min(limit, original)
        elif "dynamic" in rope_type:
            limit = min(limit, config.max_position_embeddings)
    return limit


def longest_plain_document(config: PreTrainedConfig) -> float:
    """Return the length beyond which the model would need a slower way of keeping documents apart."""
    chunk_size = getattr(config, "attention_chunk_size", None) or math.inf
    return min(_fixed_rope_limit(config), micro_batch_limit(config), chunk_size)


def _has_router_logits(packed: PackedModel, decoder: nn.Module, device: torch.device) -> bool:
    """Whether any layer has a router. A config may ask for a router's loss where none has, and the model raises."""
    router_counts = []

    def take_router_logits(_module: nn.Module, _args: Any, output: Any) -> None:
        router_logits = getattr(output, "router_logits", None)
        if router_logits is not None:
            router_counts.append(len(router_logits))
            output.router_logits = None  # so that the model computes no loss from them now

    with decoder.register_forward_hook(take_router_logits):
        packed(**_text_inputs(2, device), output_router_logits=True)
    return router_counts != [0]  # a decoder that reports nothing gets the benefit of the doubt


def _probe_logit_map(packed: PackedModel, device: torch.device) -> LogitMap | None:
    """Return the scaling and capping between the head and the logits, or None if the model does something else."""
    head = output_layer_of(base_of(packed.model))
    if head is None:
        return None
    values = torch.tensor(_HEAD_OUTPUTS, device=_device_with_values(device))
    calls_on_all_tokens = []  # for each call of the head, whether it got every token's hidden state

    def substitute_output(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
        on_all_tokens = bool(args) and args[0].shape[:-1] == output.shape[:-1] == (1, len(values))
        calls_on_all_tokens.append(on_all_tokens)
        if not on_all_tokens:
            return output
        return values[:, None].expand(len(values), output.shape[-1])[None].clone()  # one value for each token

    with head.register_forward_hook(substitute_output):
        logits = packed(**_text_inputs(len(values), device)).logits[0].float()
    if calls_on_all_tokens != [True]:
        return None
    scale = (logits[0, 0] / values[0]).item()
    largest_logit = logits[1, 0].item()
    is_capped = largest_logit < 0.5 * scale * values[1]
    logit_map = LogitMap(scale, largest_logit if is_capped else None)
    explains_all = torch.allclose(logit_map(values)[:, None].expand_as(logits), logits, rtol=1e-5)
    return logit_map if explains_all else None


@torch.no_grad()
def looking_ahead(packed: PackedModel, dtype: torch.dtype) -> set[nn.Module]:
    """Return the attention modules in which the first token of an image sees the second."""
    model: PreTrainedModel = base_of(packed.model)
    device = next(packed.parameters()).device
    modules = set()

    def read_mask(module: nn.Module, query: Tensor, _key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attention_mask")
        if mask is not None and not mask[0, 0, 0, 1]:  # an eager mask is 0 where a key is seen
            modules.add(module)
        return _zero_attention(query, value)

    AttentionInterface.register(_PROBE_ATTENTION, read_mask)
    AttentionMaskInterface.register(_PROBE_ATTENTION, AttentionMaskInterface()["eager"])
    inputs = _text_inputs(2, device)
    inputs |= token_types(model, is_image=torch.ones_like(inputs["input_ids"]))
    with using_attention(model, _PROBE_ATTENTION), autocast(device, dtype):
        packed(**inputs)
    _stop_watching()
    return modules
