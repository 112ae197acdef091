"""`packing export`: a checkpoint as a `from_pretrained` folder, a few tensors at a time."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from pyarrow import fs as arrow_fs
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from packing.console import notice
from packing.errors import PackingError
from packing.storage import Location, writing_to
from packing.train.checkpoints import named
from packing.train.state import MODEL
from packing.train.tensor_store import TensorStore

PRETRAINED = "pretrained"  # in a checkpoint: the config, the generation config and the tokenizer
STAMP = "packing.json"
_SHARD_BYTES = 1 << 30
_DTYPES = ("float32", "bfloat16", "float16")


def export(run_dir: str | os.PathLike[str], *, out: str | os.PathLike[str], dtype: str = "float32") -> str:
    """Write a run's newest checkpoint, or the checkpoint folder given, to the folder `out`, and return that."""
    folder = Location.of(out)
    if dtype not in _DTYPES:
        raise PackingError(f"--dtype should be one of {', '.join(_DTYPES)}, not {dtype}.")
    if folder.is_file() or folder.children():
        raise PackingError(f"{folder} already exists and is not empty. Delete it, or give another --out.")
    checkpoint = named(os.fspath(run_dir), "RUN_DIR")
    write_model(TensorStore(checkpoint.folder), checkpoint.record, folder, dtype)
    notice(f"The model of step {checkpoint.cursor.step:,} is in {folder}")
    return str(folder)


def pretrained_files(model: Any, tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        files = {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    # Not `save_pretrained`, which refuses the sampling settings that some published models have.
    return files | {"generation_config.json": model.generation_config.to_json_string().encode()}


def exported_step(folder: Location) -> int | None:
    """The step of the model in `folder`, if it is whole."""
    whole = (folder / STAMP).exists() and (folder / "config.json").exists()
    return json.loads((folder / STAMP).read())["step"] if whole else None


def write_model(store: TensorStore, record: dict[str, Any], out: Location, dtype: str = "float32") -> None:
    """config.json is written last, so a folder that was cut short does not load."""
    files = {name: (store.folder / PRETRAINED / name).read() for name in (store.folder / PRETRAINED).files()}
    skeleton = _skeleton(files)
    config = json.loads(files.pop("config.json")) | {"dtype": dtype}
    shapes = {name.removeprefix(MODEL): each for name, each in store.shapes().items() if name.startswith(MODEL)}
    shards = list(_shards(shapes))
    weight_map, total = {}, 0
    with writing_to(out):
        (out / "config.json").delete()
        out.delete()
        for number, names in enumerate(shards, 1):
            tensors = {name: _empty(shapes[name], dtype) for name in names}
            store.load({MODEL + name: each for name, each in tensors.items()}, alone=True)
            tensors = revert_weight_conversion(skeleton, tensors)  # to the names that the model is published under
            file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            with _local_file(out / file) as path:
                save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
            total += sum(each.nbytes for each in tensors.values())
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (out / "model.safetensors.index.json").write(json.dumps(index, indent=2))
        for name, data in files.items():
            (out / name).write(data)
        (out / STAMP).write(json.dumps({"step": record["cursor"]["step"]}))
        (out / "config.json").write(json.dumps(config, indent=2) + "\n")


def _skeleton(files: dict[str, bytes]) -> Any:
    """The model with no weights, which knows how its tensors are named on the hub."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(files["config.json"])
        config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def _shards(shapes: dict[str, Any]) -> Iterator[list[str]]:
    """A layer stays in one shard, since renaming may join or split its tensors."""

    def layer(name: str) -> str:
        found = re.match(r".*?\.\d+\.", name)
        return found[0] if found else name

    shard: list[str] = []
    held = 0
    for _, group in groupby(sorted(shapes, key=layer), layer):
        names = list(group)
        size = sum(4 * shapes[name].size.numel() for name in names)
        if shard and held + size > _SHARD_BYTES:
            yield shard
            shard, held = [], 0
        shard, held = shard + names, held + size
    yield shard


def _empty(stored: Any, dtype: str) -> torch.Tensor:
    own = stored.properties.dtype
    return torch.empty(stored.size, dtype=getattr(torch, dtype) if own.is_floating_point else own)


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
            arrow_fs.copy_files(path, file.path, destination_filesystem=file.fs)
