"""Reading single tensors of a base model as the model has them, without loading the model."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.exporting.base_files import BaseFiles
from packing.exporting.layout import Layout
from packing.model.weights.load import load_model
from packing.model.weights.reward_model import SCORE_WEIGHT
from packing.model.weights.ties import end_weight_names


class BaseWeights:
    """The base model's tensors, by the names that they have in the model.

    `skeleton` is the model on the meta device. Only a base that is stored quantized, or whose files lack a weight that
    transformers makes up, is loaded whole.
    """

    def __init__(self, files: BaseFiles, skeleton: PreTrainedModel) -> None:
        self._files = files
        self._layout = Layout(skeleton, files.shapes)
        self.vocab_size: int = files.config.get_text_config().vocab_size
        self.quantization = files.quantization

        lacking = [self._layout.tensors[name] for name in self._layout.names_without_source() if name != SCORE_WEIGHT]
        self._whole_model: PreTrainedModel | None = None
        if self.quantization or any(isinstance(tensor, nn.Parameter) for tensor in lacking):
            source = files.source
            self._whole_model = load_model(source.name, files.config, "auto", source.named_class, **source.options)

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

        conversion, converted_name = self._layout.source_of(name)
        if conversion.only_renames:
            return self._files.read(conversion.stored_names[0], rows)
        stored = {stored_name: self._files.read(stored_name) for stored_name in conversion.stored_names}
        tensor = conversion.to_model(stored)[converted_name]
        return tensor[rows] if rows else tensor


def stores_two_ends(files: BaseFiles, skeleton: PreTrainedModel) -> bool:
    """Whether the files have an embedding and a head that differ. If so, transformers does not tie them."""
    ends = end_weight_names(skeleton)
    conversions = Layout(skeleton, files.shapes).conversions
    stored = [conversion.stored_names[0] for conversion in conversions if conversion.model_names[0] in ends]
    return len(stored) == 2 and not torch.equal(files.map(stored[0]), files.map(stored[1]))
