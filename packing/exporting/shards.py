"""Writing a model's weights as safetensors shards, with one shard in memory at a time."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from packing.storage.location import Location

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
METADATA = {"format": "pt"}  # transformers looks for it in each file

Part = TypeVar("Part")


def write_shards(
    parts: Mapping[Part, int], read_shard: Callable[[list[Part]], dict[str, Tensor]], out: Location, shard_bytes: int
) -> None:
    """Write weights to the folder `out`, with an index if they take more than one file.

    `parts` are what can be made on its own, each with its number of values. `read_shard` makes some parts' tensors.
    """
    shards = _divide_into_shards(parts, shard_bytes)
    if len(shards) == 1:
        _write_file(read_shard(shards[0]), out / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = read_shard(shard)
        _write_file(tensors, out / file_name)
        weight_map |= dict.fromkeys(tensors, file_name)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # before the next shard is read
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (out / INDEX_FILE).write(json.dumps(index, indent=2))


def _divide_into_shards(parts: Mapping[Part, int], shard_bytes: int) -> list[list[Part]]:
    """Fill each shard up to `shard_bytes` in float32. A larger part gets a shard of its own."""
    shards: list[list[Part]] = [[]]
    filled_bytes = 0
    for part, values in parts.items():
        part_bytes = torch.float32.itemsize * values
        if shards[-1] and filled_bytes + part_bytes > shard_bytes:
            shards.append([])
            filled_bytes = 0
        shards[-1].append(part)
        filled_bytes += part_bytes
    return shards


def _write_file(tensors: dict[str, Tensor], file: Location) -> None:
    """safetensors writes only to a local path, so a file for object storage passes through a temporary one."""
    if file.is_local:
        file.parent.make_folder()
        _save(tensors, file.path)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file.name)
        _save(tensors, str(path))
        with path.open("rb") as source:
            file.upload(source)


def _save(tensors: dict[str, Tensor], path: str) -> None:
    """`save_file` writes straight from the tensors' memory, with no second copy."""
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, METADATA)
    except SafetensorError as error:  # this is how it reports a full disk
        raise OSError(str(error)) from None
