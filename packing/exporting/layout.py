"""The layout of an export: which tensors its files have, and how each is made from the model's.

The base's files lead. Their names and shapes are matched to the model as transformers does when it loads them, and an
export goes the same way back.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from packing.compat.conversion import Conversion, find_conversions, to_default_layout
from packing.exporting.base_files import BaseFiles
from packing.exporting.config_files import is_decoder_alone
from packing.model.weights.load import new_model


@dataclass(frozen=True)
class BaseTensors:
    """What an export has to know of the base's tensors. A checkpoint holds it, since the base may be gone by then."""

    # The stored tensors that the model is made of. Empty: there are none to follow.
    loaded: dict[str, torch.Size] = field(default_factory=dict)
    # Those that transformers ignores, which are carried over, with the shapes that they have in an export.
    unloaded: dict[str, torch.Size] = field(default_factory=dict)
    untied: bool = False  # the head has a weight of its own, whatever the config says

    def read_unloaded(self, base: BaseFiles, name: str) -> Tensor:
        """Read a tensor to carry over. If it has a row for each token, new tokens get the mean of the others'."""
        tensor = base.read_dequantized(name)
        if tensor.shape == self.unloaded[name]:
            return tensor
        mean = tensor.mean(dim=0, dtype=torch.float32).to(tensor.dtype)
        return torch.cat([tensor, mean.expand(self.unloaded[name][0] - len(tensor), -1)])

    def to_json(self) -> bytes:
        return json.dumps({"loaded": self.loaded, "unloaded": self.unloaded, "untied": self.untied}).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "BaseTensors":
        fields = json.loads(data)
        return cls(
            loaded={name: torch.Size(shape) for name, shape in fields["loaded"].items()},
            unloaded={name: torch.Size(shape) for name, shape in fields["unloaded"].items()},
            untied=fields["untied"],
        )


def survey_base(base: BaseFiles, skeleton: PreTrainedModel, untied: bool) -> BaseTensors:
    """Sort the base's tensors into those that load into `skeleton` and those that are carried over.

    Three kinds are in neither: tensors that model.overrides has removed, a quantized base's scales, and the layers that
    predict tokens in the base of a reward model.
    """
    if is_decoder_alone(skeleton, base.config, base.source):
        return BaseTensors(untied=untied)
    loaded = _names_that_load(skeleton, base.shapes)
    source = base.source
    unloaded = [] if source.score_head else [name for name in base.shapes if name not in loaded]
    if unloaded and source.overrides:
        config = replace(source, overrides={}).load_config()
        original = new_model(config, "meta", source.trust_remote_code, source.named_class)
        loaded_by_original = _names_that_load(original, base.shapes)
    else:
        loaded_by_original = set()
    unloaded = [name for name in unloaded if name not in loaded_by_original]
    if base.quantization:
        modules = {_module_of(name) for name in loaded | loaded_by_original}
        unloaded = [name for name in unloaded if _module_of(name) not in modules and not base.is_fp8_scale(name)]

    # DeepSeek's multi-token prediction layer has an embedding and a head of its own, which grow with the model's.
    end_shape = skeleton.get_input_embeddings().weight.shape
    base_end_shape = (base.config.get_text_config().vocab_size, *end_shape[1:])
    return BaseTensors(
        loaded={name: shape for name, shape in base.shapes.items() if name in loaded},
        unloaded={name: end_shape if base.shapes[name] == base_end_shape else base.shapes[name] for name in unloaded},
        untied=untied,
    )


def _names_that_load(skeleton: PreTrainedModel, shapes: Mapping[str, torch.Size]) -> set[str]:
    return {name for conversion in find_conversions(skeleton, shapes) for name in conversion.stored_names}


def _module_of(name: str) -> str:
    """Return the module that a stored tensor belongs to. bitsandbytes has names such as "q_proj.weight.absmax"."""
    module, has_suffix, _ = name.partition(".weight.")
    return module if has_suffix else name.rpartition(".")[0]


class Layout:
    """The conversions between a model and stored tensors of these shapes. `skeleton` is on the meta device."""

    def __init__(self, skeleton: PreTrainedModel, stored_shapes: Mapping[str, torch.Size]) -> None:
        self.skeleton = skeleton
        self.tensors: dict[str, Tensor] = skeleton.state_dict(keep_vars=True)  # a tied weight is there twice
        self.conversions = find_conversions(skeleton, stored_shapes)

        # A checkpoint has a tied weight once, under its first name.
        first_names: dict[int, str] = {}
        self.first_name = {name: first_names.setdefault(id(tensor), name) for name, tensor in self.tensors.items()}
        self._sources: dict[str, tuple[Conversion, str]] = {}
        for conversion in self.conversions:
            for name in conversion.model_names:
                self._sources.setdefault(self.first_name.get(name, name), (conversion, name))

    @classmethod
    def for_export(cls, skeleton: PreTrainedModel, stored_shapes: Mapping[str, torch.Size]) -> "Layout":
        """Follow the base's files, and add the weights that they lack. With no files, do as transformers would."""
        layout = cls(skeleton, stored_shapes)
        lacking = {name: layout.tensors[name] for name in layout.names_without_source()}
        if not stored_shapes:
            return cls(skeleton, _shapes_of(to_default_layout(skeleton, lacking)))
        lacking = {name: tensor for name, tensor in lacking.items() if isinstance(tensor, torch.nn.Parameter)}
        if not lacking:
            return layout

        renaming = next(conversion for conversion in layout.conversions if conversion.only_renames)
        stored_name = renaming.stored_names[0]
        model_name = renaming.model_names[0]
        prefix = f"{skeleton.base_model_prefix}."
        if model_name == prefix + stored_name:
            # It was saved without a head, as GPT-2 is. Beside a head, transformers 4 needs the prefix.
            stored_shapes = {prefix + name: shape for name, shape in stored_shapes.items()}
        elif model_name != stored_name:
            lacking = to_default_layout(skeleton, lacking)
        return cls(skeleton, {**stored_shapes, **_shapes_of(lacking)})

    @classmethod
    def as_named(cls, skeleton: PreTrainedModel, shapes: Mapping[str, torch.Size]) -> "Layout":
        """Store tensors of these shapes under the names that they have, which need not be the skeleton's."""
        layout = cls(skeleton, {})
        layout.tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        layout.first_name = {name: name for name in shapes}
        layout.conversions = [Conversion(name, name) for name in shapes]
        return layout

    def source_of(self, name: str) -> tuple[Conversion, str]:
        """Return the conversion that makes a tensor of the model, and the name under which it makes it."""
        return self._sources[self.first_name[name]]

    def names_without_source(self) -> list[str]:
        """Return the model's tensors that no stored tensor becomes."""
        return [name for name in dict.fromkeys(self.first_name.values()) if name not in self._sources]

    def count_values(self, conversion: Conversion) -> int:
        return sum(self.tensors[name].numel() for name in conversion.model_names)

    def make_stored(
        self, conversions: Iterable[Conversion], read: Callable[[list[str]], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Make these conversions' stored tensors. `read` gives all their model tensors at once, by first name."""
        conversions = list(conversions)
        uses = [self.first_name[name] for conversion in conversions for name in conversion.model_names]
        tensors = read(list(dict.fromkeys(uses)))
        stored: dict[str, Tensor] = {}
        for conversion in conversions:
            inputs = {}
            for name in conversion.model_names:
                first_name = uses.pop(0)
                # safetensors refuses two names for the same memory. The last use frees the tensor as it is converted.
                inputs[name] = tensors[first_name].clone() if first_name in uses else tensors.pop(first_name)
            stored |= {name: tensor.contiguous() for name, tensor in conversion.to_stored(inputs).items()}
        return stored


def _shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
