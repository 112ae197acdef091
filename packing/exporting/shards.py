"""Writing a model's weights as safetensors shards, with one shard in memory at a time."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from packing.storage.location import Location

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
METADATA = {"format": "pt"}  # transformers looks for it in each file

# Given the names of some of the model's tensors, it returns those tensors in their published layout.
ReadShard = Callable[[list[str]], dict[str, Tensor]]


def write_shards(shapes: Mapping[str, torch.Size], read_shard: ReadShard, out: Location, shard_bytes: int) -> None:
    """Write the tensors that `shapes` names to the folder `out`, with an index if they take more than one file."""
    shards = _divide_into_shards(shapes, shard_bytes)
    if len(shards) == 1:
        _write_file(read_shard(shards[0]), out / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, names in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = read_shard(names)
        _write_file(tensors, out / file_name)
        weight_map |= dict.fromkeys(tensors, file_name)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # before the next shard is read
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (out / INDEX_FILE).write(json.dumps(index, indent=2))


def layer_prefix(name: str) -> str:
    """A tensor's name up to its first number, such as "model.layers.3.". Outside the layers, the whole name."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


def group_by_layer(names: Iterable[str]) -> list[list[str]]:
    """The names of each layer's tensors. The published layout may join or split tensors, but only within a layer."""
    return [list(layer) for _, layer in groupby(sorted(names, key=layer_prefix), layer_prefix)]


def _divide_into_shards(shapes: Mapping[str, torch.Size], shard_bytes: int) -> list[list[str]]:
    """Fill each shard with whole layers, up to `shard_bytes` in float32. A larger layer gets a shard of its own."""
    shards: list[list[str]] = [[]]
    filled_bytes = 0
    for layer in group_by_layer(shapes):
        layer_bytes = sum(torch.float32.itemsize * shapes[name].numel() for name in layer)
        if shards[-1] and filled_bytes + layer_bytes > shard_bytes:
            shards.append([])
            filled_bytes = 0
        shards[-1] += layer
        filled_bytes += layer_bytes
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
