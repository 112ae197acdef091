"""Where a model comes from, and loading its config."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from packing.compat.tokenization import model_file, optional_model_file
from packing.core.architectures import names_classifier
from packing.core.errors import PackingError, brief, suggestion
from packing.core.user_code import import_from
from packing.storage.retries import Outage
from packing.tokenization.downloads import (
    CONFIG_FILES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    download_files,
    download_named_templates,
    download_weights,
    load_through_outages,
)

# Reading all the weights would take minutes, so their digest is of about this many slices of each file.
_DIGEST_SLICES = 256
_DIGEST_SLICE_BYTES = 16 << 10


@dataclass(frozen=True)
class ModelSource:
    """All that is needed to load the same model again. Checkpoints store it under these field names."""

    name: str  # a hub id or an absolute path
    revision: str | None
    trust_remote_code: bool
    module: str | None  # the user's module, which registers an architecture when it is imported
    module_folder: str  # where the driver looked for that module first
    overrides: dict[str, Any]  # of the model's config
    named_class: bool = True  # a multimodal model is loaded as the class that its config names
    score_head: bool = False  # it is loaded as a reward model, with one score in place of the logits
    pad_token: int | None = None  # of that reward model. None: the config's own.

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def pin_revision(self) -> "ModelSource":
        """Return this source at the commit that its revision names now, whatever is pushed to the hub later."""
        if os.path.isabs(self.name):
            return self
        config_file = Path(model_file(self.name, "config.json", self.revision))  # the cache has it in snapshots/COMMIT/
        return replace(self, revision=config_file.parent.name)

    def processor_files(self, with_template: bool) -> dict[str, bytes]:
        """Read the files that say how a multimodal model's images, videos and sounds are prepared, by their names."""
        names = list(PROCESSOR_FILES)
        if with_template:
            names.append("chat_template.json")
        download_files(self.name, self.revision, names)
        files = {}
        for name in names:
            if path := optional_model_file(self.name, name, self.revision):
                files[name] = Path(path).read_bytes()
        return files

    def download_weights(self) -> None:
        """Put a hub model's weights into this node's cache, and wait out any outage meanwhile."""
        download_weights(self.name, self.revision)

    def digest(self) -> str | None:
        """Hash a local model's config and slices of its weights. None for a hub model, or if the folder is gone."""
        folder = Path(self.name)
        config_file = folder / "config.json"
        if not folder.is_absolute() or not config_file.is_file():
            return None
        # These two keys change when the same model is saved again.
        config = json.loads(config_file.read_bytes()) | {"transformers_version": None, "_name_or_path": None}
        state = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
        weight_files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        for file in weight_files:
            size = file.stat().st_size
            stride = max(size // _DIGEST_SLICES, _DIGEST_SLICE_BYTES)
            with file.open("rb") as stream:
                for offset in range(0, size, stride):
                    stream.seek(offset)
                    state.update(stream.read(_DIGEST_SLICE_BYTES))
        return state.hexdigest()

    def register(self) -> None:
        """Import the user's module, if there is one, so that transformers knows its architecture."""
        if not self.module:
            return
        try:
            import_from(self.module_folder, self.module)
        except Exception as error:  # the user's own code may raise anything
            raise PackingError(f"model.module: cannot import {self.module}: {brief(error)}") from None

    def load_config(self) -> Any:
        """Load the model's transformers config, with the overrides applied, and naming the head that is wanted."""
        return self.choose_head(self._load_own_config())

    def is_classifier(self) -> bool:
        """Whether the model is stored with a classifier's head, of any number of labels."""
        return names_classifier(self._load_own_config())

    def is_reward_model(self) -> bool:
        """Whether the model is stored as a reward model, however it is to be loaded."""
        config = self._load_own_config()
        return names_classifier(config) and config.num_labels == 1

    def choose_head(self, config: Any) -> Any:
        """Make a config of this model name a classifier if and only if `score_head` is set. It is changed in place."""
        if not self.score_head:
            if names_classifier(config):
                config.architectures = None
            return config

        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS

        if type(config) not in CLASSIFIERS:
            raise PackingError(
                f"model.name: {self.name} cannot be a reward model, since transformers has no "
                f"...ForSequenceClassification class for its family, {config.model_type}, to load it with."
            )
        if names_classifier(config) and config.num_labels != 1:
            raise PackingError(
                f"model.name: {self.name} is a classifier with {config.num_labels} labels, and a reward model has one."
            )
        class_name = CLASSIFIERS[type(config)].__name__
        if names_classifier(config) and config.architectures != [class_name]:
            raise PackingError(
                f"model.name: {self.name} is a {config.architectures[0]}, and only {class_name} is supported."
            )
        config.architectures = [class_name]
        config.num_labels = 1
        if self.pad_token is not None:
            config.get_text_config().pad_token_id = self.pad_token
        return config

    def _load_own_config(self) -> Any:
        from transformers import AutoConfig

        self.register()
        config = load_with(AutoConfig, "model.name", self.name, **self.options)
        try:
            int(config.get_text_config().vocab_size)
        except (AttributeError, TypeError, ValueError):
            raise PackingError(f"model.name: {self.name} is no language model: its config has no vocabulary.") from None
        if not self.overrides:
            return config

        settings = config.to_dict()
        _apply_overrides(settings, self.overrides, key="model.overrides", aliases=config.attribute_map)
        try:
            changed = type(config).from_dict(settings)
        except Exception as error:  # a config validates itself, and raises many kinds of error
            raise PackingError(f"model.overrides: {brief(error)}") from None
        changed.name_or_path = config.name_or_path
        return changed


def _apply_overrides(settings: dict[str, Any], overrides: dict[str, Any], key: str, aliases: dict[str, str]) -> None:
    """Change a model config's dict in place. `key` is where the overrides are in the user's config, for errors.

    `aliases` maps common names to the model's own, such as GPT-2's `n_layer` for `num_hidden_layers`.
    """
    for given_name, value in overrides.items():
        name = aliases.get(given_name, given_name)
        # Model cards give `rope_scaling` and `rope_theta`. transformers keeps both in `rope_parameters`.
        if given_name == "rope_scaling":
            name = "rope_parameters"
        elif name == "rope_theta" and "rope_parameters" in settings:
            name = "rope_parameters"
            value = {"rope_theta": value}
        if name not in settings:
            raise PackingError(f"{key}: the model's config has no '{given_name}'.{suggestion(given_name, settings)}")

        if not (isinstance(value, dict) and isinstance(settings[name], dict)):
            settings[name] = value
        elif name.endswith("_config"):  # a part of the model, such as `text_config`
            _apply_overrides(settings[name], value, key=f"{key}.{given_name}", aliases={})
        else:
            settings[name] |= value  # merged, so that scaling RoPE keeps its base
            if "type" in value:  # model cards' name for `rope_type`
                settings[name]["rope_type"] = value["type"]

    # The list of layer types must be as long as the model is deep. Repeat it or cut it.
    depth = settings.get("num_hidden_layers")
    if settings.get("layer_types") and depth and "layer_types" not in overrides:
        settings["layer_types"] = (settings["layer_types"] * depth)[:depth]


def locate_model(key: str, name: str) -> str:
    """Return the absolute path if `name` is a local folder, and otherwise the hub id. `key` is its config key."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return os.path.abspath(path)
    cannot_be_hub_id = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if cannot_be_hub_id:
        raise PackingError(f"{key}: the folder {name} does not exist.")
    return name


def load_with(auto_class: Any, key: str, name: str, **options: Any) -> Any:
    """Call `auto_class.from_pretrained`, and turn a failure into an error that names the config key `key`."""
    if auto_class.__name__ == "AutoTokenizer":
        download_named_templates(name, options.get("revision"))
    files_by_class = {"AutoTokenizer": TOKENIZER_FILES, "AutoImageProcessor": CONFIG_FILES + PROCESSOR_FILES}
    download_files(name, options.get("revision"), files_by_class.get(auto_class.__name__, CONFIG_FILES))
    options.setdefault("trust_remote_code", False)  # if it is not set, transformers asks on the terminal
    try:
        return load_through_outages(name, lambda: auto_class.from_pretrained(name, **options))
    except Outage:
        raise
    except Exception as error:  # transformers and the hub client raise many kinds of error
        if "trust_remote_code" in str(error):
            raise PackingError(
                f"{key}: {name} has code of its own. To run it, set model.trust_remote_code=true."
            ) from None
        if isinstance(error, OSError) and not os.path.exists(name):
            raise PackingError(
                f"{key}: cannot load {name}. There is no such folder, so it was taken for a hub id: {brief(error)}"
            ) from None
        raise PackingError(f"{key}: cannot load {name}: {brief(error)}") from None
