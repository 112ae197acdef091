"""The private names and undocumented internals of transformers that attention and the isolation check use."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from packing.compat.lookup import PrivateName

ATTENTION_NAME = PrivateName("transformers:PreTrainedConfig._attn_implementation")
CAN_SET_ATTENTION = PrivateName("transformers:PreTrainedModel._can_set_attn_implementation")
SUPPORTS_SDPA = PrivateName("transformers:PreTrainedModel._supports_sdpa")

# The functions through which a model's file mixes tokens. Where one is renamed, its module sees each path whole.
CONVOLUTION = "causal_conv1d_fn"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
MAMBA2_SCAN = "mamba2_chunk_scan"
MAMBA2_FUSED = "mamba2_split_conv1d_scan_combined"  # the convolution, the scan, the norm and the output projection
MAMBA1_SCAN = "mamba_selective_scan"  # its kernel takes no initial state


def model_files(modules: Iterable[nn.Module]) -> set[ModuleType]:
    """Return the Python modules that define the classes of these torch modules."""
    names = {type(module).__module__ for module in modules}
    return {sys.modules[name] for name in names if name in sys.modules}


def attention_name(config: Any) -> str:
    """Return the name of the attention function that the modules with this config call."""
    ATTENTION_NAME.get()
    return config._attn_implementation


def has_attention_name(value: object) -> bool:
    """Whether `value` is a config that chooses an attention function."""
    return hasattr(value, "_attn_implementation")


def set_attention_name(config: Any, name: str) -> None:
    """Choose the attention function for this config alone. transformers' own setter changes its sub-configs too."""
    config._attn_implementation_internal = name


def can_set_attention(model: Any) -> bool:
    """Whether the model looks its attention function up on every call. Some fix it when they are built."""
    CAN_SET_ATTENTION.get()
    return model._can_set_attn_implementation()


def supports_sdpa(model: Any) -> bool:
    """Whether the model runs with transformers' `sdpa` attention. False if it does not say."""
    return getattr(model, "_supports_sdpa", False)


def eager_attention_of(module: nn.Module) -> Callable[..., Any] | None:
    """Return the eager attention function in the file that defines the module's class, or one of its bases."""
    for module_class in type(module).__mro__:
        model_file = sys.modules.get(module_class.__module__)
        if function := getattr(model_file, "eager_attention_forward", None):
            return function
    return None


@dataclass(frozen=True)
class KernelDispatch:
    """A function of a model file calls another package's kernel in place of its own code."""

    package: str  # the kernel's top-level module
    torch_function: Callable[..., Any]  # the function's own code


def kernel_dispatch_of(value: object) -> KernelDispatch | None:
    """Say what a global of a model file dispatches to. None if it calls no package's kernel.

    transformers has no setting for this, and only the function's closure knows. If the closure's variables are renamed,
    no kernel is found here, so one that fails on this GPU is not replaced.
    """
    variables = _closure_variables(unwrap_kernel_module(value))
    kernel = variables.get("implementation")
    torch_function = variables.get("torch_function")
    if not variables.get("is_new_implementation") or kernel is None or torch_function is None:
        return None
    return KernelDispatch(kernel.__module__.partition(".")[0], torch_function)


def unwrap_kernel_module(value: object) -> object:
    """Return the function that transformers has wrapped in a module, as it does where `kernels` is installed."""
    if isinstance(value, nn.Module):
        return _closure_variables(type(value).forward).get("func")
    return value


def _closure_variables(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function) or not function.__closure__:
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)
