"""The tensors in a base model's files, by the names that they have there."""

import json
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from packing.compat.tokenization import optional_model_file
from packing.exporting.shards import INDEX_FILE, SINGLE_FILE
from packing.model.weights.load import stored_quantization
from packing.tokenization.model_source import ModelSource

# In the order in which transformers looks for them.
_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
_FP8_SCALE_SUFFIX = "_scale_inv"


class BaseFiles:
    """Reads safetensors or .bin files a tensor at a time. `shapes` is empty if the base has no weights."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.config = source.load_config()
        self.quantization = stored_quantization(self.config)
        self.shapes: dict[str, torch.Size] = {}
        self._paths: dict[str, str] = {}
        self._unmappable_file: dict[str, dict[str, Tensor]] = {}  # the last one that was read, by its path
        source.download_weights()
        for path in _find_weight_files(source, getattr(self.config, "transformers_weights", None)):
            shapes = self._list_shapes(path)
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def map(self, name: str) -> Tensor:
        """Return a tensor that is memory-mapped, so that only what is used of it is read. It must not be changed."""
        path = self._paths[name]
        if not path.endswith(".safetensors"):
            return self._open_bin(path)[name].detach()
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Read a tensor, or some of its rows, in the dtype that it is stored in. The file is not left mapped."""
        mapped = self.map(name)
        return (mapped[rows] if rows else mapped).clone(memory_format=torch.contiguous_format)

    def read_dequantized(self, name: str) -> Tensor:
        """Read a tensor. One that is stored in fp8 is multiplied by its scales, and comes in bfloat16."""
        tensor = self.read(name)
        if name + _FP8_SCALE_SUFFIX not in self.shapes:
            return tensor
        scales = self.read(name + _FP8_SCALE_SUFFIX).float()
        if block_size := self.quantization.get("weight_block_size"):
            for dim, size in zip((-2, -1), block_size, strict=True):
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, tensor.shape[dim])
        return (tensor.float() * scales).bfloat16()

    def is_fp8_scale(self, name: str) -> bool:
        return name.endswith(_FP8_SCALE_SUFFIX) and name.removesuffix(_FP8_SCALE_SUFFIX) in self.shapes

    def _list_shapes(self, path: str) -> dict[str, torch.Size]:
        if not path.endswith(".safetensors"):
            return {name: value.shape for name, value in self._open_bin(path).items() if isinstance(value, Tensor)}
        with safe_open(path, "pt") as file:
            return {name: torch.Size(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def _open_bin(self, path: str) -> dict[str, Tensor]:
        if zipfile.is_zipfile(path):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if path not in self._unmappable_file:  # torch's format before 1.6
            self._unmappable_file.clear()
            self._unmappable_file[path] = torch.load(path, map_location="cpu", weights_only=True)
        return self._unmappable_file[path]


def _find_weight_files(source: ModelSource, named_in_config: str | None) -> list[str]:
    """Return the local paths of the files that transformers loads the weights from."""
    for name in [named_in_config] if named_in_config else _WEIGHT_FILES:
        path = optional_model_file(source.name, name, source.revision)
        if not path:
            continue
        if not name.endswith(".index.json"):
            return [path]
        shard_names = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
        paths = [optional_model_file(source.name, shard_name, source.revision) for shard_name in shard_names]
        return [shard_path for shard_path in paths if shard_path]
    return []
