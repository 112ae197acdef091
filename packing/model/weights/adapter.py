"""A LoRA adapter, through peft: what it goes on, and its weights from an earlier run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from packing.core.errors import PackingError, brief
from packing.model.structure import matching
from packing.model.weights.matmuls import replace_forward
from packing.model.weights.quantized import dequantize
from packing.model.weights.towers import VISION_PARTS, frozen_towers, vision_modules

PEFT_PREFIX = "base_model.model."  # of the names in an adapter's file
_KEY = "model.lora.init_from"
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
_PLACEMENT = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "layers_pattern",
)
_ROUTERS = {"gate", "router", "shared_expert_gate", "wg"}


@dataclass(frozen=True)
class Adapter:
    """A run's record has it, so the run keeps its adapter whatever becomes of `init_from` or of the defaults."""

    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: Sequence[str] = ()
    rslora: bool = False
    dora: bool = False
    modules_to_save: Sequence[str] = ()
    spared: Sequence[str] = ()  # model.freeze
    experts: bool = True  # whether the default targets take in stacked experts
    all_linear: bool = False  # the default targets are peft's, as in the first release: routers too
    placement: dict[str, Any] = field(default_factory=dict)  # peft's own keys, from the adapter that it goes on from
    vision_tower: str = "frozen"
    projector: str = "frozen"

    @classmethod
    def of(cls, config: Any, saved: dict[str, Any] | None = None) -> "Adapter | None":
        """`saved`: the `model` of the record of a run that has begun."""
        if not (lora := config.model.lora):
            return None
        if saved is not None:
            return replace(cls.from_record(saved, lora), dropout=lora.dropout)
        experts = not (lora.dropout or lora.dora or config.train.expert_parallel > 1)
        own = (lora.rank, lora.alpha, lora.dropout, lora.targets, lora.rslora, lora.dora, lora.modules_to_save)
        adapter = cls(*own, config.model.freeze, experts, **{key: getattr(config.model, key) for key in VISION_PARTS})
        return adapter._like(lora) if lora.init_from else adapter

    @classmethod
    def from_record(cls, saved: dict[str, Any], lora: Any) -> "Adapter":
        given = saved.get("adapter")
        return cls(**given) if given else cls(lora.rank, lora.alpha, lora.dropout, lora.targets, all_linear=True)

    def _like(self, lora: Any) -> "Adapter":
        earlier = json.loads(_file(lora.init_from, "adapter_config.json").read_bytes())
        if earlier.get("peft_type") != "LORA" or earlier.get("bias", "none") != "none" or earlier.get("lora_bias"):
            raise PackingError(f"{_KEY}: {lora.init_from} is no LoRA adapter, or has biases, which is unsupported.")
        values = {ours: earlier.get(theirs, False) for ours, theirs in _PEFT_NAMES.items()}
        values |= {"modules_to_save": tuple(earlier.get("modules_to_save") or ()), "targets": ()}
        for key, value in values.items():
            if (given := getattr(lora, key)) not in (value, type(lora).model_fields[key].default):
                raise PackingError(f"model.lora.{key}={given} differs from the adapter in {_KEY}. Leave it out.")
        for key in (key for key in VISION_PARTS if getattr(self, key) == "lora"):
            raise PackingError(f"model.{key}=lora cannot move the adapter in {_KEY}, which trains wherever it lies.")
        return replace(self, **values, placement={key: earlier[key] for key in _PLACEMENT if earlier.get(key)})

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


def _file(adapter: str, name: str) -> Path:
    """`adapter` is a folder, a run's folder or a hub id."""
    given = Path(adapter).expanduser()
    if given.exists() or adapter.startswith(("/", ".", "~")) or adapter.count("/") != 1:
        for folder in (given, given / "adapter", given / "model"):
            if (folder / name).is_file():
                return folder / name
        raise PackingError(f"{_KEY}: {adapter} has no {name}. `packing export --adapter` writes one.")
    try:
        return Path(cached_file(adapter, name))
    except Exception as error:  # the hub client raises many kinds
        raise PackingError(
            f"{_KEY}: {adapter} is no folder, and the hub has no {name} for it: {brief(error)}"
        ) from None


def add_adapter(model: Any, lora: Adapter, tokens: Sequence[int] = ()) -> Any:
    """Adds it in place, and returns peft's wrapper. The rows of `tokens` train too.

    Modules that train whole are only unfrozen. peft would keep a second copy of each, and would break a tie.
    """
    try:
        import peft
    except ImportError:
        raise PackingError("model.lora needs peft: install this package with its `lora` extra.") from None
    for name, module in list(model.named_modules()):
        if any(f".{name}".endswith(f".{each}") for each in lora.modules_to_save):
            dequantize(module)
    names = matching(model, lora.modules_to_save, "model.lora.modules_to_save")
    for at, module in _vision(model, lora, "full").items():
        spared = matching(model, lora.spared, "model.freeze")
        names += [name for name, _ in module.named_parameters(at) if name not in spared]
    whole = {id(each): each for each in map(model.get_parameter, names)}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft follows a tie by itself
    ends = {
        name: each for name, each in model.named_modules() if each in (embedding, head) and id(each.weight) not in whole
    }
    targets = lora.targets or (given if isinstance(given := lora.placement.get("target_modules"), list) else ())
    adapted = [name for name in ends if any(f".{name}".endswith(f".{target}") for target in targets)]
    if tokens and adapted and len(layers) == 1:
        adapted = list(ends)
    # peft gives a layer either an adapter or rows that train. An adapter moves each token's row by itself too.
    rows = {name: list(tokens) for name, module in ends.items() if tokens and module in layers and name not in adapted}
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        trainable_token_indices=rows or None,
        task_type="CAUSAL_LM",
        **lora.placement or _placement(model, lora, names, adapted if tokens else []),
    )
    try:
        wrapper = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise PackingError(f"{_KEY if lora.placement else 'model.lora.targets'}: {brief(error)}") from None
    for each in whole.values():
        each.requires_grad_()
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            # peft would cast each input up to the adapter's float32, and autocast would cast it back.
            module.cast_input_dtype_enabled = False
        if isinstance(module, peft.tuners.lora.ParamWrapper):
            replace_forward(module, _with_merged_weights)
    return wrapper


def _vision(model: Any, lora: Adapter, way: str) -> dict[str, nn.Module]:
    parts = (part for part in VISION_PARTS if getattr(lora, part) == way)
    return {name: each for part in parts for name, each in vision_modules(model, part).items()}


def _placement(model: Any, lora: Adapter, whole: list[str], ends: list[str]) -> dict[str, Any]:
    # Mamba's mixers read these weights and never call their modules, so an adapter there would do nothing.
    mixers = [name for name, each in model.named_modules() if hasattr(each, "A_log") and hasattr(each, "D")]
    towers, seeing = [*frozen_towers(model)], _vision(model, lora, "lora")
    if seeing:
        towers = [each for each in towers if "audio" in each] + [*_vision(model, lora, "frozen")]
    excluded = [
        *towers,
        *(f"{name}.{e}_proj" for name in mixers for e in ("out", "dt") if not lora.targets),
    ]
    owners = (name.rpartition(".")[0] for name in [*whole, *matching(model, lora.spared, "model.freeze")])
    excluded += [name for name in dict.fromkeys(owners) if not next(model.get_submodule(name).children(), None)]
    pattern = f"({'|'.join(map(re.escape, excluded))})([.].*)?" if excluded else None
    modules = {name: each for name, each in model.named_modules() if not (pattern and re.fullmatch(pattern, name))}
    # SigLIP's pooling head is never called, and torch's attention in it reads its layers' weights itself.
    unused = tuple(f"{name}." for name, each in modules.items() if isinstance(each, nn.MultiheadAttention))
    modules = {name: each for name, each in modules.items() if not (seeing and name.startswith(unused))}
    # Gemma 3's projector is a bare matrix.
    bare = [name for at, e in seeing.items() for name, own in e.named_parameters(at, False) if name.endswith("_weight")]
    if lora.targets or lora.all_linear:
        inner = (each for at, module in seeing.items() for each in module.named_modules(prefix=at))
        targets = [*lora.targets, *ends, *(name for name, e in inner if isinstance(e, nn.Linear) and name in modules)]
        return {
            "target_modules": targets or "all-linear",
            "target_parameters": bare or None,
            "exclude_modules": pattern,
        }
    mixtures = [f"{name}." for name, each in model.named_modules() if "experts" in dict(each.named_children())]
    linear = [
        name
        for name, each in modules.items()
        if isinstance(each, nn.Linear | Conv1D)
        and each is not model.get_output_embeddings()
        and not any(name.startswith(at) and name[len(at) :].partition(".")[0] in _ROUTERS for at in mixtures)
    ]
    stacked = [name for name in stacked_experts(model) if lora.experts and name.rpartition(".")[0] in modules]
    # Two matrices in one get twice the rank. peft assumes that when it loads the adapter.
    fused = [r".*\.gate_up_proj"] * any(name.endswith(".gate_up_proj") for name in stacked)
    return {
        "target_modules": linear,
        "target_parameters": stacked + bare or None,
        "exclude_modules": pattern,
        "rank_pattern": dict.fromkeys(fused, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(fused, 2 * (lora.alpha or 2 * lora.rank)),
    }


def idle_targets(model: Any, lora: Adapter) -> list[str]:
    """peft passes over those that match nothing. It has taken off its list the names that mean stacked experts."""
    adapted = [f".{name}" for name, each in model.named_modules() if hasattr(each, "base_layer")]
    listed = (each for each in lora.targets if each in model.peft_config["default"].target_modules)
    return [each for each in listed if not any(name.endswith(f".{each}") for name in adapted)]


def stacked_experts(model: nn.Module) -> list[str]:
    """The names of their matrices."""
    return [name for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name.split(".")]


def earlier_tokens(adapter: str, vocab_size: int) -> list[int]:
    """Those whose rows an adapter has trained."""
    rows = json.loads(_file(adapter, "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    tokens = sorted({token for each in (rows.values() if isinstance(rows, dict) else [rows]) for token in each})
    if tokens and tokens[-1] >= vocab_size:
        raise PackingError(
            f"{_KEY}: {adapter} has trained the token {tokens[-1]}, which this run lacks. Give the model.add_tokens, "
            "model.add_plain_tokens and data.chat_template of the run that made it."
        )
    return tokens


@torch.no_grad()
def load_adapter(wrapper: Any, adapter: str) -> None:
    import peft

    model, name = wrapper.get_base_model(), "adapter_model.safetensors"
    try:
        stored: dict[str, Tensor] = load_file(_file(adapter, name))
    except SafetensorError as error:
        raise PackingError(f"{_KEY}: the {name} of {adapter} is damaged: {brief(error)}") from None
    rows = json.loads(_file(adapter, "adapter_config.json").read_bytes()).get("trainable_token_indices")
    own = dict(model.named_parameters(remove_duplicate=False))
    try:
        for key in list(stored):
            plain = key.removeprefix(PEFT_PREFIX)
            if plain in own and own[plain].requires_grad:
                own[plain].copy_(stored.pop(key))
            elif ".token_adapter.trainable_tokens_delta" in key:  # this run may train further rows
                end = plain.partition(".token_adapter")[0]
                layer, theirs = (
                    model.get_submodule(end).token_adapter,
                    rows if isinstance(rows, list) else rows.get(end),
                )
                theirs = theirs or next(iter(rows.values()))
                rows_now = layer.trainable_tokens_delta["default"].detach().clone()
                rows_now[[layer.token_indices["default"].index(each) for each in theirs]] = stored[key].to(rows_now)
                stored[key] = rows_now
        trained = {
            name.replace(".default", ""): each for name, each in wrapper.named_parameters() if "tokens_delta" in name
        }
        result = peft.set_peft_model_state_dict(
            wrapper, {name: e.detach().clone() for name, e in trained.items()} | stored
        )
    except (RuntimeError, AttributeError, KeyError) as error:
        raise PackingError(f"{_KEY}: {adapter} does not fit this model: {brief(error)}") from None
    frozen = [key for key in stored if ".lora_" not in key and "tokens_delta" not in key]
    if unfit := [*result.unexpected_keys, *(key for key in result.missing_keys if ".lora_" in key), *frozen]:
        raise PackingError(f"{_KEY}: {adapter} does not fit this model, as in {unfit[0].removeprefix(PEFT_PREFIX)}.")


def _with_merged_weights(former: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """For experts and routers, peft makes a new class in every pass, which no graph can hold. This is its sum."""
    if not torch.compiler.is_compiling():
        return former(module, *args, **kwargs)
    weights = {}
    while hasattr(module, "parameter_name"):  # one wrapper for each of the module's weights
        weights[module.parameter_name] = module.get_param() + module.get_delta_weight("default")
        module = module.base_layer
    return torch.func.functional_call(module, weights, args, kwargs)
