"""Loading weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from packing.errors import PackingError, brief


def load_model(name: str, config: Any, dtype: torch.dtype | str, **options: Any) -> Any:
    """The model on the CPU. In the precision that it is stored in ("auto"), its files are only mapped."""
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except MemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub client raise many kinds
        raise PackingError(f"model.name: cannot load {name} as a causal language model: {brief(error)}") from None
    if missing := sorted(found["missing_keys"]):
        raise PackingError(
            f"model.name: {name} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "To start from random weights, set model.from_scratch=true."
        )
    return model


def new_model(config: Any, device: str = "cpu", trust_remote_code: bool = False) -> Any:
    """Random weights in float32; or on the "meta" device, none."""
    try:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (ValueError, KeyError, TypeError) as error:
        raise PackingError(f"model.name: its config does not make a causal language model: {brief(error)}") from None
