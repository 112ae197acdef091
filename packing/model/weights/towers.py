"""A multimodal model's towers: the encoders and projectors for images and sound that lie beside its decoder.

Towers that the data does not need stay frozen, and on the host.
"""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.core.errors import PackingError
from packing.model.structure import is_multimodal, layer_list, path_to_layers
from packing.model.weights.reward_model import score_layer_of

VISION_PARTS = ("vision_tower", "projector")  # as the config calls them


def towers_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules with weights that lie beside the decoder and the head, by name."""
    if not is_multimodal(model.config):
        return {}
    names = {module: name for name, module in model.named_modules()}
    text_modules = {
        model.get_input_embeddings(),
        model.get_output_embeddings(),
        score_layer_of(model),
        layer_list(model),
    }
    towers = {}
    for parent in path_to_layers(model):
        # Further in, the modules have the text config, and their children are all the decoder's.
        if type(getattr(parent, "config", None)) is not type(model.config):
            continue
        for child in parent.children():
            has_weights = next(child.parameters(), None) is not None
            if has_weights and text_modules.isdisjoint(child.modules()):
                towers[names[child]] = child
    return towers


def frozen_towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The towers in which no weight trains, by name."""
    return {name: tower for name, tower in towers_of(model).items() if not _trains(tower)}


def vision_modules(model: PreTrainedModel, part: str) -> dict[str, nn.Module]:
    """The modules that make up one of `VISION_PARTS`, by name."""
    wants_projector = part == "projector"
    modules: dict[str, nn.Module] = {}
    for tower_name, tower in towers_of(model).items():
        if "audio" in tower_name:
            continue
        children = {f"{tower_name}.{name}": child for name, child in tower.named_children()}
        if any("merger" in name for name in children):  # Qwen has its projectors inside its encoder
            modules |= {name: child for name, child in children.items() if ("merger" in name) == wants_projector}
        else:
            is_projector = not isinstance(tower, PreTrainedModel)
            if is_projector == wants_projector:
                modules[tower_name] = tower
    return modules


def vision_trains(model: PreTrainedModel) -> bool:
    """Whether any weight of the vision tower or the projector trains."""
    return any(_trains(module) for part in VISION_PARTS for module in vision_modules(model, part).values())


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def park_towers(model: PreTrainedModel, towers: dict[str, nn.Module]) -> None:
    """Take the towers out of the model, so that no device, shard or optimizer gets them. Checkpoints still do."""
    model.packing_parked = {}
    for name, tower in towers.items():
        # Some projectors embed the ids that stand for an image or a sound, and the model calls them on every input.
        has_embedding = any(isinstance(child, nn.Embedding) for child in tower.children())
        if has_embedding and not isinstance(tower, PreTrainedModel):
            continue
        model.packing_parked |= tower.state_dict(prefix=f"{name}.")
        model.set_submodule(name, _ParkedTower())


def parked_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that `park_towers` took out of the model, by their names in it."""
    return getattr(model, "packing_parked", {})


class _ParkedTower(nn.Module):
    def forward(self, *_args: Any, **_kwargs: Any) -> None:
        raise PackingError("The model runs one of its towers even on text, which is unsupported.")
