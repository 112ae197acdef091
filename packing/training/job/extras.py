"""Checking on the driver that the optional libraries which a config needs are installed."""

import importlib.util

from packing.config.schema import Config
from packing.core.errors import missing_extra


def check_extras(config: Config) -> None:
    """Raise what a worker on this machine would, but before Ray and the model have started."""
    needs = []
    if config.model.quantize:  # first, since this extra brings peft too
        needs.append(("model.quantize", "bitsandbytes", "qlora"))
    if config.train.optimizer == "adamw_8bit":
        needs.append(("train.optimizer=adamw_8bit", "bitsandbytes", "qlora"))
    if config.model.lora:
        needs.append(("model.lora", "peft", "lora"))
    if config.train.float8:
        needs.append(("train.float8", "torchao", "float8"))
    for needed_by, library, extra in needs:
        if not importlib.util.find_spec(library):
            raise missing_extra(needed_by, library=library, extra=extra)
