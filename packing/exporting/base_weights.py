"""Reading single tensors of a base model, without loading the model."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from packing.compat.weights import optional_model_file, to_published_layout
from packing.exporting.shards import INDEX_FILE, SINGLE_FILE, layer_prefix
from packing.model.weights.load import load_model, stored_quantization
from packing.tokenization.model_source import ModelSource


@dataclass(frozen=True)
class _StoredTensor:
    path: str  # of its file
    name: str  # in that file


class BaseWeights:
    """The base model's tensors, by the names that they have in the model.

    `skeleton` is the model on the meta device, and `tensors` are its tensors by name. The files are read a tensor at a
    time, and are not left mapped. Only a base that is stored quantized, or whose tensors cannot all be found in
    safetensors files, is loaded whole.
    """

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
        self._skeleton = skeleton
        self._tensors = tensors
        self._stored = _list_stored_tensors(source, skeleton.base_model_prefix)

        config = source.load_config()
        self.vocab_size: int = config.get_text_config().vocab_size
        self.quantization = stored_quantization(config)
        self._whole_model: PreTrainedModel | None = None
        if self.quantization or not to_published_layout(skeleton, tensors).keys() <= self._stored.keys():
            self._whole_model = load_model(source.name, config, "auto", source.named_class, **source.options)

    @property
    def is_loaded_whole(self) -> bool:
        """If so, `read` returns the model's own tensors, which must not be changed."""
        return self._whole_model is not None

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Read a tensor, or some of its rows, in the dtype that it is stored in."""
        if self._whole_model is not None:
            module_name, _, attribute = name.rpartition(".")
            tensor = getattr(self._whole_model.get_submodule(module_name), attribute).detach()
            return tensor[rows] if rows else tensor

        prefix = layer_prefix(name)
        layer = {other: tensor for other, tensor in self._tensors.items() if layer_prefix(other) == prefix}
        for published_name, tensor in to_published_layout(self._skeleton, layer).items():
            if tensor is self._tensors[name]:  # it is only renamed
                return self._read_stored(published_name, rows)
        tensor = self._gather_pieces(name, layer)
        return tensor[rows] if rows else tensor

    def _gather_pieces(self, name: str, layer: dict[str, Tensor]) -> Tensor:
        """Read a tensor that is published in pieces, as stacked experts are, or as a piece of a larger one.

        The tensor's elements are numbered from 1, and all others of its layer get 0. Converting those numbers to the
        published layout shows where each element is stored.
        """
        shape = layer[name].shape
        count = shape.numel()
        number_dtype = torch.int32 if count < 2**31 - 1 else torch.int64
        numbers = {other: torch.zeros((), dtype=torch.int32).expand(tensor.shape) for other, tensor in layer.items()}
        numbers[name] = torch.arange(1, count + 1, dtype=number_dtype).view(shape)

        elements = None  # [1 + count]: other tensors' elements all land on the first
        for published_name, places in to_published_layout(self._skeleton, numbers).items():
            if places.any():
                piece = self._read_stored(published_name)
                if elements is None:
                    elements = piece.new_zeros(1 + count)
                elements[places.flatten()] = piece.flatten().to(elements.dtype)
        assert elements is not None, f"{name} is in none of the published tensors"
        return elements[1:].view(shape)

    def _read_stored(self, published_name: str, rows: slice | None = None) -> Tensor:
        stored = self._stored[published_name]
        with safe_open(stored.path, "pt") as file:
            mapped = file.get_slice(stored.name)[rows] if rows else file.get_tensor(stored.name)
            return mapped.clone()


def _list_stored_tensors(source: ModelSource, base_model_prefix: str) -> dict[str, _StoredTensor]:
    """Where each tensor of the base's safetensors files lies, by its published name."""
    file_names = [SINGLE_FILE]
    index_path = optional_model_file(source.name, INDEX_FILE, source.revision)
    if index_path:
        file_names = sorted(set(json.loads(Path(index_path).read_bytes())["weight_map"].values()))

    stored = {}
    for file_name in file_names:
        path = optional_model_file(source.name, file_name, source.revision)
        if not path:
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                stored[name] = _StoredTensor(path, name)
                stored[f"{base_model_prefix}.{name}"] = stored[name]  # some, such as GPT-2, are saved without a head
    return stored
