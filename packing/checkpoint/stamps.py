"""An exported model's stamp: which checkpoint's weights it holds, and which files of its folder are the export's."""

import json
import re
from typing import Any

import xxhash

from packing.checkpoint.record import Record
from packing.core.errors import PackingError
from packing.storage.location import Location

STAMP = "packing.json"  # written first, so even an export that was cut short is known to be ours
_MODEL_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
LAST_FILES = (_MODEL_CONFIG, _ADAPTER_CONFIG)  # written last, so either shows that the folder is whole

_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_TOKENIZER_AND_GENERATION = re.compile(r"(generation_config|tokenizer|tokenizer_config)\.json|chat_template\.jinja")

Stamp = dict[str, Any]


def stamp_of(record: Record, adapter: bool, into_original: bool = False) -> Stamp:
    """Make the stamp of an export: its identity, and what a run that starts from it must know of its weights."""
    stamp = _identity_of(record, adapter)
    lora = record.model.adapter
    if lora is None:
        return stamp
    stamp["adapters"] = list(lora.get("lineage", ()))
    if not adapter:
        stamp["adapters"] += lora.get("merged_in_base", ())
        stamp["merged_into_nf4"] = bool(record.model_settings.quantize) and not into_original
    return stamp


def adapters_in(stamp: Stamp) -> set[str]:
    """Return the ids of the adapters whose updates an export holds, as an adapter or merged.

    The checkpoint counts as one, since a checkpoint's adapter and its merge hold the same update.
    """
    return {stamp["checkpoint"], *stamp.get("adapters", ())}


def _identity_of(record: Record, adapter: bool) -> Stamp:
    """Identify the export of a checkpoint, as an adapter or as a whole model."""
    # The step is not enough: an earlier run in the same folder may have ended on it too.
    checksums = json.dumps(record.files, sort_keys=True)
    return {
        "step": record.cursor.step,
        "checkpoint": xxhash.xxh3_128_hexdigest(checksums.encode()),
        "adapter": adapter,
    }


def read_stamp(folder: Location) -> Stamp | None:
    """Return the folder's stamp, or None if it has none that can be read."""
    try:
        return json.loads((folder / STAMP).read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def is_exported(folder: Location, record: Record, adapter: bool) -> bool:
    """Return whether `folder` holds a whole export of this very checkpoint."""
    stamp = read_stamp(folder)
    last_file = _ADAPTER_CONFIG if adapter else _MODEL_CONFIG
    if not stamp or not (folder / last_file).exists():
        return False
    return all(stamp.get(key) == value for key, value in _identity_of(record, adapter).items())


def refuse_foreign_model(folder: Location) -> None:
    """Raise if an export to `folder` would overwrite something that no export wrote."""
    if folder.is_file():
        raise _foreign_file_error(folder)
    if read_stamp(folder):
        return
    for name in folder.children():
        if name in LAST_FILES or _WEIGHTS.fullmatch(name) or _TOKENIZER_AND_GENERATION.fullmatch(name):
            raise _foreign_file_error(folder / name)


def begin_export(folder: Location, stamp: Stamp, names: list[str]) -> None:
    """Delete an earlier export's files and no others, and stamp the folder. `names`: all to come but the weights."""
    refuse_foreign_model(folder)
    earlier_stamp = read_stamp(folder) or {}
    earlier_names = earlier_stamp.get("files", [])
    for name in LAST_FILES:  # these first, so that a folder which is half emptied does not look whole
        (folder / name).delete()
    for name in folder.files():
        if name in earlier_names or _WEIGHTS.fullmatch(name):
            (folder / name).delete()
    (folder / STAMP).write(json.dumps(stamp | {"files": names}))


def _foreign_file_error(file: Location) -> PackingError:
    return PackingError(
        f"{file} was not written by this run, which would overwrite it. Move it, or name another folder."
    )
