"""Telling whose config a file is, and converting it."""

from pathlib import Path
from typing import Any

from packing.core.errors import PackingError
from packing.porting.axolotl.convert import convert_axolotl
from packing.porting.keys import Keys
from packing.porting.llama_factory.convert import convert_llama_factory
from packing.porting.port import Entry, Fate, Port
from packing.porting.reading import read_mapping

_CONVERTERS = {"axolotl": convert_axolotl, "LLaMA-Factory": convert_llama_factory}
# TRL's scripts have `model_name_or_path` too, and none of these.
_LLAMA_FACTORY_KEYS = {"dataset", "stage", "finetuning_type", "template", "cutoff_len", "tokenized_path"}


def convert(original: str, out: str, gpus: int | None = None) -> Port:
    """Convert a file, and write nothing. `out` is where the new config will lie."""
    file = Path(original)
    values, overridden = read_mapping(file)
    port = Port(original=file, out=out, trainer=_whose_config(file, values), gpus=gpus)
    _CONVERTERS[port.trainer](Keys(port, values))
    for place in overridden:
        port.entries[place] = Entry(Fate.NOT_CARRIED, None, "A later line repeats this key, and the last one counts.")
    return port


def _whose_config(file: Path, values: dict[str, Any]) -> str:
    given = {key for key, value in values.items() if value not in (None, "")}
    if {"base_model", "model_name_or_path"} <= given:
        raise PackingError(
            f"{file} has both axolotl's `base_model` and LLaMA-Factory's `model_name_or_path`, so it could be either's "
            "config, and their defaults differ. Delete the key that does not belong."
        )
    if "base_model" in given:
        return "axolotl"
    if "model_name_or_path" in given and given & _LLAMA_FACTORY_KEYS:
        return "LLaMA-Factory"
    if isinstance(values.get("model"), dict) and "data" in given:
        raise PackingError(f"{file} is a config of packing already. Use it as it is: packing inspect {file}")
    if {"model", "train_dataset"} <= given:
        raise PackingError(
            f"{file} is in the format of LLaMA-Factory's v1 trainer, which cannot be converted. To port it by hand, "
            "see the table of keys in docs/migrating.md."
        )
    raise PackingError(
        f"{file} is neither an axolotl config, which has `base_model`, nor a LLaMA-Factory config, which has "
        "`model_name_or_path` and `dataset`. To port it by hand, see the table of keys in docs/migrating.md."
    )
