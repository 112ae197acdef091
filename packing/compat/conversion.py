"""How transformers renames, joins and splits the tensors of a model's files as it loads them, and the way back."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packing.compat.lookup import PrivateName

MODEL_CONVERSIONS = PrivateName("transformers.conversion_mapping:get_model_conversion_mapping")
WEIGHT_CONVERTER = PrivateName("transformers.core_model_loading:WeightConverter")
RENAME_SOURCE_KEY = PrivateName("transformers.core_model_loading:rename_source_key")
NATURAL_ORDER = PrivateName("transformers.core_model_loading:dot_natural_key")
REVERT_WEIGHT_CONVERSION = PrivateName("transformers.core_model_loading:revert_weight_conversion")
MAY_BE_MISSING = PrivateName("transformers:PreTrainedModel._keys_to_ignore_on_load_missing")


@dataclass(frozen=True)
class StoredPiece:
    """One stored tensor on its way into a converter."""

    name: str  # in the files
    renamed: str  # as the converter sees it
    pattern: str  # the converter's pattern that it matches


class Conversion:
    """Some tensors of the files, and the tensors of the model that they become. Most are one to one."""

    def __init__(self, stored_name: str, model_name: str) -> None:
        self.stored_names = [stored_name]
        self.model_names = [model_name]

    @property
    def only_renames(self) -> bool:
        return True

    def to_model(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert the stored tensors to the model's."""
        return {self.model_names[0]: stored[self.stored_names[0]]}

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's tensors to the stored ones."""
        return {self.stored_names[0]: tensors[self.model_names[0]]}


class _Rearrangement(Conversion):
    """A conversion that moves values, such as stacking a layer's experts."""

    def __init__(
        self, model: Any, converter: Any, first_name: str, pieces: list[StoredPiece], stored: Mapping[str, Tensor]
    ) -> None:
        self._model = model
        self._converter = converter
        self._first_name = first_name
        self._pieces = pieces
        self.stored_names = [piece.name for piece in pieces]
        self.model_names = list(self.to_model(stored))

    @property
    def only_renames(self) -> bool:
        return False

    def to_model(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for piece in self._pieces:
            converter.add_tensor(self._first_name, piece.name, piece.pattern, stored[piece.name])
        converted = converter.convert(self._first_name, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        model = copy.copy(self._model)
        model._weight_conversions = [self._converter]  # as if it had been loaded by this converter alone
        reverted = to_default_layout(model, {name: tensors[name] for name in self.model_names})
        # The loader adds or removes the base model's prefix as it needs to.
        prefix = f"{self._model.base_model_prefix}."
        stored_names = {piece.renamed.removeprefix(prefix): piece.name for piece in self._pieces}
        return {stored_names.get(name.removeprefix(prefix), name): tensor for name, tensor in reverted.items()}


def find_conversions(model: Any, stored_shapes: Mapping[str, torch.Size]) -> list[Conversion]:
    """Work out what `from_pretrained` does with tensors of these names and shapes. Those that it ignores are left out.

    `model` may be on the meta device.
    """
    rename = RENAME_SOURCE_KEY.get()
    transforms = MODEL_CONVERSIONS.get()(model)
    converters = [transform for transform in transforms if isinstance(transform, WEIGHT_CONVERTER.get())]
    renamings = [transform for transform in transforms if not isinstance(transform, WEIGHT_CONVERTER.get())]
    model_tensors = model.state_dict()

    conversions = []
    pieces_by_target: dict[str, list[StoredPiece]] = {}
    for name in sorted(stored_shapes, key=NATURAL_ORDER.get()):
        target, pattern = rename(name, renamings, converters, model.base_model_prefix, model_tensors)
        if target not in model_tensors and name in model_tensors:
            target, pattern = rename(name, [], [], model.base_model_prefix, model_tensors)
        if target not in model_tensors:
            continue
        if pattern is None:
            conversions.append(Conversion(name, target))
        else:
            renamed, _ = rename(name, renamings, [])
            pieces_by_target.setdefault(target, []).append(StoredPiece(name, renamed, pattern))

    for target, pieces in pieces_by_target.items():
        stored = {piece.name: torch.empty(stored_shapes[piece.name], device="meta") for piece in pieces}
        converter = next(converter for converter in converters if rename(pieces[0].renamed, [], [converter])[1])
        converter = _settle_transposes(converter, stored_shapes[pieces[0].name] == model_tensors[target].shape)
        if converter.operations:
            conversions.append(_Rearrangement(model, converter, target, pieces, stored))
        else:
            conversions.append(Conversion(pieces[0].name, target))
    return conversions


def _settle_transposes(converter: Any, has_model_shape: bool) -> Any:
    """Copy a converter, with each transpose that depends on the stored shape either made certain or removed.

    On the way back such a transpose would see the model's own shape, and so never be undone.
    """
    converter = copy.deepcopy(converter)
    for operation in list(converter.operations):
        if getattr(operation, "check_dims", False):
            operation.check_dims = False
            if has_model_shape:
                converter.operations.remove(operation)
    return converter


def to_default_layout(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename, split and join the model's tensors as `save_pretrained` does for a model that it did not load."""
    return REVERT_WEIGHT_CONVERSION.get()(model, dict(tensors))


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the model's class says that its files need not have this tensor."""
    MAY_BE_MISSING.get()
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())
