"""Telling, without torch, which step an exported model is of."""

import json

from packing.storage import Location

STAMP = "packing.json"
LAST_FILES = ("config.json", "adapter_config.json")  # written last, so either shows that the folder is whole


def exported_step(folder: Location) -> int | None:
    """The step of the model in `folder`, if it is whole."""
    whole = (folder / STAMP).exists() and any((folder / name).exists() for name in LAST_FILES)
    return json.loads((folder / STAMP).read())["step"] if whole else None
