"""Finding the parts of a transformers model: its layers, its weights, and the configs that choose its attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel

from packing.compat.transformers import attention_name, can_set_attention, has_attention_name, set_attention_name
from packing.core.errors import PackingError


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model, below peft's wrapper if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the decoder's layers that have weights. Each is gathered, recomputed and compiled as one unit."""
    return [layer for layer in layer_list(model) if next(layer.parameters(), None) is not None]


def layer_list(model: PreTrainedModel) -> nn.ModuleList:
    """Return the list of the decoder's layers, which is the `ModuleList` with the most weights. It may be empty."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    for root in (decoder, model):  # a few models call their head the decoder
        module_lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if module_lists:
            return max(module_lists, key=_count_weights)
    return nn.ModuleList()


def _count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def frozen_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """Return the size of the weights of a model that is only run, in `dtype` unless they are quantized."""
    return sum(
        weight.numel() * (dtype.itemsize if weight.is_floating_point() else weight.element_size())
        for weight in model.parameters()
    )


def path_to_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules that hold the list of layers, from the model itself inwards."""
    layers = layer_list(model)
    layers_name = next((name for name, module in model.named_modules() if module is layers), "")
    name_parts = layers_name.split(".")
    return [model.get_submodule(".".join(name_parts[:depth])) for depth in range(len(name_parts))]


def match_parameters(model: nn.Module, patterns: Sequence[str], key: str) -> list[str]:
    """Return the names of the parameters that have one of the patterns as whole parts, such as `layers.[0-3]`.

    A pattern that matches nothing is an error, which names the config `key` that the patterns came from.
    """
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    matched: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            example = names[len(names) // 2]
            raise PackingError(f"{key}: no weight matches '{pattern}'. They have names such as {example}.")
        matched |= matches
    return [name for name in names if name in matched]


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the language model is one part of this model among others, such as a vision tower."""
    return any(getattr(config, key) is config.get_text_config() for key in config.sub_configs)


def stop_tokens_of(model: PreTrainedModel) -> list[int]:
    """Return the tokens at which the model's generation config stops."""
    tokens = model.generation_config.eos_token_id
    if tokens is None:
        return []
    return [tokens] if isinstance(tokens, int) else list(tokens)


def attention_of(model: PreTrainedModel) -> str:
    """Return the name of the decoder's attention function."""
    return attention_name(model.config.get_text_config())


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Choose the attention function of the decoder alone. `set_attn_implementation` would change the towers' too."""
    modules = [model, *path_to_layers(model)]
    for layer in layer_list(model):
        modules.extend(layer.modules())
    configs = [model.config.get_text_config()]
    configs.extend(getattr(module, "config", None) for module in modules)
    for config in configs:
        if has_attention_name(config):
            set_attention_name(config, name)


@contextmanager
def using_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Switch the decoder's attention function for a `with` block, unless it was fixed when the model was built."""
    before = attention_of(model)
    set_attention(model, name if can_set_attention(model) else before)
    try:
        yield
    finally:
        set_attention(model, before)


def reshard_all(model: nn.Module) -> None:
    """Free all the weights that FSDP has gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
