"""Loading a transformers model with its weights, or making one from its config."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from packing.compat.weights import construct_model, forget_quantization, has_quantizer
from packing.core.architectures import names_classifier
from packing.core.errors import PackingError, brief
from packing.model.failures import is_machine_failure
from packing.model.structure import is_multimodal, match_parameters
from packing.model.weights.quantized import adopt_stored_4bit
from packing.model.weights.reward_model import SCORE_WEIGHT, require_score_layer, start_score_layer
from packing.model.weights.ties import is_tied, untie
from packing.model.weights.towers import towers_of

# isort: off

_DEQUANTIZED_WHILE_LOADING = ("fp8", "mxfp4")


def model_class(config: PreTrainedConfig, named_class: bool) -> Any:
    """The transformers class, or auto class, to make the model with.

    For a multimodal config, `AutoModelForCausalLM` may give the decoder alone, or nothing. So with `named_class`, the
    class that the config names is preferred. Without it, the tensors have the names of the causal class.
    """
    if names_classifier(config):
        return AutoModelForSequenceClassification
    if not named_class or not is_multimodal(config) or config.is_encoder_decoder:
        return AutoModelForCausalLM
    architecture = config.architectures[0] if config.architectures else ""
    named: Any = getattr(transformers, architecture, None)
    if getattr(named, "config_class", None) is type(config) and named.can_generate():
        return named
    names_a_known_class = hasattr(named, "can_generate")
    if not names_a_known_class and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_model(
    name: str,
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    named_class: bool = True,
    seed: int = 0,
    **options: Any,
) -> PreTrainedModel:
    """Load the model on the CPU, with its towers frozen. `options` go to `from_pretrained`.

    In the dtype that it is stored in ("auto"), its files are only memory-mapped. A reward model whose files have no
    score layer gets one from `seed`.
    """
    quantization = stored_quantization(config)
    if quantization:
        options["device_map"] = "cpu"
        if quantization.get("quant_method") in _DEQUANTIZED_WHILE_LOADING:
            config = copy.deepcopy(config)
            config.quantization_config = quantization | {"dequantize": True}
    try:
        model, loading_info = model_class(config, named_class).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # or transformers would download kernels from the hub once the model is on a GPU
            **options,
        )
    except MemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub client raise many kinds
        raise PackingError(f"model.name: cannot load {name} as a causal language model: {brief(error)}") from None

    missing = sorted(loading_info["missing_keys"])
    if names_classifier(config):
        require_score_layer(model)
        if SCORE_WEIGHT in missing:
            missing.remove(SCORE_WEIGHT)
            start_score_layer(model, seed)
    if missing:
        raise PackingError(
            f"model.name: {name} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "To start from random weights, set model.from_scratch=true."
        )
    if quantization:
        _remove_quantizer(model, name, quantization)
    if names_classifier(config):
        model.score.float()  # or an adapter's own score layer would be rounded as it is loaded
    if not is_tied(model):
        # Files with a head of its own overrule the config. Resizing the embedding or adding an adapter would go by it.
        untie(model.config)
    if named_class:
        _freeze_towers(model)
    return model


def new_model(
    config: PreTrainedConfig, device: str = "cpu", trust_remote_code: bool = False, named_class: bool = True
) -> PreTrainedModel:
    """Make a model with random float32 weights and frozen towers. On the "meta" device it has no weights."""
    vars(config).pop("quantization_config", None)
    try:
        chosen_class = model_class(config, named_class)
        with torch.device(device):
            if hasattr(chosen_class, "from_config"):
                model = chosen_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
            else:
                model = construct_model(chosen_class, config, torch.float32)
        if named_class:
            _freeze_towers(model)
    except Exception as error:  # a model's code may raise anything
        if is_machine_failure(error):
            raise
        raise PackingError(f"model.name: its config does not make a causal language model: {brief(error)}") from None
    if names_classifier(config):
        require_score_layer(model)
    return model


def stored_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    """The `quantization_config` of the model's files. It is empty if they hold full weights."""
    return dict(getattr(config, "quantization_config", None) or {})


def is_4bit(quantization: dict[str, Any]) -> bool:
    """Whether a `stored_quantization` is bitsandbytes' 4 bits."""
    return quantization.get("quant_method") == "bitsandbytes" and bool(quantization.get("load_in_4bit"))


def freeze(model: PreTrainedModel, patterns: Sequence[str]) -> None:
    """Stop the weights that match the patterns of `model.freeze` from training."""
    for name in match_parameters(model, patterns, "model.freeze"):
        model.get_parameter(name).requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise PackingError("model.freeze leaves no weight to train.")


def _freeze_towers(model: PreTrainedModel) -> None:
    for tower in towers_of(model).values():
        tower.requires_grad_(False)


def _remove_quantizer(model: PreTrainedModel, name: str, quantization: dict[str, Any]) -> None:
    """Turn bitsandbytes' 4-bit layers into `Quantized` ones, and any other quantized layers into full weights."""
    if is_4bit(quantization):
        adopt_stored_4bit(model)
    elif has_quantizer(model):
        try:
            model.dequantize()
        except NotImplementedError:
            raise PackingError(
                f"model.name: {name} is stored in {quantization.get('quant_method')}, which can be neither trained "
                "nor merged. Name the original model, and set model.quantize=nf4."
            ) from None
    forget_quantization(model)
    for weight in model.parameters():
        weight.requires_grad_(weight.is_floating_point())
