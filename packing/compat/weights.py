"""The private names of torch, transformers and peft that loading, adapting and exporting weights need."""

from typing import Any

import torch
from torch import Tensor, nn

from packing.compat.lookup import PrivateName

FROM_CONFIG = PrivateName("transformers:PreTrainedModel._from_config")
EXPERTS_GATE = PrivateName("transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate")
PARAMETER_WRAPPER = PrivateName("peft.tuners.lora:ParamWrapper")
TENSOR_VERSION = PrivateName("torch:Tensor._version")

# What `from_pretrained` sets on a model that it has loaded quantized.
_QUANTIZER_ATTRIBUTES = (
    "hf_quantizer",
    "quantization_method",
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "hf_device_map",
)


def construct_model(model_class: type, config: Any, dtype: torch.dtype) -> Any:
    """Make a model of a concrete transformers class. Only the auto classes have a public `from_config`."""
    FROM_CONFIG.get()
    return model_class._from_config(config, dtype=dtype)  # type: ignore[attr-defined]


def has_quantizer(model: nn.Module) -> bool:
    """Whether transformers loaded the model through one of its quantizers."""
    return bool(getattr(model, "hf_quantizer", None))


def forget_quantization(model: Any) -> None:
    """Remove every sign that the model was loaded quantized, so that transformers and peft treat it as a plain one."""
    for attribute in _QUANTIZER_ATTRIBUTES:
        vars(model).pop(attribute, None)
    vars(model.config).pop("quantization_config", None)
    model._weight_conversions = None  # or saving would convert the weights back to the quantized layout


def mark_initialized(module: nn.Module, initialized: bool) -> None:
    """Say whether transformers' `initialize_weights` should skip the module."""
    module._is_hf_initialized = initialized  # type: ignore[assignment]


def count_writes(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. It counts on the meta device too."""
    TENSOR_VERSION.get()
    return tensor._version


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Turn the output of stacked experts' `gate_up_proj` into the input of their `down_proj`."""
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, outputs: Tensor, expert_ids: Tensor) -> Tensor:
    """Normalize the outputs [rows, width] of stacked experts that have `has_post_expert_norm`."""
    return experts._apply_post_expert_norm(outputs, expert_ids.long())


def is_stacked_experts(module: nn.Module) -> bool:
    """Whether the module has the two attributes that transformers' `use_experts_implementation` sets."""
    return {"has_gate", "is_transposed"} <= vars(module).keys()


def is_parameter_wrapper(module: nn.Module) -> bool:
    """Whether the module is peft's adapter on one bare parameter, such as a matrix of stacked experts."""
    return isinstance(module, PARAMETER_WRAPPER.get())


def adapter_factors(wrapper: Any) -> tuple[Tensor, Tensor, float]:
    """Return the factors [experts, in, rank] and [experts, rank, out] of peft's adapter on a stack, and their scale."""
    first = wrapper.lora_A["default"].weight  # [experts * rank, in]
    second = wrapper.lora_B["default"].weight  # [out, rank * experts]
    first = first.reshape(wrapper.num_experts, -1, first.shape[1]).mT
    second = second.reshape(second.shape[0], -1, wrapper.num_experts).permute(2, 1, 0)
    return first, second, wrapper.scaling["default"]


def keep_input_dtype(module: nn.Module) -> None:
    """Stop a peft layer from casting its input to the adapter's dtype. Other modules are left alone."""
    if hasattr(module, "cast_input_dtype_enabled"):
        module.cast_input_dtype_enabled = False  # type: ignore[assignment]
