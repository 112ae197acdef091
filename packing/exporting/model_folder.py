"""Writing a checkpoint as a `from_pretrained` folder. A LoRA run is written as an adapter, or merged."""

import functools
import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from packing.checkpoint.record import Record
from packing.checkpoint.stamps import LAST_FILES, begin_export, stamp_of
from packing.checkpoint.tensor_store import TensorStore
from packing.compat.weights import save_remote_code, to_published_layout
from packing.engine.state import MODEL
from packing.exporting.adapter_files import make_adapter_files
from packing.exporting.merge import MergedModel
from packing.exporting.shards import ReadShard, write_shards
from packing.model.structure import is_multimodal
from packing.model.weights.load import new_model
from packing.storage.location import Location, files_in, writing_to
from packing.tokenization.model_source import ModelSource

PRETRAINED = "pretrained"  # the folder in a checkpoint with the config, the generation config and the tokenizer
_CONFIG = "config.json"
_SHARD_BYTES = 1 << 30  # an export holds one shard in memory


def pretrained_files(model: PreTrainedModel, processor_files: dict[str, bytes]) -> dict[str, bytes]:
    """All files of a saved model but its weights and its tokenizer, by name."""
    model.config.architectures = [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        save_remote_code(model, folder)
        model.config.save_pretrained(folder)
        files = files_in(folder)
    # Not through `save_pretrained`, which refuses the sampling settings that some published models have.
    files["generation_config.json"] = model.generation_config.to_json_string().encode()
    if is_multimodal(model.config):
        files |= processor_files
    return files


def write_model(
    store: TensorStore,
    record: Record,
    out: Location,
    dtype: str = "float32",
    adapter: bool = False,
    source: ModelSource | None = None,
    into_original: bool = False,
) -> None:
    """Write the checkpoint in `store` to the folder `out`.

    A LoRA run is merged into its base, unless `adapter` is set. `source` says where that base is now, if it has moved.
    `into_original` merges a QLoRA run into the base's own weights, and not into the rounded ones that it trained on.
    """
    source = source or record.model.source
    torch_dtype = getattr(torch, dtype)
    pretrained = store.folder / PRETRAINED
    files = {name: (pretrained / name).read() for name in pretrained.files()}
    skeleton = _make_skeleton(files, source)
    weights = _CheckpointWeights(store)
    config = json.loads(files.pop(_CONFIG)) | {"dtype": dtype}
    config.pop("quantization_config", None)

    is_lora = record.model.adapter is not None
    shapes = weights.shapes
    read_shard: ReadShard | None = None
    if is_lora and adapter:
        # It gets no config.json, with which transformers would look for whole weights.
        files |= make_adapter_files(skeleton, record.model, source, weights.read(list(shapes), torch_dtype))
    elif is_lora:
        merged = MergedModel(skeleton, source, record, set(shapes), weights.read_float32, into_original=into_original)
        shapes = merged.shapes
        read_shard = functools.partial(merged.read_published, dtype=torch_dtype)
        if merged.breaks_tie:
            config["tie_word_embeddings"] = False
            if config.get("text_config"):
                config["text_config"]["tie_word_embeddings"] = False
    else:
        read_shard = functools.partial(weights.read_published, dtype=torch_dtype, skeleton=skeleton)
    if read_shard:
        files[_CONFIG] = json.dumps(config, indent=2).encode()

    with writing_to(out):
        begin_export(out, stamp_of(record, adapter, into_original), list(files))
        if read_shard:
            write_shards(shapes, read_shard, out, _SHARD_BYTES)
        # The config comes last, so a folder that was cut short does not load.
        for name in sorted(files, key=lambda name: name in LAST_FILES):
            (out / name).write(files[name])


class _CheckpointWeights:
    """The model's tensors in a checkpoint, by their names in the model."""

    def __init__(self, store: TensorStore) -> None:
        self._store = store
        stored = {name.removeprefix(MODEL): entry for name, entry in store.shapes().items() if name.startswith(MODEL)}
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
        self._store.load({MODEL + name: tensor for name, tensor in tensors.items()}, alone=True)
        return tensors

    def read_float32(self, name: str) -> Tensor:
        return self.read([name], torch.float32)[name]

    def read_published(self, names: list[str], dtype: torch.dtype, skeleton: PreTrainedModel) -> dict[str, Tensor]:
        return to_published_layout(skeleton, self.read(names, dtype))


def _make_skeleton(files: dict[str, bytes], source: ModelSource) -> PreTrainedModel:
    """The saved model on the meta device. It knows how its tensors are laid out on the hub."""
    source.register()
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if name == _CONFIG or name.endswith(".py"):
                Path(folder, name).write_bytes(data)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        return new_model(config, "meta", source.trust_remote_code, source.named_class)
