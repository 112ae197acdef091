"""Loading a model's config, tokenizer and chat template, without its weights."""

import copy
import importlib.resources
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from packing.config.schema import Config
from packing.core.errors import PackingError, suggestion
from packing.storage.location import Location
from packing.tokenization.model_source import ModelSource, load_with, locate_model
from packing.tokenization.pad_token import choose_pad_token

# The chat templates in templates/, with the special tokens that each needs.
TEMPLATE_TOKENS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    "alpaca": (),
}


@dataclass(frozen=True)
class Pretrained:
    """All of a model but its weights."""

    source: ModelSource
    config: Any  # a transformers config
    tokenizer: Any  # a transformers tokenizer, with the added tokens and the chosen chat template
    new_tokens: tuple[int, ...]  # the ids that model.add_tokens, model.add_plain_tokens and a named template added
    changed_tokens: tuple[int, ...] = ()  # those, and the base's ids that they made added or special tokens
    has_other_eos: bool = False  # model.eos_token has replaced the tokenizer's own

    @property
    def vocab_size(self) -> int:
        """The embedding's rows in the model that will train. It grows only if the new tokens do not fit."""
        base_size = int(self.config.get_text_config().vocab_size)
        return max(base_size, max(self.new_tokens, default=0) + 1)

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model takes, or None if it has no limit."""
        return _position_limit(self.config.get_text_config(), has_overrides=bool(self.source.overrides))

    def with_rows_for_all_tokens(self) -> "Pretrained":
        """Count as new the tokens that an adapter's own tokenizer has beyond its base's embedding."""
        base_rows = int(self.config.get_text_config().vocab_size)
        new_tokens = sorted({*self.new_tokens, *range(base_rows, len(self.tokenizer))})
        return replace(self, new_tokens=tuple(new_tokens))

    def with_chat_template(self, template: str | dict[str, str]) -> "Pretrained":
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        return replace(self, tokenizer=tokenizer)


def load_pretrained(config: Config, commit: str | None = None) -> Pretrained:
    """Load what the config says of the model. `commit` takes the place of a hub model's `model.revision`."""
    model = config.model
    source = ModelSource(
        name=locate_model("model.name", model.name),
        revision=commit or model.revision,
        trust_remote_code=model.trust_remote_code,
        module=model.module,
        module_folder=os.getcwd(),
        overrides=model.overrides,
    )
    model_config = source.load_config()
    source = source.pin_revision()

    seq_len = config.data.seq_len
    limit = _position_limit(model_config.get_text_config(), has_overrides=bool(source.overrides))
    if limit and seq_len != "auto" and seq_len > limit:
        raise PackingError(
            f"data.seq_len={seq_len} is over the limit of {model.name}, {limit} positions. "
            "Lower it, or extend the model with model.overrides."
        )

    tokenizer = _load_tokenizer(source, name=model.tokenizer)
    base_size = len(tokenizer)
    base_tokens = tokenizer.added_tokens_decoder
    _add_tokens(tokenizer, special=model.add_tokens, plain=model.add_plain_tokens)
    if config.data.chat_template:
        _set_chat_template(tokenizer, config.data.chat_template)
    has_other_eos = model.eos_token not in (None, tokenizer.eos_token)
    if model.eos_token and has_other_eos:
        _set_eos_token(tokenizer, model.eos_token)
    changed_tokens = [
        token_id for token_id, token in tokenizer.added_tokens_decoder.items() if base_tokens.get(token_id) != token
    ]
    if model.lora and model.lora.init_from and model.tokenizer == model.lora.init_from:
        base_size = _size_before_adapter(source, model_config, base_size)
    new_tokens = tuple(range(base_size, len(tokenizer)))
    pretrained = Pretrained(source, model_config, tokenizer, new_tokens, tuple(changed_tokens), has_other_eos)
    return as_reward_model(pretrained, trains=True) if config.train.objective == "reward" else pretrained


def as_reward_model(pretrained: Pretrained, trains: bool) -> Pretrained:
    """Return the model with a score head, or raise if its family has none. One that has such a head keeps it.

    A model that `trains` gets a pad token, unless it is a reward model that has one. Any other is read as its config
    says.
    """
    text_config = pretrained.config.get_text_config()
    pad_token = None
    if trains:
        pad_token = getattr(text_config, "pad_token_id", None)
        if pad_token is None or not pretrained.source.is_reward_model():
            pad_token = choose_pad_token(text_config, pretrained.tokenizer)
        if pad_token is None:
            raise PackingError("A reward model needs a token to pad with, and the tokenizer has no pad token or EOS.")
    source = replace(pretrained.source, score_head=True, pad_token=pad_token)
    return replace(pretrained, source=source, config=source.load_config())


def _position_limit(text_config: Any, has_overrides: bool) -> int | None:
    """Return the longest sequence that the model takes, or None if it has no limit."""
    limit = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)  # MPT's
    if not limit:
        return None
    # A user who turns on RoPE scaling need not also raise `max_position_embeddings`.
    rope = getattr(text_config, "rope_parameters", None) or {}
    if has_overrides and rope.get("rope_type") in ("yarn", "linear"):
        scaled_limit = rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)
        return max(limit, int(scaled_limit))
    return limit if limit > 0 else None


def _load_tokenizer(source: ModelSource, name: str | None) -> Any:
    """Load the tokenizer called `name`, or else the model's own."""
    from transformers import AutoTokenizer

    if name:
        key = "model.tokenizer"
        options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}  # the revision is the model's alone
    else:
        key = "model.name"
        options = source.options
    tokenizer = load_with(AutoTokenizer, key, locate_model(key, name or source.name), **options)
    # From a folder with no tokenizer, transformers makes one that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise PackingError(f"{key}: {tokenizer.name_or_path} has no tokenizer. Name one with model.tokenizer.")
    return tokenizer


def _size_before_adapter(source: ModelSource, model_config: Any, size: int) -> int:
    """Count the ids, of the `size` in an adapter's own tokenizer, for which its base has a row or a token."""
    rows = int(model_config.get_text_config().vocab_size)
    if size <= rows:
        return size
    try:
        return min(max(rows, len(_load_tokenizer(source, name=None))), size)
    except PackingError:  # the base has no tokenizer
        return rows


def _add_tokens(tokenizer: Any, special: Sequence[str], plain: Sequence[str]) -> None:
    from transformers import AddedToken

    if special:
        tokenizer.add_tokens(list(special), special_tokens=True)
    if plain:
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in plain])


def _set_eos_token(tokenizer: Any, token: str) -> None:
    if token not in tokenizer.get_vocab():
        raise PackingError(
            f"model.eos_token: the tokenizer has no token {token}.{suggestion(token, tokenizer.get_added_vocab())} "
            "To make it a new token, also list it in model.add_tokens."
        )
    special_tokens = [added.content for added in tokenizer.added_tokens_decoder.values() if added.special]
    if token not in special_tokens:  # loading the export will make it one
        tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.eos_token = token


def _set_chat_template(tokenizer: Any, choice: str) -> None:
    """Give the tokenizer the template that data.chat_template names. A named template also brings its tokens."""
    if choice not in TEMPLATE_TOKENS or os.path.exists(choice):
        tokenizer.chat_template = _read_chat_template(choice)
        return
    known_tokens = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in TEMPLATE_TOKENS[choice] if token not in known_tokens], special_tokens=True)
    tokenizer.chat_template = (importlib.resources.files(__package__) / f"templates/{choice}.jinja").read_text()


def _read_chat_template(choice: str) -> str | dict[str, str]:
    """Read a jinja file, or the templates of another model's tokenizer."""
    from transformers import AutoTokenizer

    key = "data.chat_template"
    file = Location.of(choice)
    if file.is_file():
        try:
            return file.read().decode("utf-8-sig").replace("\r\n", "\n")  # it may have been saved on Windows
        except UnicodeDecodeError:
            raise PackingError(f"{key}: {file} is not UTF-8.") from None
    if choice.endswith((".jinja", ".j2")) or "{" in choice:  # not a model: a missing file, or a template's own text
        raise PackingError(f"{key}: the file {choice[:100]} does not exist.")
    expected = f"{key} should be one of {', '.join(TEMPLATE_TOKENS)}, a jinja file, or a model's hub id or folder"
    if "/" not in choice and not file.exists():  # the hub is not asked: a model with a template is OWNER/NAME there
        hint = suggestion(choice.lower(), TEMPLATE_TOKENS)
        raise PackingError(f"{expected}, not '{choice}'.{hint} Leave the key out to use the model's own template.")
    try:
        template = load_with(AutoTokenizer, key, locate_model(key, choice)).chat_template
    except PackingError as error:
        raise PackingError(f"{expected}: {str(error).removeprefix(f'{key}: ')}") from None
    if not template:
        raise PackingError(f"{key}: {choice} has no chat template.")
    return template
