"""Writing a checkpoint as a `from_pretrained` folder. A LoRA run is written as an adapter, or merged."""

import functools
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from packing.checkpoint.changes import other_base
from packing.checkpoint.record import Record
from packing.checkpoint.stamps import LAST_FILES, begin_export, stamp_of
from packing.compat.conversion import Conversion
from packing.core.errors import PackingError
from packing.engine.state import MODEL
from packing.exporting.adapter_files import AdapterFiles
from packing.exporting.base_files import BaseFiles
from packing.exporting.base_weights import stores_two_ends
from packing.exporting.config_files import CONFIG, describe_weights
from packing.exporting.layout import BaseTensors, Layout, survey_base
from packing.exporting.merge import MergedModel, open_base
from packing.exporting.shards import write_shards
from packing.model.weights.load import new_model
from packing.model.weights.ties import end_weight_names, is_tied, untie
from packing.storage.location import Location, writing_to
from packing.tokenization.model_source import ModelSource

PRETRAINED = "pretrained"  # the folder in a checkpoint with the config, the generation config and the tokenizer
BASE_TENSORS = "base_tensors.json"  # in that folder: a `BaseTensors`
UNLOADED = "unloaded/"  # in a full run's checkpoint, the prefix of the base's tensors that transformers does not load
_SHARD_BYTES = 1 << 30  # an export holds one shard in memory
_DTYPES = ("float32", "bfloat16", "float16")
_PREDICTION_LAYER = re.compile(r"mtp|nextn")

ReadTensors = Callable[[list[str], torch.dtype], dict[str, Tensor]]


class Exportable(Protocol):
    """What an export reads of a checkpoint. A `TensorStore` is one."""

    def shapes(self) -> dict[str, Any]:
        """Return something with a `size` and a `properties.dtype` for each tensor, by name."""

    def load(self, tensors: dict[str, Tensor], alone: bool = False) -> None:
        """Fill the tensors in place."""

    def read_folder(self, name: str) -> dict[str, bytes]:
        """Return the files in a subfolder, by their names there."""


def check_dtype(dtype: str, option: str) -> None:
    """Raise unless an export can have this precision. `option` names it in the message."""
    if dtype not in _DTYPES:
        raise PackingError(f"{option} should be one of {', '.join(_DTYPES)}, not {dtype}.")


def write_model(
    store: Exportable,
    record: Record,
    out: Location,
    dtype: str = "float32",
    adapter: bool = False,
    source: ModelSource | None = None,
    into_original: bool = False,
    adapter_files: AdapterFiles | None = None,
) -> None:
    """Write the checkpoint in `store` to the folder `out`.

    A LoRA run is merged into its base, unless `adapter` is set. `source` says where that base is now, if it has moved.
    `into_original` merges a QLoRA run into the base's own weights, and not into the rounded ones that it trained on.
    A caller that exports one adapter again and again gives the same `adapter_files` each time.
    """
    source = source or record.model.source
    torch_dtype = getattr(torch, dtype)
    files = store.read_folder(PRETRAINED)
    trained = _CheckpointTensors(store, MODEL)
    base_tensors = BaseTensors.from_json(files.pop(BASE_TENSORS)) if BASE_TENSORS in files else None

    weights = None
    if record.model.adapter is None:
        weights = _full_weights(files, source, record, trained, base_tensors, _CheckpointTensors(store, UNLOADED))
    elif not adapter:
        weights = _merged_weights(files, source, record, trained, base_tensors, into_original)
    else:
        skeleton = functools.partial(make_skeleton, files, source, untied=bool(base_tensors and base_tensors.untied))
        values = trained.read(list(trained.shapes), torch_dtype)
        files |= (adapter_files or AdapterFiles()).make(skeleton, record.model, source, values)
        del files[CONFIG]  # with it, transformers would look for whole weights
    if weights:
        has_all_of_base = bool(base_tensors and base_tensors.loaded) and not record.model_settings.from_scratch
        lacks_prediction_layers = not has_all_of_base and not weights.has_prediction_layers()
        describe_weights(files, dtype, weights.breaks_tie, lacks_prediction_layers)

    with writing_to(out):
        begin_export(out, stamp_of(record, adapter, into_original), list(files))
        if weights:
            write_shards(weights.parts(), functools.partial(weights.read_shard, dtype=torch_dtype), out, _SHARD_BYTES)
        # The config comes last, so a folder that was cut short does not load.
        for name in sorted(files, key=lambda name: name in LAST_FILES):
            (out / name).write(files[name])


def make_skeleton(files: dict[str, bytes], source: ModelSource, untied: bool) -> PreTrainedModel:
    """Make the model that `files` describe, on the meta device. With `untied`, its head has a weight of its own."""
    source.register()
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if name == CONFIG or name.endswith(".py"):
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        source.choose_head(config)
        if untied:
            untie(config)
        return new_model(config, "meta", source.trust_remote_code, source.named_class)


@dataclass(frozen=True)
class _Weights:
    """The tensors of an export: the model's, and those of the base that are carried over."""

    layout: Layout
    read_model: ReadTensors  # by their names in the model
    unloaded: dict[str, torch.Size]
    read_unloaded: ReadTensors
    breaks_tie: bool = False

    def has_prediction_layers(self) -> bool:
        """Whether there may be multi-token prediction layers. DeepSeek names its own as one more ordinary layer."""
        return bool(self.unloaded) or any(_PREDICTION_LAYER.search(name) for name in self.layout.tensors)

    def parts(self) -> dict[Conversion | str, int]:
        """Return what can be made on its own, with its number of values. A name stands for an unloaded tensor."""
        parts: dict[Conversion | str, int] = {}
        for conversion in self.layout.conversions:
            parts[conversion] = self.layout.count_values(conversion)
        for name, shape in self.unloaded.items():
            parts[name] = shape.numel()
        return parts

    def read_shard(self, parts: list[Conversion | str], dtype: torch.dtype) -> dict[str, Tensor]:
        conversions = [part for part in parts if isinstance(part, Conversion)]
        tensors = self.layout.make_stored(conversions, lambda names: self.read_model(names, dtype))
        return tensors | self.read_unloaded([part for part in parts if isinstance(part, str)], dtype)


def _full_weights(
    files: dict[str, bytes],
    source: ModelSource,
    record: Record,
    trained: "_CheckpointTensors",
    base_tensors: BaseTensors | None,
    unloaded: "_CheckpointTensors",
) -> _Weights:
    """Return a full run's weights. A checkpoint that lists the base's tensors needs no base."""
    skeleton = make_skeleton(files, source, untied=False)
    if set(end_weight_names(skeleton)) <= trained.shapes.keys() and is_tied(skeleton):
        skeleton = make_skeleton(files, source, untied=True)
    read_unloaded: ReadTensors = unloaded.read
    if base_tensors is None:
        base_tensors = BaseTensors()
        if source.digest() and not other_base(source, record) and not record.model_settings.from_scratch:
            base = BaseFiles(source)
            base_tensors = survey_base(base, skeleton, untied=False)
            read_unloaded = functools.partial(_read_from_base, base, base_tensors)

    layout = Layout.for_export(skeleton, base_tensors.loaded)
    if set(layout.first_name.values()) != trained.shapes.keys():
        # Another version of transformers had other names for them. The loader of this one knows those.
        layout = Layout.as_named(skeleton, trained.shapes)
    return _Weights(layout, trained.read, base_tensors.unloaded, read_unloaded)


def _merged_weights(
    files: dict[str, bytes],
    source: ModelSource,
    record: Record,
    trained: "_CheckpointTensors",
    base_tensors: BaseTensors | None,
    into_original: bool,
) -> _Weights:
    """Return the weights of a LoRA run's base, with the adapter merged in."""
    base = open_base(source, record)
    if base_tensors is None:
        skeleton = make_skeleton(files, source, untied=False)
        base_tensors = survey_base(base, skeleton, untied=stores_two_ends(base, skeleton))
    skeleton = make_skeleton(files, source, base_tensors.untied)
    merged = MergedModel(
        skeleton,
        base,
        record,
        trained_names=set(trained.shapes),
        read_trained=trained.read_float32,
        into_original=into_original,
    )
    if merged.breaks_tie:
        skeleton = make_skeleton(files, source, untied=True)
    return _Weights(
        layout=Layout.for_export(skeleton, base_tensors.loaded),
        read_model=merged.read,
        unloaded=base_tensors.unloaded,
        read_unloaded=functools.partial(_read_from_base, base, base_tensors),
        breaks_tie=merged.breaks_tie,
    )


def _read_from_base(
    base: BaseFiles, base_tensors: BaseTensors, names: list[str], dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors = {}
    for name in names:
        tensor = base_tensors.read_unloaded(base, name)
        tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return tensors


class _CheckpointTensors:
    """The tensors of a checkpoint whose names have this prefix, by their names without it."""

    def __init__(self, store: Exportable, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        stored = {name.removeprefix(prefix): entry for name, entry in store.shapes().items() if name.startswith(prefix)}
        self.shapes: dict[str, torch.Size] = {name: entry.size for name, entry in stored.items()}
        self._dtypes: dict[str, torch.dtype] = {name: entry.properties.dtype for name, entry in stored.items()}

    def read(self, names: list[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """Load these tensors. The floating-point ones get `dtype`."""
        tensors = {}
        for name in names:
            stored_dtype = self._dtypes[name]
            tensors[name] = torch.empty(
                self.shapes[name], dtype=dtype if stored_dtype.is_floating_point else stored_dtype
            )
        if tensors:
            self._store.load({self._prefix + name: tensor for name, tensor in tensors.items()}, alone=True)
        return tensors

    def read_float32(self, name: str) -> Tensor:
        return self.read([name], torch.float32)[name]
