"""Adding a LoRA adapter to a model, through peft."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from packing.compat.weights import adapter_factors, is_parameter_wrapper, is_stacked_experts, keep_input_dtype
from packing.core.errors import PackingError, brief, missing_extra
from packing.model.structure import match_parameters
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.adapter_targets import choose_placement, ends_with_any, vision_modules_set_to
from packing.model.weights.experts.forward import LowRank, use_grouped_matmuls
from packing.model.weights.quantized import dequantize
from packing.model.weights.reward_model import SCORE_WEIGHT, score_layer_of
from packing.model.weights.saved_adapter import INIT_FROM_KEY
from packing.model.weights.subclassing import replace_forward

# isort: off

if TYPE_CHECKING:
    from peft import PeftModel


def add_adapter(model: PreTrainedModel, adapter: Adapter, tokens: Sequence[int] = ()) -> "PeftModel":
    """Add the adapter to the model in place, and return peft's wrapper. The rows of `tokens` train too.

    Modules that train whole are only unfrozen. peft would keep a second copy of each, and would break a tie.
    """
    try:
        import peft
    except ImportError:
        raise missing_extra("model.lora", library="peft", extra="lora") from None

    for name, module in list(model.named_modules()):
        if ends_with_any(name, adapter.modules_to_save):
            dequantize(module)
    whole_names = _weights_that_train_whole(model, adapter)
    whole_weights = [model.get_parameter(name) for name in whole_names]  # peft is about to change their names

    adapted_ends: list[str] = []
    trainable_rows: dict[str, list[int]] = {}
    if tokens:
        adapted_ends, ends_with_rows = _divide_ends(model, adapter, whole_weights)
        trainable_rows = {name: list(tokens) for name in ends_with_rows}

    placement = adapter.placement or choose_placement(model, adapter, whole_names, adapted_ends)
    peft_config = peft.LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.effective_alpha,
        lora_dropout=adapter.dropout,
        use_rslora=adapter.rslora,
        use_dora=adapter.dora,
        trainable_token_indices=trainable_rows or None,
        task_type=None if score_layer_of(model) else "CAUSAL_LM",  # as a classifier, its score layer would be copied
        **placement,
    )
    try:
        wrapper = peft.get_peft_model(model, peft_config)
    except ValueError as error:
        key = INIT_FROM_KEY if adapter.placement else "model.lora.targets"
        raise PackingError(f"{key}: {brief(error)}") from None

    for weight in whole_weights:
        weight.requires_grad_()
    for module in model.modules():
        keep_input_dtype(module)  # peft would cast each input up to the adapter's float32, and autocast back again
        if is_parameter_wrapper(module):
            is_on_experts = _adapts_only_stacks(module)
            replace_forward(module, _forward_with_updates if is_on_experts else _forward_with_merged_weights)
    use_grouped_matmuls(model, dtype=None)
    return wrapper


def _weights_that_train_whole(model: PreTrainedModel, adapter: Adapter) -> list[str]:
    """The names of the weights in `modules_to_save`, a score layer, and the vision parts that are set to "full"."""
    names = match_parameters(model, adapter.modules_to_save, "model.lora.modules_to_save")
    if score_layer_of(model):
        names.append(SCORE_WEIGHT)
    for prefix, module in vision_modules_set_to(model, adapter, "full").items():
        frozen = match_parameters(model, adapter.spared, "model.freeze")
        names += [name for name, _ in module.named_parameters(prefix) if name not in frozen]
    return names


def _divide_ends(
    model: PreTrainedModel, adapter: Adapter, whole_weights: Sequence[torch.Tensor]
) -> tuple[list[str], list[str]]:
    """Decide how the two ends, the embedding and the head, learn new tokens.

    Returns the names of the ends that get an adapter, and of those that get trainable rows. peft gives a layer only
    one of the two, and an adapter moves each token's row by itself too. An end that trains whole needs neither.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    whole_ids = {id(weight) for weight in whole_weights}
    ends = {
        name: module
        for name, module in model.named_modules()
        if module in (embedding, head) and id(module.weight) not in whole_ids
    }

    targets = adapter.targets
    if not targets and isinstance(adapter.placement.get("target_modules"), list):
        targets = adapter.placement["target_modules"]
    adapted = [name for name in ends if ends_with_any(name, targets)]
    if adapted and is_tied:
        adapted = list(ends)

    with_rows = [name for name in ends if name not in adapted]
    if is_tied:  # peft follows a tie by itself
        with_rows = [name for name in with_rows if ends[name] is embedding]
    return adapted, with_rows


def _adapts_only_stacks(wrapper: Any) -> bool:
    """Whether peft's wrapper, and those nested in it, are on matrices of stacked experts."""
    while is_parameter_wrapper(wrapper) and wrapper.get_param().ndim == 3:
        wrapper = wrapper.base_layer
    return is_stacked_experts(wrapper)


def _forward_with_updates(_former: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Run stacked experts with their adapters' factors. peft would merge those into a copy of each whole stack."""
    updates = {}
    module = wrapper
    while hasattr(module, "parameter_name"):  # the wrappers are nested, one for each of the module's weights
        if not (module.disable_adapters or module.merged):
            updates[module.parameter_name] = LowRank(*adapter_factors(module))
        module = module.base_layer
    return module(*args, **kwargs, updates=updates)


def _forward_with_merged_weights(former: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a module whose bare parameters have adapters, such as a projector, in a way that compiles.

    peft makes a new class in every pass, which no graph can hold. This computes the same sum of weight and update.
    """
    if not torch.compiler.is_compiling():
        return former(wrapper, *args, **kwargs)
    merged_weights = {}
    module = wrapper
    while hasattr(module, "parameter_name"):  # the wrappers are nested, one for each of the module's weights
        merged_weights[module.parameter_name] = module.get_param() + module.get_delta_weight("default")
        module = module.base_layer
    return torch.func.functional_call(module, merged_weights, args, kwargs)
