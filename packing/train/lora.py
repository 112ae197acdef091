"""Exporting a LoRA run: as an adapter, or merged."""

import tempfile
from typing import Any

import torch
from torch import Tensor

from packing.config import LoraConfig
from packing.data.model_source import ModelSource
from packing.model.adapter import Adapter, add_adapter
from packing.model.embeddings import grow_vocabulary
from packing.model.load import load_model
from packing.train.job import files_in
from packing.train.state import MODEL, model_tensors


def adapter_files(
    skeleton: Any, source: ModelSource, record: dict[str, Any], trained: dict[str, Tensor]
) -> dict[str, bytes]:
    wrapper = _adapted(skeleton, record, trained)
    wrapper.active_peft_config.base_model_name_or_path, wrapper.active_peft_config.revision = (
        source.name,
        source.revision,
    )
    with tempfile.TemporaryDirectory() as folder:
        wrapper.save_pretrained(folder, save_embedding_layers=False)
        return {name: data for name, data in files_in(folder).items() if name.startswith("adapter_")}


def merged_weights(
    skeleton: Any, source: ModelSource, record: dict[str, Any], trained: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """A checkpoint holds only the adapter, so this loads the base model, whole."""
    model = load_model(source.name, source.load_config(), dtype, **source.options)
    grow_vocabulary(model, skeleton.config.get_text_config().vocab_size, record["model"]["fresh_tokens"])
    merged = _adapted(model, record, trained).merge_and_unload()
    return {name.removeprefix(MODEL): each for name, each in model_tensors(merged, adapter_only=False).items()}


def _adapted(model: Any, record: dict[str, Any], trained: dict[str, Tensor]) -> Any:
    adapter = Adapter.of(LoraConfig(**record["config"]["model"]["lora"]))
    wrapper = add_adapter(model, adapter, record["model"]["fresh_tokens"])
    for name, parameter in model.named_parameters():
        if name in trained:  # swapped, so that a tied head sees it too, and so that it works on a skeleton
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(trained[name].to(parameter.dtype)))
    return wrapper
