"""Telling the user what dropout costs on data that has shared prefixes, which it keeps from being shared."""

import inspect
import re
from dataclasses import replace
from typing import Any

from packing.config.schema import Config
from packing.core.prefixes import WORTH_SHARING
from packing.reports.inspection import measure_prefix_sharing
from packing.stream.local import steps_from
from packing.stream.spec import StreamSpec

_NOISE_SETTING = re.compile("drop|jitter")
_OF_ANOTHER_HEAD = re.compile("summary|classif|pooler|^qa_")  # which a language model does not have
_ALWAYS_SAMPLING = ("phimoe",)  # its router draws random numbers whatever its config says


def dropout_warning(config: Config, model_config: Any, spec: StreamSpec) -> str | None:
    """Say how many more tokens the first step computes because of dropout, and which keys would switch it off.

    Returns None if there is no dropout in training, or if the run would share no prefixes without it either.
    `model_config` is the transformers config.
    """
    train = config.train
    if train.share_prefixes is False or spec.remarks.shared < WORTH_SHARING:
        return None
    remedies = _keys_against_dropout(config, model_config)
    if not remedies or _objective_switches_it_off(config):
        return None

    first_step = next(steps_from(replace(spec, pixels=False), spec.start(), train.most_packs, epochs=1), None)
    if first_step is None:
        return None
    counts = measure_prefix_sharing(first_step.packs, spec, train.forward_tokens)
    tokens = counts["tokens"]
    computed = counts["computed_tokens"]
    if tokens - computed < WORTH_SHARING * tokens:
        return None
    return (
        f"Dropout turns prefix sharing off, so this run computes {tokens / computed:.1f}× the tokens that it would "
        f"with sharing ({tokens:,} in place of {computed:,} in the first step). To share, set {' '.join(remedies)}"
    )


def _keys_against_dropout(config: Config, model_config: Any) -> list[str]:
    """Return the overrides that switch off all dropout of the adapter and of the decoder."""
    text_config = model_config.get_text_config()
    if text_config.model_type in _ALWAYS_SAMPLING:
        return []
    remedies = []
    if config.model.lora and config.model.lora.dropout:  # also with `init_from`: a saved adapter's rate is not used
        remedies.append("model.lora.dropout=0")

    section = "".join(f"{name}." for name, part in vars(model_config).items() if part is text_config)
    config_class = type(text_config)
    parameters = inspect.signature(config_class.__init__).parameters
    for name, value in vars(text_config).items():
        is_declared = hasattr(config_class, name) or name in parameters  # config.json may have keys that nothing reads
        is_noise = _NOISE_SETTING.search(name) and not _OF_ANOTHER_HEAD.search(name)
        if is_declared and is_noise and isinstance(value, float) and value > 0:
            remedies.append(f"model.overrides.{section}{name}=0.0")
    return remedies


def _objective_switches_it_off(config: Config) -> bool:
    from packing.objectives import make_objective  # it loads torch

    train = config.with_code_loaded().train
    return make_objective(train.objective, train.objective_options).trains_without_dropout
