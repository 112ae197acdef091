"""The check before step 1 that the model is its base, and that an export of it would be the base again."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from packing.compat.conversion import Conversion, may_be_missing
from packing.exporting.base_files import BaseFiles
from packing.exporting.layout import BaseTensors, Layout
from packing.model.weights.ties import end_weight_names
from packing.model.weights.towers import parked_tensors

_SAMPLES = 64  # values of each tensor
# A weight may have been rounded twice: to the dtype that the config names, and to the compute precision.
_ROUNDING = torch.finfo(torch.bfloat16).eps
_UNDERFLOW = 1e-7  # float16 has nothing between 0 and 6e-8
_ADAPTER_WEIGHT = re.compile(r"\.lora_\w+\.default")
_ADAPTER_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_LAYER_PREFIX = re.compile(r"^.*?\.\d+\.")


class Mismatch(Exception):
    """The model or its export would differ from the base. The message names a tensor."""


@dataclass(frozen=True)
class Sample:
    """A tensor of the model that will train. One in 4 bits has neither shape nor values."""

    shape: torch.Size | None
    values: Tensor | None  # at `_sample_places`


@dataclass(frozen=True)
class _Trail:
    """Where some of a conversion's sampled values lie in one of its stored tensors."""

    piece: int  # among the conversion's stored tensors
    places: Tensor  # flat, in that tensor
    samples: Tensor  # among the samples of all the conversion's model tensors


@torch.no_grad()
def sample_model(model: nn.Module, has_trained: bool) -> dict[str, Sample]:
    """Sample every tensor, by the name that it has without an adapter. Under FSDP every rank must call it.

    With `has_trained`, the weights that train have left the base's values already, and only their shapes are taken.
    """
    samples = {}
    for name, tensor in (model.state_dict(keep_vars=True) | parked_tensors(model)).items():
        if _ADAPTER_WEIGHT.search(name) or tensor.is_meta:  # only the first rank has the parked towers
            continue
        values = None
        if not (has_trained and tensor.requires_grad):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            values = _take(whole, _sample_places(whole.numel()))
        samples[name] = Sample(tensor.shape, values)
        samples[_ADAPTER_WRAPPERS.sub("", name)] = samples[name]
    # A 4-bit layer has codes in place of its weight. Those of a parked tower are known by that name alone.
    for name in [name for name in samples if name.endswith(".codes")]:
        samples.setdefault(name.removesuffix("codes") + "weight", Sample(shape=None, values=None))
        samples.setdefault(name.removesuffix(".codes"), Sample(shape=None, values=None))  # a stack of experts
    return samples


def check_model_fits(layout: Layout, samples: dict[str, Sample]) -> None:
    """Raise unless the export's config describes the sampled model, and the export has a place for every weight."""
    for name, tensor in layout.tensors.items():
        if name not in samples:
            raise Mismatch(f"the model that would train has no {name}")
        shape = samples[name].shape
        if shape is not None and shape != tensor.shape:
            raise Mismatch(f"{name} is {list(shape)} in the model, and {list(tensor.shape)} by the export's config")
    for name in layout.names_without_source():
        if isinstance(layout.tensors[name], nn.Parameter):
            raise Mismatch(f"an export would lack {name}")


def check_names_and_shapes(layout: Layout, base: BaseFiles, tensors: BaseTensors) -> None:
    """Raise unless an export would have the base's tensors, by name and shape."""
    exported_names: set[str] = set()
    for conversion in layout.conversions:
        exported = conversion.to_stored(layout.tensors)
        exported_names.update(exported)
        if _is_quantized(base, conversion):
            continue
        for name, tensor in exported.items():
            if name in tensors.loaded:
                _check_shape(layout, name, tensor.shape, tensors.loaded[name])
            elif not may_be_missing(layout.skeleton, conversion.model_names[0]):
                raise Mismatch(f"an export would have {name}, which the base has not")
    if lost := tensors.loaded.keys() - exported_names:
        raise Mismatch(f"an export would lack {min(lost)}")


def check_values(layout: Layout, samples: dict[str, Sample], base: BaseFiles, fresh_tokens: Collection[int]) -> None:
    """Raise unless an export would put each sampled value where the base has that value."""
    trails: dict[tuple, list[_Trail]] = {}
    for conversion in layout.conversions:
        if conversion.stored_names[0] not in base.shapes or _is_quantized(base, conversion):
            continue
        # Layers of one kind share their trails, which take the memory of one layer's tensors to find.
        kind: tuple = tuple((_LAYER_PREFIX.sub("", name), base.shapes[name]) for name in conversion.stored_names)
        kind += tuple(layout.tensors[name].shape for name in conversion.model_names)
        if conversion.only_renames or kind not in trails:
            trails[kind] = _follow_samples(layout, conversion)
        _compare_values(layout, conversion, trails[kind], samples, base, fresh_tokens)


def _is_quantized(base: BaseFiles, conversion: Conversion) -> bool:
    """Whether the stored values are codes. bitsandbytes may label its bytes as any dtype."""
    if not base.quantization:
        return False
    name = conversion.stored_names[0]
    if name not in base.shapes:  # the codes have a name of their own
        return True
    stored = base.map(name)
    return stored.dtype.itemsize == 1 or not stored.is_floating_point() or f"{name}.absmax" in base.shapes


def _check_shape(layout: Layout, name: str, shape: torch.Size, stored_shape: torch.Size) -> None:
    vocab_size = layout.skeleton.config.get_text_config().vocab_size
    has_new_rows = shape[:1] == (vocab_size,) and shape[1:] == stored_shape[1:] and shape[:1] > stored_shape[:1]
    if shape != stored_shape and not has_new_rows:
        raise Mismatch(f"{name} would be {list(shape)} in an export, and is {list(stored_shape)} in the base")


def _follow_samples(layout: Layout, conversion: Conversion) -> list[_Trail]:
    """Find where the sampled values are stored, by exporting tensors that have a number at each sampled place."""
    if conversion.only_renames:
        places = _sample_places(layout.count_values(conversion))
        return [_Trail(piece=0, places=places, samples=torch.arange(len(places)))]

    marked = {}
    count = 0
    for name in conversion.model_names:
        marked[name] = torch.zeros(layout.tensors[name].shape, dtype=torch.int16)
        places = _sample_places(marked[name].numel())
        marked[name].view(-1)[places] = torch.arange(count + 1, count + 1 + len(places), dtype=torch.int16)
        count += len(places)
    stored = conversion.to_stored(marked)
    for name, tensor in conversion.to_model(stored).items():  # the way by which a merge reads the base
        if not torch.equal(tensor, marked[name]):
            raise Mismatch(f"{name} would not be loaded from an export as it was written")

    trails = []
    for piece, name in enumerate(conversion.stored_names):
        numbers = stored[name].flatten()
        places = numbers.nonzero().flatten()
        if len(places):
            trails.append(_Trail(piece, places, samples=numbers[places].long() - 1))
    return trails


def _compare_values(
    layout: Layout,
    conversion: Conversion,
    trails: list[_Trail],
    samples: dict[str, Sample],
    base: BaseFiles,
    fresh_tokens: Collection[int],
) -> None:
    # A tied weight is exported from its first name, and trains under both.
    exported_from = [layout.first_name[name] for name in conversion.model_names]
    for names in {tuple(conversion.model_names), tuple(exported_from)}:
        sampled = [values for name in names if (values := samples[name].values) is not None]
        if len(sampled) < len(names):
            return
        values = torch.cat(sampled)
        for trail in trails:
            stored_name = conversion.stored_names[trail.piece]
            stored = base.map(stored_name)
            is_unchanged = trail.places < stored.numel()
            if fresh_tokens and _has_a_row_for_each_token(layout, names[0]):
                rows = trail.places // stored.shape[1:].numel()
                is_unchanged &= ~torch.isin(rows, torch.tensor(list(fresh_tokens)))
            expected = _take(stored, trail.places[is_unchanged])
            actual = values[trail.samples[is_unchanged]]
            if not torch.allclose(actual, expected, rtol=_ROUNDING, atol=_UNDERFLOW, equal_nan=True):
                raise Mismatch(f"{names[0]} does not have the values of the base's {stored_name}")


def _has_a_row_for_each_token(layout: Layout, name: str) -> bool:
    return name.replace(".bias", ".weight") in end_weight_names(layout.skeleton)


def _sample_places(count: int) -> Tensor:
    """Choose flat places in a tensor of `count` values. They depend on nothing else."""
    if count <= _SAMPLES:
        return torch.arange(count)
    return torch.randint(count, (_SAMPLES,), generator=torch.Generator().manual_seed(0)).unique()


def _take(tensor: Tensor, places: Tensor) -> Tensor:
    """Return the values at flat places, in float32 on the CPU."""
    return tensor.detach().reshape(-1)[places.to(tensor.device)].float().cpu()
