"""Choosing the modules and bare parameters that get a LoRA adapter."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from packing.model.structure import match_parameters
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.towers import VISION_PARTS, frozen_towers, vision_modules

_ROUTERS = {"gate", "router", "shared_expert_gate", "wg"}  # what models call them, beside their `experts`


def choose_placement(
    model: PreTrainedModel, adapter: Adapter, whole_weights: Sequence[str], extra_targets: Sequence[str]
) -> dict[str, Any]:
    """The arguments of peft's `LoraConfig` that say where the adapter goes.

    `whole_weights` are the names of the weights that train whole, and so get no adapter. `extra_targets` are modules
    to adapt beside the user's targets.
    """
    adapted_vision = vision_modules_set_to(model, adapter, "lora")
    excluded_pattern = _excluded_pattern(model, adapter, whole_weights)
    candidates = dict(model.named_modules())
    if excluded_pattern:
        candidates = {name: module for name, module in candidates.items() if not re.fullmatch(excluded_pattern, name)}
    if adapted_vision:
        # SigLIP's pooling head is never called, and torch's attention in it reads its layers' weights itself.
        unused = tuple(f"{name}." for name, module in candidates.items() if isinstance(module, nn.MultiheadAttention))
        candidates = {name: module for name, module in candidates.items() if not name.startswith(unused)}

    bare_matrices = [  # such as Gemma 3's projector
        name
        for prefix, module in adapted_vision.items()
        for name, _ in module.named_parameters(prefix, recurse=False)
        if name.endswith("_weight")
    ]
    if adapter.targets or adapter.all_linear:
        vision_linears = [
            name
            for prefix, vision_module in adapted_vision.items()
            for name, module in vision_module.named_modules(prefix=prefix)
            if isinstance(module, nn.Linear) and name in candidates
        ]
        return {
            "target_modules": [*adapter.targets, *extra_targets, *vision_linears] or "all-linear",
            "target_parameters": bare_matrices or None,
            "exclude_modules": excluded_pattern,
        }

    expert_matrices = []
    if adapter.experts:
        expert_matrices = [name for name in stacked_experts(model) if name.rpartition(".")[0] in candidates]
    # Two matrices in one get twice the rank. peft assumes that when it loads the adapter.
    has_fused_matrices = any(name.endswith(".gate_up_proj") for name in expert_matrices)
    fused_patterns = [r".*\.gate_up_proj"] if has_fused_matrices else []
    return {
        "target_modules": _default_target_modules(model, candidates),
        "target_parameters": [*expert_matrices, *bare_matrices] or None,
        "exclude_modules": excluded_pattern,
        "rank_pattern": dict.fromkeys(fused_patterns, 2 * adapter.rank),
        "alpha_pattern": dict.fromkeys(fused_patterns, 2 * adapter.effective_alpha),
    }


def name_default_targets(model: PreTrainedModel, adapter: Adapter) -> tuple[str, ...]:
    """Return the `targets` that put the adapter exactly where the default does, or none if no list of names would."""
    if stacked_experts(model) or vision_modules_set_to(model, adapter, "lora"):
        return ()
    whole_weights = match_parameters(model, adapter.modules_to_save, "model.lora.modules_to_save")
    modules = choose_placement(model, adapter, whole_weights, extra_targets=())["target_modules"]
    names = tuple(dict.fromkeys(module.rpartition(".")[2] for module in modules))
    excluded = _excluded_pattern(model, replace(adapter, targets=names), whole_weights)
    matched = [name for name, _ in model.named_modules() if ends_with_any(name, names)]
    adapted = [name for name in matched if not (excluded and re.fullmatch(excluded, name))]
    return names if adapted == modules else ()


def _excluded_pattern(model: PreTrainedModel, adapter: Adapter, whole_weights: Sequence[str]) -> str | None:
    """A regular expression for the modules that get no adapter, whatever the targets, and for all below them."""
    excluded = list(frozen_towers(model))
    if vision_modules_set_to(model, adapter, "lora"):  # the vision parts are still frozen here, adapted or not
        audio_towers = [name for name in excluded if "audio" in name]
        excluded = [*audio_towers, *vision_modules_set_to(model, adapter, "frozen")]

    if not adapter.targets:
        for name, module in model.named_modules():
            # Mamba's mixers read these weights and never call their modules, so an adapter there would do nothing.
            if hasattr(module, "A_log") and hasattr(module, "D"):
                excluded += [f"{name}.out_proj", f"{name}.dt_proj"]

    unadapted_weights = [*whole_weights, *match_parameters(model, adapter.spared, "model.freeze")]
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in unadapted_weights):
        # Excluding a module that has children would exclude those too.
        if not next(model.get_submodule(owner).children(), None):
            excluded.append(owner)

    if not excluded:
        return None
    alternatives = "|".join(re.escape(name) for name in excluded)
    return f"({alternatives})([.].*)?"


def _default_target_modules(model: PreTrainedModel, candidates: dict[str, nn.Module]) -> list[str]:
    """Every linear layer but the head and the routers."""
    mixtures = [f"{name}." for name, module in model.named_modules() if "experts" in dict(module.named_children())]

    def is_in_router(name: str) -> bool:
        children = (name.removeprefix(prefix).partition(".")[0] for prefix in mixtures if name.startswith(prefix))
        return any(child in _ROUTERS for child in children)

    head = model.get_output_embeddings()
    return [
        name
        for name, module in candidates.items()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_in_router(name)
    ]


def vision_modules_set_to(model: PreTrainedModel, adapter: Adapter, training: str) -> dict[str, nn.Module]:
    """The modules of the vision parts whose setting is `training` ("frozen", "lora" or "full"), by name."""
    modules: dict[str, nn.Module] = {}
    for part in VISION_PARTS:
        if getattr(adapter, part) == training:
            modules |= vision_modules(model, part)
    return modules


def stacked_experts(model: nn.Module) -> list[str]:
    """The names of the weights [experts, rows, columns] that hold one matrix for each expert."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name.split(".")]


def ends_with_any(module_name: str, endings: Iterable[str]) -> bool:
    """Whether a module's name ends with one of `endings`, in whole dotted parts. That is how peft matches targets."""
    return any(f".{module_name}".endswith(f".{ending}") for ending in endings)


def unmatched_targets(model: PreTrainedModel, adapter: Adapter) -> list[str]:
    """The user's targets that put an adapter on nothing, which peft passes over in silence."""
    adapted = [name for name, module in model.named_modules() if hasattr(module, "base_layer")]
    module_targets = model.peft_config["default"].target_modules  # peft has taken out those that mean stacked experts
    return [
        target
        for target in adapter.targets
        if target in module_targets and not any(ends_with_any(name, [target]) for name in adapted)
    ]
