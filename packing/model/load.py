"""Loading weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from packing.errors import PackingError, brief


def load_model(name: str, config: Any, from_scratch: bool, seed: int) -> Any:
    """The model on the CPU in float32, whatever precision it is stored or computed in."""
    torch.manual_seed(seed)
    try:
        if from_scratch:
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model, found = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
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
