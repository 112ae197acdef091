"""The model's config, tokenizer and chat template, without its weights."""

import importlib.resources
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from packing.config.schema import Config, ModelConfig
from packing.core.errors import PackingError, brief, suggestion
from packing.core.user_code import import_from
from packing.storage.location import Location

_STORED = ("name", "revision", "trust_remote_code", "module", "module_folder", "overrides")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TEMPLATE_TOKENS = {  # for each of the templates that have a name
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    "alpaca": (),
}
_SLICES, _SLICE_BYTES = 256, 16 << 10


@dataclass(frozen=True)
class ModelSource:
    name: str  # a hub id or an absolute path
    revision: str | None
    trust_remote_code: bool
    module: str | None  # registers an architecture when it is imported
    module_folder: str  # where the driver looked for it first
    overrides: dict[str, Any]
    named_class: bool = True  # a multimodal model is loaded as the class that its config names

    @classmethod
    def of(cls, model: ModelConfig) -> "ModelSource":
        name = locate("model.name", model.name)
        return cls(name, model.revision, model.trust_remote_code, model.module, os.getcwd(), model.overrides)

    def to_json(self) -> dict[str, Any]:
        values = (self.name, self.revision, self.trust_remote_code, self.module, self.module_folder, self.overrides)
        return dict(zip(_STORED, values, strict=True)) | ({"named_class": True} if self.named_class else {})

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ModelSource":
        return cls(**{key: saved[key] for key in _STORED}, named_class=saved.get("named_class", False))

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def pinned(self) -> "ModelSource":
        """At the commit that its revision names now, whatever is pushed to the hub later."""
        from transformers.utils import cached_file

        if os.path.isabs(self.name):
            return self
        file = Path(cached_file(self.name, "config.json", revision=self.revision))  # in snapshots/COMMIT/
        return replace(self, revision=file.parent.name)

    def processor_files(self, with_template: bool) -> dict[str, bytes]:
        """Those of a multimodal model that say how its images, videos and sounds are prepared."""
        from transformers.utils import cached_file

        names = [*_PROCESSOR_FILES, *["chat_template.json"] * with_template]
        optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        paths = {name: cached_file(self.name, name, revision=self.revision, **optional) for name in names}
        return {name: Path(path).read_bytes() for name, path in paths.items() if path}

    def digest(self) -> str | None:
        """Of a folder's config and of slices spread over its weights. None for a hub model, or if it is gone."""
        folder = Path(self.name)
        if not folder.is_absolute() or not (folder / "config.json").is_file():
            return None
        config = json.loads((folder / "config.json").read_bytes()) | {
            "transformers_version": None,
            "_name_or_path": None,
        }
        state = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
        for file in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
            with file.open("rb") as stream:
                size = file.stat().st_size
                for at in range(0, size, max(size // _SLICES, _SLICE_BYTES)):
                    stream.seek(at)
                    state.update(stream.read(_SLICE_BYTES))
        return state.hexdigest()

    def register(self) -> None:
        if self.module:
            try:
                import_from(self.module_folder, self.module)
            except Exception as error:  # the user's own code
                raise PackingError(f"model.module: cannot import {self.module}: {brief(error)}") from None

    def load_config(self) -> Any:
        from transformers import AutoConfig

        self.register()
        config = load(AutoConfig, "model.name", self.name, **self.options)
        try:
            int(config.get_text_config().vocab_size)
        except (AttributeError, TypeError, ValueError):
            raise PackingError(f"model.name: {self.name} is no language model: its config has no vocabulary.") from None
        if not self.overrides:
            return config
        settings = config.to_dict()
        _merge(settings, self.overrides, "model.overrides", config.attribute_map)
        try:
            changed = type(config).from_dict(settings)
        except Exception as error:  # a config validates itself with many kinds
            raise PackingError(f"model.overrides: {brief(error)}") from None
        changed._name_or_path = config._name_or_path
        return changed


@dataclass(frozen=True)
class Pretrained:
    source: ModelSource
    config: Any
    tokenizer: Any  # with the added tokens and the chosen template
    new_tokens: tuple[int, ...]  # the ids that model.add_tokens, model.add_plain_tokens and a named template added

    @property
    def vocab_size(self) -> int:
        """Of the model that will train."""
        return max(int(self.config.get_text_config().vocab_size), max(self.new_tokens, default=0) + 1)


def load_pretrained(config: Config, commit: str | None = None) -> Pretrained:
    """`commit`: of a hub model, in place of the config's revision."""
    from transformers import AddedToken, AutoTokenizer

    model = config.model
    source = ModelSource.of(model)
    source = replace(source, revision=commit or source.revision)
    model_config, source = source.load_config(), source.pinned()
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
    if model.add_plain_tokens:
        tokenizer.add_tokens([AddedToken(each, normalized=False, special=False) for each in model.add_plain_tokens])
    if (template := config.data.chat_template or "") in TEMPLATE_TOKENS and not os.path.exists(template):
        tokenizer.add_tokens(
            [e for e in TEMPLATE_TOKENS[template] if e not in tokenizer.get_added_vocab()], special_tokens=True
        )
        tokenizer.chat_template = (importlib.resources.files(__package__) / f"templates/{template}.jinja").read_text()
    elif template:
        tokenizer.chat_template = _chat_template(template)
    return Pretrained(source, model_config, tokenizer, tuple(range(before, len(tokenizer))))


def _length_limit(config: Any, scaled: bool) -> int | None:
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if limit and scaled and rope.get("rope_type") in ("yarn", "linear"):
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)))
    return limit if limit and limit > 0 else None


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
    try:
        template = load(AutoTokenizer, "data.chat_template", locate("data.chat_template", given)).chat_template
    except PackingError as error:
        raise PackingError(f"{error} The templates that have a name are {', '.join(TEMPLATE_TOKENS)}.") from None
    if not template:
        raise PackingError(f"data.chat_template: {given} has no chat template.")
    return template


def _merge(settings: dict[str, Any], overrides: dict[str, Any], key: str, aliases: dict[str, str]) -> None:
    for given, value in overrides.items():
        name = "rope_parameters" if given == "rope_scaling" else aliases.get(given, given)
        if name == "rope_theta" and "rope_parameters" in settings:
            name, value = "rope_parameters", {name: value}
        if name not in settings:
            raise PackingError(f"{key}: the model's config has no '{given}'.{suggestion(given, settings)}")
        if not (isinstance(value, dict) and isinstance(settings[name], dict)):
            settings[name] = value
        elif name.endswith("_config"):
            _merge(settings[name], value, f"{key}.{given}", {})
        else:  # so that scaling RoPE keeps its base
            settings[name] |= value | ({"rope_type": value["type"]} if "type" in value else {})
    depth = settings.get("num_hidden_layers")
    if settings.get("layer_types") and depth and "layer_types" not in overrides:
        settings["layer_types"] = (settings["layer_types"] * depth)[:depth]


def locate(key: str, name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return os.path.abspath(path)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise PackingError(f"{key}: the folder {name} does not exist.")
    return name


def load(auto: Any, key: str, name: str, **options: Any) -> Any:
    try:
        return auto.from_pretrained(name, **{"trust_remote_code": False, **options})
    except Exception as error:  # transformers and the hub client raise many kinds
        if "trust_remote_code" in str(error):
            raise PackingError(
                f"{key}: {name} has code of its own. To run it, set model.trust_remote_code=true."
            ) from None
        raise PackingError(f"{key}: cannot load {name}: {brief(error)}") from None
