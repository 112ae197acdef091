"""An exported model's stamp: which weights it holds, and which of its folder's files are the export's own."""

import json
import re
from typing import Any

import xxhash

from packing.core.errors import PackingError
from packing.storage.location import Location

STAMP = "packing.json"  # written first
LAST_FILES = ("config.json", "adapter_config.json")  # written last, so either shows that the folder is whole
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_OTHERS = re.compile(r"(generation_config|tokenizer|tokenizer_config)\.json|chat_template\.jinja")


def stamp_of(record: dict[str, Any], adapter: bool) -> dict[str, Any]:
    """A step's number is not enough: an earlier run in the same folder may have ended on it too."""
    checkpoint = xxhash.xxh3_128_hexdigest(json.dumps(record.get("files"), sort_keys=True).encode())
    return {"step": record["cursor"]["step"], "checkpoint": checkpoint, "adapter": adapter}


def read_stamp(folder: Location) -> dict[str, Any] | None:
    try:
        return json.loads((folder / STAMP).read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def is_exported(folder: Location, record: dict[str, Any], adapter: bool) -> bool:
    stamp = read_stamp(folder)
    if not stamp or not (folder / LAST_FILES[adapter]).exists():
        return False
    if "checkpoint" not in stamp:  # version 1 has only the step, and is believed of a checkpoint as old as itself
        return stamp["step"] == record["cursor"]["step"] and "digest" not in record["model"]
    return stamp_of(record, adapter).items() <= stamp.items()


def refuse_foreign_model(folder: Location, begun: bool) -> None:
    """`begun`: the run has a checkpoint, so weights with no config may be an export of version 1 that was cut short."""
    names = [] if folder.is_file() or read_stamp(folder) else folder.children()
    theirs = [e for e in names if e in LAST_FILES or (not begun and (_WEIGHTS.fullmatch(e) or _OTHERS.fullmatch(e)))]
    if theirs or folder.is_file():
        raise PackingError(
            f"{folder / next(iter(theirs), '')} was not written by this run, which would overwrite it. "
            "Move it, or give another run.dir."
        )


def begin_export(folder: Location, stamp: dict[str, Any], names: list[str]) -> None:
    """Delete an earlier export's files, and no others. `names` are those to come, but for the weights."""
    refuse_foreign_model(folder, begun=True)
    earlier = (read_stamp(folder) or {}).get("files", [])
    for name in (*LAST_FILES, *(each for each in folder.files() if each in earlier or _WEIGHTS.fullmatch(each))):
        (folder / name).delete()
    (folder / STAMP).write(json.dumps(stamp | {"files": names}))
