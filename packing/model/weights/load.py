"""Loading a model: its weights, and rows for tokens that it has never been trained on."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from packing.core.errors import PackingError, brief
from packing.model.failures import is_machine_failure
from packing.model.structure import is_multimodal, matching
from packing.model.weights.quantized import adopt_stored
from packing.model.weights.towers import towers_of

_FAINT = 1e-2  # of the median row's norm
_NEAR = 2e-2  # of its own norm: several times what bfloat16 rounds off


def model_class(config: Any, named_class: bool) -> Any:
    """transformers' causal class for a multimodal config may be its decoder alone, or may not exist.

    Runs from before `named_class` took that one all the same, and their tensors have its names.
    """
    if not named_class or not is_multimodal(config) or config.is_encoder_decoder:
        return AutoModelForCausalLM
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(named, "config_class", None) is type(config) and named.can_generate():  # type: ignore[union-attr]
        return named
    has_images = type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if has_images and not hasattr(named, "can_generate") else AutoModelForCausalLM


def _for_text(model: Any, named_class: bool) -> Any:
    for tower in towers_of(model).values() if named_class else ():
        tower.requires_grad_(False)
    return model


def load_model(name: str, config: Any, dtype: torch.dtype | str, named_class: bool = True, **options: Any) -> Any:
    """The model on the CPU. In the precision that it is stored in ("auto"), its files are only mapped.

    By default transformers would download kernels from the hub once the model is on a GPU: see `drop_hub_kernels`.
    """
    stored = stored_quantization(config)
    if stored:
        options |= {"device_map": "cpu"}
        if stored.get("quant_method") in ("fp8", "mxfp4"):
            config = copy.deepcopy(config)
            config.quantization_config = stored | {"dequantize": True}
    try:
        model, loading = model_class(config, named_class).from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, use_kernels=False, **options
        )
    except MemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub client raise many kinds
        raise PackingError(f"model.name: cannot load {name} as a causal language model: {brief(error)}") from None
    if missing := sorted(loading["missing_keys"]):
        raise PackingError(
            f"model.name: {name} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "To start from random weights, set model.from_scratch=true."
        )
    return _for_text(_unquantized(model, name, stored) if stored else model, named_class)


def stored_quantization(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def is_4bit(stored: dict[str, Any]) -> bool:
    return stored.get("quant_method") == "bitsandbytes" and bool(stored.get("load_in_4bit"))


def _unquantized(model: Any, name: str, stored: dict[str, Any]) -> Any:
    """As far as transformers can tell. bitsandbytes' 4 bits become our own layers, and any others full weights."""
    if is_4bit(stored):
        adopt_stored(model)
    elif getattr(model, "hf_quantizer", None):
        try:
            model.dequantize()
        except NotImplementedError:
            raise PackingError(
                f"model.name: {name} is stored in {stored.get('quant_method')}, which can be neither trained "
                "nor merged. Name the original model, and set model.quantize=nf4."
            ) from None
    for key in (
        "hf_quantizer",
        "quantization_method",
        "is_quantized",
        "is_loaded_in_4bit",
        "is_loaded_in_8bit",
        "hf_device_map",
    ):
        vars(model).pop(key, None)
    vars(model.config).pop("quantization_config", None)
    model._weight_conversions = None
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model


def new_model(config: Any, device: str = "cpu", trust_remote_code: bool = False, named_class: bool = True) -> Any:
    """Random weights in float32; or on the "meta" device, none."""
    vars(config).pop("quantization_config", None)
    try:
        kind = model_class(config, named_class)
        with torch.device(device):
            if not hasattr(kind, "from_config"):
                return _for_text(kind._from_config(config, dtype=torch.float32), named_class)
            model = kind.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        return _for_text(model, named_class)
    except Exception as error:  # a model's code may raise anything
        if is_machine_failure(error):
            raise
        raise PackingError(f"model.name: its config does not make a causal language model: {brief(error)}") from None


def grow_vocabulary(model: Any, size: int, new_tokens: Sequence[int]) -> None:
    if size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(size, mean_resizing=False)
    if new_tokens:  # also those that fall in an embedding's unused padding
        set_to_mean(model, new_tokens, among=min(new_tokens))


@torch.no_grad()
def untrained_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those whose row is next to zero, as weight decay leaves it, or next to another row.

    The head's rows of tokens that never occur all get the same updates, and end up nearly equal.
    """
    untrained, wanted = torch.zeros(len(tokens), dtype=torch.bool), torch.tensor(tokens, dtype=torch.long)
    for matrix in (each for each in _matrices(model) if each.ndim == 2 and len(tokens)):
        own, norms, neighbours = matrix[wanted].float(), [], torch.zeros(len(tokens))
        for rows in matrix.split(1024):  # with no copy of the whole
            norms.append(rows.float().norm(dim=1))
            neighbours += (torch.cdist(own, rows.float()) <= _NEAR * own.norm(dim=1, keepdim=True)).sum(dim=1)
        untrained |= (neighbours > 1) | (own.norm(dim=1) < _FAINT * torch.cat(norms).median())
    return sorted(wanted[untrained].tolist())


@torch.no_grad()
def set_to_mean(model: Any, tokens: Sequence[int], among: int | None = None) -> None:
    """Give each token the mean of the other rows, or of the others below `among`."""
    for matrix in _matrices(model):
        others = torch.ones(len(matrix), dtype=torch.bool)
        others[list(tokens)] = False
        matrix[list(tokens)] = matrix[:among][others[:among]].mean(0, dtype=torch.float32).to(matrix.dtype)


def _matrices(model: Any) -> list[Tensor]:
    head = model.get_output_embeddings()
    matrices = [model.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)]
    return list({id(each): each for each in matrices if each is not None}.values())


def freeze(model: Any, patterns: Sequence[str]) -> None:
    for name in matching(model, patterns, "model.freeze"):
        model.get_parameter(name).requires_grad_(False)
    if not any(each.requires_grad for each in model.parameters()):
        raise PackingError("model.freeze leaves no weight to train.")
