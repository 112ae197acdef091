"""Finding the parts of a transformers model: its layers, and the configs that choose its attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from packing.core.errors import PackingError


def base_of(model: Any) -> Any:
    """The transformers model, below peft's wrapper if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: Any) -> list[nn.Module]:
    """The repeated blocks: each is gathered, recomputed and compiled as one."""
    return [each for each in layer_list(model) if next(each.parameters(), None) is not None]


def layer_list(model: Any) -> nn.ModuleList:
    for root in (getattr(model, "get_decoder", lambda: model)(), model):  # a few models call their head the decoder
        if lists := [each for each in root.modules() if isinstance(each, nn.ModuleList)]:
            return max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
    return nn.ModuleList()


def path_to_layers(model: Any) -> list[nn.Module]:
    """The modules that hold the layers, from the model inwards."""
    layers = layer_list(model)
    name = next((name for name, each in model.named_modules() if each is layers), "").split(".")
    return [model.get_submodule(".".join(name[:depth])) for depth in range(len(name))]


def matching(model: Any, patterns: Sequence[str], key: str) -> list[str]:
    """The parameters that have one of the patterns as whole parts of their name, such as `layers.[0-3]`."""
    names, found = [name for name, _ in model.named_parameters(remove_duplicate=False)], set()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            raise PackingError(
                f"{key}: no weight matches '{pattern}'. They have names such as {names[len(names) // 2]}."
            )
        found |= own
    return [name for name in names if name in found]


def is_multimodal(config: Any) -> bool:
    return any(getattr(config, key) is config.get_text_config() for key in config.sub_configs)


def attention_of(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def set_attention(model: Any, name: str) -> None:
    """Of the decoder alone. `set_attn_implementation` would change the towers' too."""
    inner = (each for layer in layer_list(model) for each in layer.modules())
    owners = [model, *path_to_layers(model), *inner]
    for config in [model.config.get_text_config(), *(getattr(each, "config", None) for each in owners)]:
        if config is not None and hasattr(config, "_attn_implementation"):
            config._attn_implementation_internal = name


@contextmanager
def using_attention(model: Any, name: str) -> Iterator[None]:
    """Does nothing to a model whose attention was fixed when it was made."""
    before, possible = attention_of(model), model._can_set_attn_implementation()
    set_attention(model, name if possible else before)
    try:
        yield
    finally:
        set_attention(model, before)
