"""An export's tokenizer and processor files: the base's own, with the run's added tokens and chat template."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packing.compat.tokenization import optional_model_file
from packing.exporting.json_files import editing
from packing.tokenization.downloads import download_files
from packing.tokenization.pretrained import Pretrained

_CONFIG = "tokenizer_config.json"
_DEFINITION = "tokenizer.json"
_ADDED_TOKENS = "added_tokens.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_PROCESSOR_TEMPLATE = "chat_template.json"
_USUAL_FILES = (
    _CONFIG,
    _DEFINITION,
    _ADDED_TOKENS,
    _TEMPLATE,
    _SPECIAL_TOKENS,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tekken.json",
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def make_tokenizer_files(pretrained: Pretrained, own_template: bool) -> dict[str, bytes]:
    """Return the tokenizer's files by name. With `own_template`, the run's chat template replaces the base's."""
    tokenizer = pretrained.tokenizer
    source = pretrained.source
    is_the_models = tokenizer.name_or_path == source.name
    revision = source.revision if is_the_models else None

    names = [*_USUAL_FILES, *tokenizer.vocab_files_names.values()]
    if isinstance(tokenizer.chat_template, dict) and not own_template:
        names += [f"{_NAMED_TEMPLATES}/{name}.jinja" for name in tokenizer.chat_template if name != "default"]
    files = read_model_files(tokenizer.name_or_path, names, revision)
    files |= read_remote_code(tokenizer.name_or_path, files, revision)

    if not is_the_models:
        with editing(files, _CONFIG) as config:  # or the class would be guessed from the model's type
            config.setdefault("tokenizer_class", type(tokenizer).__name__)
    if pretrained.changed_tokens:
        _add_tokens(files, tokenizer.added_tokens_decoder, pretrained.changed_tokens)
    if source.pad_token in tokenizer.added_tokens_decoder and source.pad_token != tokenizer.pad_token_id:
        _name_special_token(files, "pad_token", tokenizer.added_tokens_decoder[source.pad_token].content)
    if pretrained.has_other_eos:
        _name_special_token(files, "eos_token", tokenizer.eos_token)
    if own_template:
        _set_template(files, tokenizer.chat_template, has_processor=bool(pretrained.config.sub_configs))
    return files


def make_processor_files(pretrained: Pretrained, own_template: bool) -> dict[str, bytes]:
    """Return the files that say how images, videos and sounds are prepared, by name."""
    source = pretrained.source
    template = pretrained.tokenizer.chat_template
    # The processor's own file holds one template, and transformers refuses it beside named ones.
    files = source.processor_files(with_template=not own_template or isinstance(template, str))
    if own_template and _PROCESSOR_TEMPLATE in files:
        with editing(files, _PROCESSOR_TEMPLATE) as content:
            content["chat_template"] = template
    return files | read_remote_code(source.name, files, source.revision)


def read_model_files(model: str, names: Iterable[str], revision: str | None) -> dict[str, bytes]:
    """Read those of the named files that a folder or a hub repository has."""
    names = list(dict.fromkeys(names))
    download_files(model, revision, names)
    paths = {name: optional_model_file(model, name, revision) for name in names}
    return {name: Path(path).read_bytes() for name, path in paths.items() if path}


def read_remote_code(model: str, files: dict[str, bytes], revision: str | None) -> dict[str, bytes]:
    """Read the Python files that the `auto_map` of any config among `files` names, and those that they import."""
    wanted: set[str] = set()
    for name, data in files.items():
        if name.endswith("config.json"):
            auto_map = json.dumps(json.loads(data).get("auto_map"))
            wanted.update(re.findall(r'"([\w/-]+)\.\w+"', auto_map))
    wanted = {module for module in wanted if "--" not in module}  # "owner/name--module" is in another repository

    code: dict[str, bytes] = {}
    while wanted:
        new_files = read_model_files(model, sorted(f"{module}.py" for module in wanted), revision)
        code |= new_files
        text = b"\n".join(new_files.values()).decode(errors="replace")
        imported = re.findall(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", text, flags=re.MULTILINE)
        wanted = {module for module in imported if f"{module}.py" not in code}
    return code


def _add_tokens(files: dict[str, bytes], added: dict[int, Any], changed: Iterable[int]) -> None:
    """Write the `changed` ids into each file that lists added tokens. `added` has all of the run's added tokens."""
    entries = {
        token_id: {"content": token.content} | {flag: getattr(token, flag) for flag in _TOKEN_FLAGS}
        for token_id, token in sorted(added.items())
    }
    changed_entries = {token_id: entries[token_id] for token_id in changed}

    def merge(listed: dict[int, Any]) -> list[tuple[int, Any]]:
        # Loaders number added tokens one after another, so a list must have all that come before the new ones.
        return sorted((entries | listed | changed_entries).items())

    if _DEFINITION in files:
        with editing(files, _DEFINITION) as definition:
            listed = {entry["id"]: entry for entry in definition.get("added_tokens", [])}
            definition["added_tokens"] = [{"id": token_id} | entry for token_id, entry in merge(listed)]
    with editing(files, _CONFIG) as config:
        if "added_tokens_decoder" in config or _DEFINITION not in files:
            listed = {int(token_id): entry for token_id, entry in config.get("added_tokens_decoder", {}).items()}
            config["added_tokens_decoder"] = {str(token_id): entry for token_id, entry in merge(listed)}
    if _ADDED_TOKENS in files:
        with editing(files, _ADDED_TOKENS) as ids:
            ids.update({entry["content"]: token_id for token_id, entry in changed_entries.items()})


def _name_special_token(files: dict[str, bytes], role: str, token: str) -> None:
    """Make `token` the tokenizer's "pad_token" or "eos_token"."""
    for name in {_CONFIG, *(files.keys() & {_SPECIAL_TOKENS})}:
        with editing(files, name) as content:
            content[role] = token


def _set_template(files: dict[str, bytes], template: str | dict[str, str], has_processor: bool) -> None:
    """Put the template wherever the base has its own, or else in the template's file."""
    templates = {"default": template} if isinstance(template, str) else template
    with editing(files, _CONFIG) as config:
        is_in_config = bool(config.get("chat_template"))
        if is_in_config:
            named = [{"name": name, "template": text} for name, text in templates.items()]
            config["chat_template"] = template if isinstance(template, str) else named
    # A processor does not read the tokenizer's config.
    if is_in_config and _TEMPLATE not in files and not has_processor:
        return
    files.pop(_TEMPLATE, None)
    for name, text in templates.items():
        files[_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja"] = text.encode()
