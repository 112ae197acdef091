"""A LoRA adapter, through peft."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from packing.errors import PackingError, brief
from packing.model.patching import replace_forward


@dataclass(frozen=True)
class Adapter:
    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: Sequence[str] = ()

    @classmethod
    def of(cls, lora: Any) -> "Adapter":
        """From the config's `model.lora`."""
        return cls(lora.rank, lora.alpha, lora.dropout, lora.targets)


def add_adapter(model: Any, lora: Adapter, tokens: Sequence[int] = ()) -> Any:
    """Adds it in place, and returns peft's wrapper. The rows of `tokens` train too."""
    try:
        import peft
    except ImportError:
        raise PackingError("model.lora needs peft: install this package with its `lora` extra.") from None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft follows a tie by itself
    rows = {name: list(tokens) for name, module in model.named_modules() if module in layers}
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets) or "all-linear",
        trainable_token_indices=rows if tokens else None,
        task_type="CAUSAL_LM",
    )
    try:
        wrapper = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise PackingError(f"model.lora.targets: {brief(error)}") from None
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            # peft would cast each input up to the adapter's float32, and autocast would cast it back.
            module.cast_input_dtype_enabled = False
        if isinstance(module, peft.tuners.lora.ParamWrapper):
            replace_forward(module, _with_merged_weights)
    return wrapper


def _with_merged_weights(former: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """For experts and routers, peft makes a new class in every pass, which no graph can hold. This is its sum."""
    if not torch.compiler.is_compiling():
        return former(module, *args, **kwargs)
    weights = {}
    while hasattr(module, "parameter_name"):  # one wrapper for each of the module's weights
        weights[module.parameter_name] = module.get_param() + module.get_delta_weight("default")
        module = module.base_layer
    return torch.func.functional_call(module, weights, args, kwargs)
