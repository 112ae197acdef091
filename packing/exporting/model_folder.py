"""A checkpoint as a `from_pretrained` folder, a few tensors at a time; and a LoRA run as an adapter, or merged."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from packing.checkpoint.stamps import LAST_FILES, begin_export, stamp_of
from packing.checkpoint.tensor_store import MODEL, TensorStore
from packing.exporting.merge import Merged, adapter_files, layer_of
from packing.model.structure import is_multimodal
from packing.model.weights.load import new_model
from packing.storage.location import Location, files_in, writing_to
from packing.tokenization.pretrained import ModelSource

PRETRAINED = "pretrained"  # in a checkpoint: the config, the generation config and the tokenizer
_SHARD_BYTES = 1 << 30


def pretrained_files(model: Any, processor: dict[str, bytes]) -> dict[str, bytes]:
    """All of a saved model but its weights and tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        if getattr(model, "_auto_class", None):  # remote code
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        # Not `save_pretrained`, which refuses the sampling settings that some published models have.
        files = files_in(folder) | {"generation_config.json": model.generation_config.to_json_string().encode()}
    return files | (processor if is_multimodal(model.config) else {})


def write_model(
    store: TensorStore,
    record: dict[str, Any],
    out: Location,
    dtype: str = "float32",
    adapter: bool = False,
    source: ModelSource | None = None,
) -> None:
    """The config is written last, so a folder that was cut short does not load. `source`: where the base is now."""
    files = {name: (store.folder / PRETRAINED / name).read() for name in (store.folder / PRETRAINED).files()}
    source = source or ModelSource.from_json(record["model"]["source"])
    skeleton = _skeleton(files, source)
    config = json.loads(files.pop("config.json")) | {"dtype": dtype}
    shapes = {name.removeprefix(MODEL): each for name, each in store.shapes().items() if name.startswith(MODEL)}

    def stored(names: list[str], dtype: str = dtype) -> dict[str, torch.Tensor]:
        tensors = {name: _empty(shapes[name], dtype) for name in names}
        store.load({MODEL + name: each for name, each in tensors.items()}, alone=True)
        return tensors

    sizes, merged = {name: each.size for name, each in shapes.items()}, None
    config.pop("quantization_config", None)
    if record["config"]["model"]["lora"] and adapter:  # with a config.json, transformers would look for whole weights
        files |= adapter_files(skeleton, source, record, stored(list(shapes), dtype))
        sizes = {}
    elif record["config"]["model"]["lora"]:
        merged = Merged(skeleton, source, record, lambda name: stored([name], "float32")[name], set(shapes))
        sizes = merged.sizes
        for each in (config, config.get("text_config") or {}) if merged.untied else ():
            each["tie_word_embeddings"] = False
    if sizes:
        files["config.json"] = json.dumps(config, indent=2).encode()
    with writing_to(out):
        begin_export(out, stamp_of(record, adapter), list(files))

        def write_stored(names: list[str], file: Location) -> dict[str, int]:
            tensors = revert_weight_conversion(skeleton, stored(names))  # to the names that it is published under
            with _local_file(file) as path:
                save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
            return {name: each.nbytes for name, each in tensors.items()}

        if sizes:
            _write_shards(
                sizes, functools.partial(merged.write, getattr(torch, dtype)) if merged else write_stored, out
            )
        for name in sorted(files, key=lambda name: name in LAST_FILES):
            (out / name).write(files[name])


def _write_shards(sizes: dict[str, Any], write: Callable[[list[str], Location], dict[str, int]], out: Location) -> None:
    """`write` gives the bytes of each tensor in the file."""
    shards = list(_shards(sizes))
    weight_map: dict[str, str] = {}
    total = 0
    for number, names in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        written = write(names, out / file)
        weight_map |= dict.fromkeys(written, file)
        total += sum(written.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write(json.dumps(index, indent=2))


def _skeleton(files: dict[str, bytes], source: ModelSource) -> Any:
    """The model with no weights, which knows how its tensors are named on the hub."""
    source.register()
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if name == "config.json" or name.endswith(".py"):
                Path(folder, name).write_bytes(data)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        return new_model(config, "meta", source.trust_remote_code, source.named_class)


def _shards(sizes: dict[str, Any]) -> Iterator[list[str]]:
    """A layer stays in one shard, since renaming may join or split its tensors."""
    shard: list[str] = []
    held = 0
    for _, group in groupby(sorted(sizes, key=layer_of), layer_of):
        names = list(group)
        size = sum(4 * sizes[name].numel() for name in names)
        if shard and held + size > _SHARD_BYTES:
            yield shard
            shard, held = [], 0
        shard, held = shard + names, held + size
    yield shard


def _empty(stored: Any, dtype: str) -> torch.Tensor:
    stored_dtype = stored.properties.dtype
    return torch.empty(stored.size, dtype=getattr(torch, dtype) if stored_dtype.is_floating_point else stored_dtype)


@contextmanager
def _local_file(file: Location) -> Iterator[str]:
    """A path for safetensors to write to, which ends up at `file`."""
    file.parent.make_folder()
    with tempfile.TemporaryDirectory() as folder:
        path = file.path if file.is_local else f"{folder}/{file.name}"
        try:
            yield path
        except SafetensorError as error:
            raise OSError(str(error)) from None
        if not file.is_local:
            with open(path, "rb") as source:
                file.upload(source)
