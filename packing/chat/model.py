"""Loading whatever a user may name as a model, ready to generate on one device."""

import datetime
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from packing.api.load_config import load_config
from packing.checkpoint import folders as checkpoints
from packing.compat.tokenization import optional_model_file
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.engine.checks.hardware import refuse_unbuilt_gpu
from packing.engine.loading.build import set_precision
from packing.engine.loading.initial_weights import InitialWeights, SpecialTokens
from packing.exporting.named_model import names_checkpoint, resolve_model
from packing.formats.chat.template import Template
from packing.model.devices import compute_dtype
from packing.stream.settings import NEW_STREAM
from packing.stream.startup import RowReading, settle_row_reading, tokens_of_any_rows
from packing.tokenization.downloads import download_files
from packing.tokenization.encoder import Encoder
from packing.tokenization.pretrained import Pretrained
from packing.training.job.lora import choose_adapter
from packing.training.job.scoring import load_scorer
from packing.training.worker.settings import make_blueprint

_GENERATION_CONFIG = "generation_config.json"
_KEYS_OF_THE_RUN = ("chat_template_kwargs", "date")  # they bear on a chat's text, and no export holds them


@dataclass(frozen=True)
class ChatModel:
    model: Any  # a transformers model, whose generation config has the stop tokens
    encoder: Encoder
    template: Template | None
    system_prompt: str | None  # data.system_prompt
    position_limit: int | None
    device: torch.device
    dtype: torch.dtype


def load_chat_model(name: str, overrides: Sequence[str] = ()) -> ChatModel:
    """Load a run, a checkpoint, an export, an adapter or a hub model. `overrides` are config keys, as "key=value"."""
    config = load_config({"model": {"name": name}, "data": {"sources": ["none"], **_template_keys(name)}}, overrides)
    device = _choose_device(config)
    dtype = compute_dtype(config.model.dtype, device)
    with tempfile.TemporaryDirectory() as scratch:
        config = config.model_copy(update={"model": resolve_model(config.model, Path(scratch, "model"))})
        config, pretrained = load_scorer(config, top_k=None)
        if pretrained.source.score_head:
            raise PackingError(f"{name} is a reward model, which writes no text. `packing score` gives its rewards.")
        reading = settle_row_reading(config.data, (), pretrained, NEW_STREAM)
        model = _load_weights(config, pretrained, reading, device)
        set_precision(model.requires_grad_(False), dtype, lightest=True)
        model.to(device).eval()
    return ChatModel(
        model=model,
        encoder=Encoder(reading.tokenizer),
        template=reading.templates.get("default"),
        system_prompt=config.data.system_prompt,
        position_limit=pretrained.position_limit,
        device=device,
        dtype=dtype,
    )


def _template_keys(name: str) -> dict[str, Any]:
    """Return the keys of `data` that make the template write what it wrote in training."""
    if not names_checkpoint(name):
        return {"date": datetime.date.today()}
    data = checkpoints.named(name, "model.name", by_content=False).record.config["data"]
    return {key: data[key] for key in _KEYS_OF_THE_RUN if key in data}


def _choose_device(config: Config) -> torch.device:
    if config.train.use_gpu is True and not torch.cuda.is_available():
        raise PackingError(f"train.use_gpu is true, but torch {torch.__version__} sees no GPU here.")
    if not config.train.use_gpu or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    refuse_unbuilt_gpu(device)
    return device


def _load_weights(config: Config, pretrained: Pretrained, reading: RowReading, device: torch.device) -> Any:
    """Load the model on the CPU, with its adapter beside its weights, and in 4 bits if it was trained so."""
    adapter_folder = config.model.lora.init_from if config.model.lora else None
    blueprint = make_blueprint(
        config.model,
        pretrained.source,
        pretrained.vocab_size,
        pretrained.new_tokens,
        choose_adapter(config),
        has_images=False,
    )
    _, stop_tokens = tokens_of_any_rows(reading)
    tokens = SpecialTokens(added=reading.tokenizer.added, used=(), new=pretrained.new_tokens, stop=stop_tokens)
    weights = InitialWeights(blueprint, tokens, seed=config.data.seed, adapter_folder=adapter_folder)
    model = weights.load(notice, device).model
    if adapter_folder:
        download_files(adapter_folder, None, [_GENERATION_CONFIG])
        if own_config := optional_model_file(adapter_folder, _GENERATION_CONFIG, None):
            model.generation_config = GenerationConfig.from_pretrained(Path(own_config).parent)
            weights.set_stop_tokens(model)
    return model
