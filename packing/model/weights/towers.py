"""A multimodal model's encoders and projectors. Those that the data does not need stay frozen, and on the host."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.core.errors import PackingError
from packing.model.structure import is_multimodal, layer_list, path_to_layers

VISION_PARTS = ("vision_tower", "projector")  # as the config calls them


def towers_of(model: Any) -> dict[str, nn.Module]:
    """By name, the modules with weights that lie beside the decoder and the head."""
    if not is_multimodal(model.config):
        return {}
    path, names = path_to_layers(model), {each: name for name, each in model.named_modules()}
    of_text = {model.get_input_embeddings(), model.get_output_embeddings(), layer_list(model)}
    outer = [each for each in path if type(getattr(each, "config", None)) is type(model.config)]
    beside = [child for owner in outer for child in owner.children() if of_text.isdisjoint(child.modules())]
    return {names[each]: each for each in beside if next(each.parameters(), None) is not None}


def frozen_towers(model: Any) -> dict[str, nn.Module]:
    return {name: e for name, e in towers_of(model).items() if not any(p.requires_grad for p in e.parameters())}


def vision_modules(model: Any, part: str) -> dict[str, nn.Module]:
    """Those of the "vision_tower" or of the "projector", by name. Qwen has its projectors inside its tower."""
    found: dict[str, nn.Module] = {}
    for name, tower in (each for each in towers_of(model).items() if "audio" not in each[0]):
        inner = {f"{name}.{key}": each for key, each in tower.named_children()}
        if any("merger" in key for key in inner):
            found |= {key: each for key, each in inner.items() if ("merger" in key) == (part == "projector")}
        elif isinstance(tower, PreTrainedModel) != (part == "projector"):
            found[name] = tower
    return found


def vision_trains(model: Any) -> bool:
    modules = (module for part in VISION_PARTS for module in vision_modules(model, part).values())
    return any(each.requires_grad for module in modules for each in module.parameters())


def park_towers(model: Any, towers: dict[str, nn.Module]) -> None:
    """Take them out of the model, so that no device, shard or optimizer gets them. Checkpoints still do."""
    model.packing_parked = {}
    for name, tower in towers.items():
        # Some look up the ids that stand for an image or a sound in every input.
        if isinstance(tower, PreTrainedModel) or not any(isinstance(each, nn.Embedding) for each in tower.children()):
            model.packing_parked |= tower.state_dict(prefix=f"{name}.")
            model.set_submodule(name, _Parked())


def parked_tensors(model: nn.Module) -> dict[str, Tensor]:
    return getattr(model, "packing_parked", {})


class _Parked(nn.Module):
    def forward(self, *_: Any, **__: Any) -> None:
        raise PackingError("The model runs one of its towers even on text, which is unsupported.")
