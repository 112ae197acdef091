"""Converting a config in the working directory, and reading the result as a user would."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from packing import load_config
from packing.api.port import port_config
from packing.config.schema import Config
from packing.porting.convert import convert

AXOLOTL = {
    "base_model": "org/model",
    "datasets": [{"path": "org/chats", "type": "chat_template"}],
    "learning_rate": 1e-4,
}
LLAMA_FACTORY = {"model_name_or_path": "org/model", "dataset": "org/rows", "dataset_dir": "ONLINE"}


class Ported(NamedTuple):
    file: Path
    config: Config
    report: str
    fates: dict[str, str]  # by the original's key


def ported(original, gpus=None):
    """Convert a config that is given as a dict, as text, as bytes, or as the path of its file."""
    folder = Path(tempfile.mkdtemp(dir="."))
    if not isinstance(original, Path):
        content = yaml.safe_dump(original, sort_keys=False) if isinstance(original, dict) else original
        original = Path("original.yaml")
        original.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = folder / "new.yaml"
    report = port_config(str(original), str(file), gpus)
    entries = convert(str(original), str(file), gpus).entries
    return Ported(file, load_config(file), report, {key: entry.fate.name for key, entry in entries.items()})


def save_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))
    return str(path)


def value_of(config, dotted_key):
    node = config.saved()
    for part in dotted_key.split("."):
        node = node[int(part) if part.isdecimal() else part]
    return node


def supervised(tokenizer, *pieces):
    """Give the ids and labels of prompts and answers in turn, each tokenized alone, as both trainers do."""
    ids = []
    labels = []
    for number, piece in enumerate(pieces):
        piece_ids = tokenizer.encode(piece, add_special_tokens=False)
        ids += piece_ids
        labels += piece_ids if number % 2 else [-100] * len(piece_ids)
    return ids, labels
