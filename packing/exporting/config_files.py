"""An export's config and generation config: the base's own, with the run's changes in the base's spelling.

transformers 5 would save them in a spelling that transformers 4 misreads in silence, such as `rope_parameters`.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from packing.exporting.json_files import editing
from packing.exporting.tokenizer_files import read_model_files, read_remote_code
from packing.tokenization.model_source import ModelSource

CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_TEXT = "text_config"
_ROPE = "rope_parameters"
_NOT_SETTINGS = ("_name_or_path", "transformers_version")
_PREDICTION_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")

Settings = dict[str, Any]


def make_config_files(model: PreTrainedModel, source: ModelSource) -> dict[str, bytes]:
    """Return the config, the generation config and any remote code of the model that trains, by file name."""
    files = read_model_files(source.name, (CONFIG, _GENERATION_CONFIG), source.revision)
    files |= read_remote_code(source.name, files, source.revision)

    wanted = source.load_config()
    if is_decoder_alone(model, wanted, source):
        model.config.architectures = [type(model).__name__]
        files[CONFIG] = model.config.to_json_string().encode()
    else:
        for key, value in model.config.get_text_config().to_dict().items():
            if "vocab_size" in key and getattr(wanted.get_text_config(), key, value) != value:
                setattr(wanted.get_text_config(), key, value)
        _change_config(files, replace(source, overrides={}, score_head=False).load_config(), wanted)
        _name_architecture(files, type(model).__name__)
    if source.score_head:
        files.pop(_GENERATION_CONFIG, None)
    else:
        _set_stop_tokens(files, model)
    return files


def is_decoder_alone(model: PreTrainedModel, base_config: PreTrainedConfig, source: ModelSource) -> bool:
    """Whether the run trains a multimodal base's decoder as a model of its own. Its export is then that model."""
    return not source.named_class and type(model.config) is not type(base_config)


def describe_weights(files: dict[str, bytes], dtype: str, breaks_tie: bool, lacks_prediction_layers: bool) -> None:
    """Make the config among `files` true of the weights that are written beside it."""
    with editing(files, CONFIG) as config:
        config.pop("transformers_weights", None)
        if not (config.get("dtype") or config.get("torch_dtype")):
            config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype
        for part in _parts_of(config):
            part.pop("quantization_config", None)
            part.update({key: dtype for key in ("dtype", "torch_dtype") if part.get(key)})
            if lacks_prediction_layers:
                part.update({key: 0 for key in _PREDICTION_LAYER_COUNTS if part.get(key)})
        if breaks_tie:
            config["tie_word_embeddings"] = False
            if config.get(_TEXT):
                config[_TEXT]["tie_word_embeddings"] = False


def _parts_of(config: Settings) -> Iterator[Settings]:
    """Yield a config and the configs of the model's parts, such as `text_config`."""
    yield config
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _parts_of(value)


def _name_architecture(files: dict[str, bytes], class_name: str) -> None:
    """Servers go by `architectures`, so set it if the config names no class, or one that cannot generate."""
    with editing(files, CONFIG) as config:
        named = [name for part in _parts_of(config) for name in part.get("architectures") or ()]
        named_class: Any = getattr(transformers, named[0], None) if named else None
        if not named or (hasattr(named_class, "can_generate") and not named_class.can_generate()):
            config["architectures"] = [class_name]


def _set_stop_tokens(files: dict[str, bytes], model: PreTrainedModel) -> None:
    stop_tokens = model.generation_config.eos_token_id
    if _GENERATION_CONFIG in files:
        with editing(files, _GENERATION_CONFIG) as generation:
            if generation.get("eos_token_id") != stop_tokens:
                generation["eos_token_id"] = stop_tokens
    elif GenerationConfig.from_model_config(model.config).eos_token_id != stop_tokens:
        # Not through `save_pretrained`, which refuses the sampling settings that some published models have.
        files[_GENERATION_CONFIG] = model.generation_config.to_json_string().encode()


def _change_config(files: dict[str, bytes], base: PreTrainedConfig, wanted: PreTrainedConfig) -> None:
    """Change the config among `files`, which loads as `base`, until it loads as `wanted`."""
    base_settings = _settings_of(base)
    wanted_settings = _settings_of(wanted)
    if base_settings == wanted_settings:
        return
    with editing(files, CONFIG) as config:
        _write_changes(config, base_settings, wanted_settings, respell=True)

    # What the base's spelling cannot say is written as transformers would write it.
    loaded_settings = _load_settings(type(base), files[CONFIG])
    wanted_settings = _load_settings(type(base), json.dumps(wanted_settings).encode())
    with editing(files, CONFIG) as config:
        _write_changes(config, loaded_settings, wanted_settings, respell=False)
    if _load_settings(type(base), files[CONFIG]) != wanted_settings:
        files[CONFIG] = wanted.to_json_string().encode()


def _settings_of(config: PreTrainedConfig) -> Settings:
    settings = json.loads(config.to_json_string(use_diff=False))
    for part in _parts_of(settings):
        for key in _NOT_SETTINGS:
            part.pop(key, None)
    return settings


def _load_settings(config_class: Any, data: bytes) -> Settings:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(data)
        return _settings_of(config_class.from_pretrained(folder))


def _write_changes(config: Settings, before: Settings, after: Settings, respell: bool) -> None:
    """Write into the file's `config` each setting in which `after` differs from `before`."""
    for key, value in after.items():
        old_value = before.get(key)
        if value == old_value:
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(old_value, dict):
            _write_part(config, key, old_value, value, respell)
        elif respell and key == _ROPE and _ROPE not in config and value:
            config.update(_changed(_older_rope_settings(old_value or {}), _older_rope_settings(value)))
        elif respell and key == "layer_types" and old_value and value == (old_value * len(value))[: len(value)]:
            if config.get(key):  # the names of the types have changed between versions
                config[key] = (config[key] * len(value))[: len(value)]
        else:
            config[key] = value


def _write_part(config: Settings, key: str, before: Settings, after: Settings, respell: bool) -> None:
    """Write the changes to a part of the model. Some configs have the decoder's at the top, instead or as well."""
    if not isinstance(config.get(key), dict):
        if key == _TEXT and respell:
            _write_changes(config, before, after, respell)
        else:
            config[key] = after
        return
    part = config[key]
    old_part = dict(part)
    _write_changes(part, before, after, respell)
    if key == _TEXT:
        repeated = [name for name in old_part if name in config and config[name] == old_part[name]]
        config.update({name: part[name] for name in repeated})


def _changed(before: Settings, after: Settings) -> Settings:
    return {key: value for key, value in after.items() if before.get(key) != value}


def _older_rope_settings(rope: Settings) -> Settings:
    """Spell `rope_parameters` as transformers 4 does."""
    if isinstance(rope.get("full_attention"), dict):
        local_theta = (rope.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope_settings(rope["full_attention"]) | {"rope_local_base_freq": local_theta}
    scaling = dict(rope)
    settings = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    is_scaled = any(value != "default" for value in scaling.values())
    return settings | {"rope_scaling": scaling if is_scaled else None}
