"""The model's config and tokenizer, without its weights."""

import os
from dataclasses import dataclass
from typing import Any

from packing.config import Config
from packing.errors import PackingError, brief


@dataclass(frozen=True)
class Pretrained:
    name: str  # a hub id or an absolute path, which holds on any worker
    config: Any
    tokenizer: Any

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)


def load_pretrained(config: Config) -> Pretrained:
    from transformers import AutoConfig, AutoTokenizer

    model = config.model
    name = _locate("model.name", model.name)
    model_config = _load(AutoConfig, "model.name", name)
    key = "model.tokenizer" if model.tokenizer else "model.name"
    tokenizer = _load(AutoTokenizer, key, _locate(key, model.tokenizer or name))
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what transformers makes of a folder with no tokenizer
        raise PackingError(f"{key}: {tokenizer.name_or_path} has no tokenizer. Name one with model.tokenizer.")
    limit = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if limit and config.data.seq_len > limit:
        raise PackingError(f"data.seq_len={config.data.seq_len} is over the limit of {model.name}, {limit} positions.")
    return Pretrained(name, model_config, tokenizer)


def _locate(key: str, name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return os.path.abspath(path)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise PackingError(f"{key}: the folder {name} does not exist.")
    return name


def _load(auto: Any, key: str, name: str) -> Any:
    try:
        return auto.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and the hub client raise many kinds
        raise PackingError(f"{key}: cannot load {name}: {brief(error)}") from None
