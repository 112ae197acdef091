"""The model's config, tokenizer and chat template, without its weights."""

from dataclasses import dataclass, replace
from typing import Any

from packing.config import Config
from packing.data.chat.template import Template
from packing.data.model_source import ModelSource, load, locate
from packing.data.prompt_rows import Templates
from packing.errors import PackingError
from packing.storage import Location

_RESERVED = {"messages", "tools", "add_generation_prompt", "prompt", "self", "conversation"}


@dataclass(frozen=True)
class Pretrained:
    source: ModelSource
    config: Any
    tokenizer: Any  # with the added tokens and the chosen template
    templates: Templates
    new_tokens: tuple[int, ...]  # the ids that model.add_tokens added

    @property
    def vocab_size(self) -> int:
        """Of the model that will train."""
        return max(int(self.config.get_text_config().vocab_size), max(self.new_tokens, default=0) + 1)


def load_pretrained(config: Config) -> Pretrained:
    from transformers import AutoTokenizer

    model = config.model
    source = ModelSource.of(model)
    model_config = source.load_config()
    # Workers load what the driver saw, whatever is pushed to the hub meanwhile.
    source = replace(source, revision=getattr(model_config, "_commit_hash", None) or source.revision)
    limit = _length_limit(model_config.get_text_config(), scaled=bool(model.overrides))
    if limit and config.data.seq_len > limit:
        raise PackingError(
            f"data.seq_len={config.data.seq_len} is over the limit of {model.name}, {limit} positions. "
            "Lower it, or extend the model with model.overrides."
        )
    key = "model.tokenizer" if model.tokenizer else "model.name"
    options = {"trust_remote_code": model.trust_remote_code} if model.tokenizer else source.options
    tokenizer = load(AutoTokenizer, key, locate(key, model.tokenizer or source.name), **options)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what transformers makes of a folder with no tokenizer
        raise PackingError(f"{key}: {tokenizer.name_or_path} has no tokenizer. Name one with model.tokenizer.")
    before = len(tokenizer)
    if model.add_tokens:
        tokenizer.add_tokens(list(model.add_tokens), special_tokens=True)
    if config.data.chat_template:
        tokenizer.chat_template = _chat_template(config.data.chat_template)
    return Pretrained(
        source, model_config, tokenizer, _templates(tokenizer, config), tuple(range(before, len(tokenizer)))
    )


def _length_limit(config: Any, scaled: bool) -> int | None:
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if limit and scaled and rope.get("rope_type") in ("yarn", "linear"):
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)))
    return limit


def _chat_template(given: str) -> str | dict[str, str]:
    from transformers import AutoTokenizer

    file = Location.of(given)
    if file.is_file():
        try:
            return file.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise PackingError(f"data.chat_template: {file} is not UTF-8.") from None
    if given.endswith((".jinja", ".j2")) or "{" in given:
        raise PackingError(f"data.chat_template: the file {given[:100]} does not exist.")
    template = load(AutoTokenizer, "data.chat_template", locate("data.chat_template", given)).chat_template
    if not template:
        raise PackingError(f"data.chat_template: {given} has no chat template.")
    return template


def _templates(tokenizer: Any, config: Config) -> Templates:
    for name in _RESERVED & set(config.data.chat_template_kwargs):
        raise PackingError(f"data.chat_template_kwargs cannot set '{name}'.")
    given = tokenizer.chat_template
    sources = given if isinstance(given, dict) else {"default": given}
    if not sources.get("default"):
        return {}
    variables = {**tokenizer.special_tokens_map, **config.data.chat_template_kwargs}
    return {
        name: Template(sources[name], variables, config.data.date)
        for name in ("default", "tool_use")
        if name in sources
    }
