"""LoRA, through peft."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packing.config import LoraConfig
from packing.data.model_source import ModelSource
from packing.errors import PackingError, brief
from packing.model.embeddings import grow_vocabulary
from packing.model.load import load_model
from packing.train.job import files_in
from packing.train.state import MODEL, model_tensors


def add_adapter(model: Any, lora: LoraConfig, tokens: Sequence[int]) -> Any:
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
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise PackingError(f"model.lora.targets: {brief(error)}") from None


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
    wrapper = add_adapter(model, LoraConfig(**record["config"]["model"]["lora"]), record["model"]["fresh_tokens"])
    for name, parameter in model.named_parameters():
        if name in trained:  # swapped, so that a tied head sees it too, and so that it works on a skeleton
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(trained[name].to(parameter.dtype)))
    return wrapper
