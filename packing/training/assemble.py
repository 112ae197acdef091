"""From a transformers model to the one that trains. `TrainStep` then checks, recomputes, compiles and replicates it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from packing.model.adapter import Adapter, add_adapter
from packing.model.backends import Capability
from packing.model.experts import use_grouped_products
from packing.model.float8 import use_float8
from packing.model.load import new_model
from packing.model.packed import PackedModel
from packing.training.layers import layers_of
from packing.training.parallel import ParallelLayout
from packing.training.settings import StepSettings


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to make the model without its weights, in any process."""

    source: Any  # a `ModelSource`, or a transformers config
    vocab_size: int | None = None
    adapter: Adapter | None = None
    trained_tokens: tuple[int, ...] = ()  # whose rows train beside the adapter

    @classmethod
    def of(cls, config: Any, source: Any, vocab_size: int, tokens: Sequence[int]) -> "Blueprint":
        lora = config.model.lora
        return cls(source, vocab_size, Adapter.of(lora) if lora else None, tuple(tokens))

    def skeleton(self, device: str = "meta") -> Any:
        config = self.source.load_config() if hasattr(self.source, "load_config") else copy.deepcopy(self.source)
        shape = config.get_text_config()
        shape.vocab_size = self.vocab_size or shape.vocab_size
        model = new_model(config, device, getattr(self.source, "trust_remote_code", False))
        if self.adapter:
            add_adapter(model, self.adapter, self.trained_tokens)
        return model


def assemble(
    model: Any, settings: StepSettings, layout: ParallelLayout, dtype: torch.dtype, gpu: Capability
) -> PackedModel:
    """In place, and in this order: precision, the experts' products, float8, sharding."""
    set_precision(model, dtype)
    if settings.float8:
        use_float8(layers_of(model), dtype, gpu)
    packed = PackedModel(model)
    if settings.sharded:
        layout.shard(packed, dtype)
    return packed


def set_precision(model: Any, dtype: torch.dtype) -> None:
    """What trains is float32, and what is frozen is in the compute precision. Buffers stay as they are."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    use_grouped_products(model, dtype)
