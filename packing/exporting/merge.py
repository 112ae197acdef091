"""A LoRA run's exports: the adapter as peft stores it, and the base model with it merged in, a tensor at a time."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from packing.checkpoint.changes import other_base
from packing.checkpoint.tensor_store import MODEL, model_tensors
from packing.config.schema import LoraConfig
from packing.core.errors import PackingError
from packing.model.weights.adapter import PEFT_PREFIX, Adapter, add_adapter
from packing.model.weights.load import is_4bit, load_model, stored_quantization
from packing.model.weights.quantized import quantizable, rounded
from packing.storage.location import Location, files_in
from packing.tokenization.pretrained import ModelSource

_PART_VALUES = 1 << 23  # of an embedding at a time
_TYPES = {
    "float32": "F32",
    "bfloat16": "BF16",
    "float16": "F16",
    "int64": "I64",
    "int32": "I32",
    "uint8": "U8",
    "bool": "BOOL",
}


def layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


def _adapted(model: Any, record: dict[str, Any]) -> Any:
    adapter = Adapter.from_record(record["model"], LoraConfig(**record["config"]["model"]["lora"]))
    return add_adapter(model, adapter, record["model"]["fresh_tokens"])


def _fill(parameter: Tensor, values: Tensor) -> None:
    """Swapped, so that a tied head sees it too, and so that it works on a skeleton."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, False))


def adapter_files(
    skeleton: Any, source: ModelSource, record: dict[str, Any], trained: dict[str, Tensor]
) -> dict[str, bytes]:
    wrapper = _adapted(skeleton, record)
    wrapper.active_peft_config.base_model_name_or_path, wrapper.active_peft_config.revision = (
        source.name,
        source.revision,
    )
    for name, parameter in skeleton.named_parameters():
        if name in trained:
            _fill(parameter, trained[name].float())
    with tempfile.TemporaryDirectory() as folder:
        wrapper.save_pretrained(folder, save_embedding_layers=False)
        files = {name: data for name, data in files_in(folder).items() if name.startswith("adapter_")}
    every = skeleton.named_parameters(remove_duplicate=False)
    whole = {
        name: e.detach().clone() for name, e in every if not e.is_meta and not re.search("lora_|token_adapter", name)
    }
    if whole:  # as peft would have stored them. Of a tie, it needs both ends.
        tensors = load(files["adapter_model.safetensors"]) | {PEFT_PREFIX + name: e for name, e in whole.items()}
        modules = {"modules_to_save": sorted({name.rpartition(".")[0] for name in whole})}
        files["adapter_config.json"] = json.dumps(json.loads(files["adapter_config.json"]) | modules, indent=2).encode()
        files["adapter_model.safetensors"] = save(tensors, {"format": "pt"})
    return files


class _Base:
    """The base model's tensors, by their names in the model. Its files are read in parts, and are not left mapped."""

    def __init__(self, source: ModelSource, skeleton: Any, tensors: dict[str, Tensor]) -> None:
        self.skeleton, self.tensors, self.loaded = skeleton, tensors, None
        self.files: dict[str, tuple[str, str]] = {}  # by the published name: its file, and its name there
        config, optional = (
            source.load_config(),
            {"revision": source.revision, "_raise_exceptions_for_missing_entries": False},
        )
        names = ["model.safetensors"]
        if index := cached_file(source.name, "model.safetensors.index.json", **optional):
            with open(index, "rb") as file:
                names = sorted(set(json.load(file)["weight_map"].values()))
        for path in filter(None, (cached_file(source.name, each, **optional) for each in names)):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self.files[name] = self.files[f"{skeleton.base_model_prefix}.{name}"] = path, name
        self.stored = stored_quantization(config)
        if self.stored or not revert_weight_conversion(skeleton, dict(tensors)).keys() <= self.files.keys():
            self.loaded = load_model(source.name, config, "auto", source.named_class, **source.options)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        if self.loaded:
            owner, _, leaf = name.rpartition(".")
            tensor = getattr(self.loaded.get_submodule(owner), leaf).detach()
            return tensor[rows] if rows else tensor
        layer = {each: tensor for each, tensor in self.tensors.items() if layer_of(each) == layer_of(name)}
        for published, tensor in revert_weight_conversion(self.skeleton, layer).items():
            if tensor is self.tensors[name]:
                return self._stored(published, rows)
        # It is published in pieces, or as a piece. Converting each value's number shows where that value lies.
        numbers = {each: torch.zeros((), dtype=torch.int32).expand(tensor.shape) for each, tensor in layer.items()}
        kind = torch.int32 if self.tensors[name].numel() < 2**31 - 1 else torch.int64
        numbers[name] = torch.arange(1, self.tensors[name].numel() + 1, dtype=kind).view(self.tensors[name].shape)
        flat: Any = None
        for published, places in revert_weight_conversion(self.skeleton, numbers).items():
            if places.any():
                values = self._stored(published)
                flat = values.new_zeros(self.tensors[name].numel() + 1) if flat is None else flat
                flat[places.flatten()] = values.flatten().to(flat.dtype)
        return flat[1:].view(self.tensors[name].shape)[rows or slice(None)]

    def _stored(self, published: str, rows: slice | None = None) -> Tensor:
        path, name = self.files[published]
        with safe_open(path, "pt") as file:
            return (file.get_slice(name)[rows] if rows else file.get_tensor(name)).clone()


class Merged:
    """A checkpoint holds only what trained. `trained` loads one of those tensors, and `names` are theirs."""

    def __init__(
        self,
        skeleton: Any,
        source: ModelSource,
        record: dict[str, Any],
        trained: Callable[[str], Tensor],
        names: set[str],
    ) -> None:
        if os.path.isabs(source.name) and not source.digest():
            raise PackingError(
                f"The run's base model is no longer in {source.name}. Put it back, or export the --adapter."
            )
        if reason := other_base(source, record):
            raise PackingError(f"The adapter cannot be merged into another base model than its own: {reason}.")
        self.skeleton, self.trained, self.names, self.adapted = skeleton, trained, names, copy.deepcopy(skeleton)
        self.tensors = {name.removeprefix(MODEL): each for name, each in model_tensors(skeleton, False).items()}
        self.base, settings = _Base(source, skeleton, dict(self.tensors)), record["config"]["model"]
        self.rounded = quantizable(skeleton) if settings.get("quantize") and not is_4bit(self.base.stored) else {}
        self.base_rows = source.load_config().get_text_config().vocab_size
        self.new = record["model"].get("new_tokens", record["model"]["fresh_tokens"])
        self.reset = sorted(set(record["model"]["fresh_tokens"]) - set(self.new)) * settings["init_untrained_tokens"]
        _adapted(self.adapted, record)
        modules = {each: name for name, each in skeleton.named_modules()}
        self.ends = modules[skeleton.get_input_embeddings()], modules[skeleton.get_output_embeddings()]
        # An adapter on one end of a tie has trained that end alone.
        self.tied = skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight
        self.untied = self.tied and any(name.startswith(f"{end}.lora_") for name in names for end in self.ends)
        if self.untied:
            self.tensors |= {f"{end}.weight": torch.empty_like(skeleton.get_submodule(end).weight) for end in self.ends}
        self.sizes = {name: each.shape for name, each in self.tensors.items()}

    @torch.no_grad()
    def write(self, dtype: torch.dtype, names: list[str], file: Location) -> dict[str, int]:
        """A safetensors file, streamed, since that library would hold all of it twice. Returns each tensor's bytes."""
        kinds = {name: dtype if self.tensors[name].is_floating_point() else self.tensors[name].dtype for name in names}
        jobs: list[
            tuple[list[str], dict[str, Tensor], bool]
        ] = []  # names, published skeletons, and whether only renamed
        for _, group in groupby(names, layer_of):
            layer = {name: torch.empty(self.sizes[name], dtype=kinds[name], device="meta") for name in group}
            published = revert_weight_conversion(self.skeleton, dict(layer))
            renamed = {name: key for name in layer for key, each in published.items() if each is layer[name]}
            jobs += [([name], {key: published.pop(key)}, True) for name, key in renamed.items()]
            jobs += [([name for name in layer if name not in renamed], published, False)] * bool(published)
        jobs.sort(key=lambda job: -kinds[job[0][0]].itemsize)  # so that every tensor is aligned
        header: dict[str, Any] = {}
        end = 0
        for name, each in (item for _, published, _ in jobs for item in published.items()):
            kind = _TYPES[str(each.dtype).removeprefix("torch.")]
            header[name] = {"dtype": kind, "shape": list(each.shape), "data_offsets": [end, end := end + each.nbytes]}
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with file.create() as sink:
            sink.write(len(text).to_bytes(8, "little") + text)
            for own, published, only_renamed in jobs:
                parts: Any = self._parts(own[0])
                if not only_renamed:
                    whole = {name: torch.cat([each.to(kinds[name]) for each in self._parts(name)]) for name in own}
                    parts = map(revert_weight_conversion(self.skeleton, whole).pop, published)
                for part in parts:
                    sink.write(part.to(kinds[own[0]]).contiguous().view(-1).view(torch.uint8).numpy().data)
        return {name: each["data_offsets"][1] - each["data_offsets"][0] for name, each in header.items()}

    def _parts(self, name: str) -> Iterator[Tensor]:
        """Its rows, in one part or in several."""
        owner, _, leaf = name.rpartition(".")
        if name in self.names:
            yield self.trained(name)
            return
        wrappers = [self.adapted]
        for part in filter(None, owner.split(".")):  # an adapter on a module's own weight hides its children
            parent = wrappers[0].get_base_layer() if hasattr(wrappers[0], "parameter_name") else wrappers[0]
            wrappers = [getattr(parent, part)]
        while hasattr(wrappers[-1], "parameter_name"):  # one for each of a module's weights
            wrappers.append(wrappers[-1].base_layer)
        adapts = [e for e in wrappers if hasattr(e, "lora_A") and getattr(e, "parameter_name", "weight") == leaf]
        if owner in self.ends and not adapts:
            yield from self._end(owner, leaf)
            return
        weight = torch.cat(list(self._end(owner, leaf))) if owner in self.ends else self.base.read(name)
        if owner in self.rounded and leaf == "weight":
            weight = rounded(self.skeleton.get_submodule(owner), weight)
        yield (
            self._merged(adapts[0], leaf, weight.to(torch.float32, copy=self.base.loaded is not None))
            if adapts
            else weight
        )

    def _merged(self, wrapper: Any, leaf: str, weight: Tensor) -> Tensor:
        """By peft's own `merge`, on a copy of the layer that has values for this one weight."""
        path = next(name for name, each in self.adapted.named_modules() if each is wrapper)
        layer = copy.deepcopy(wrapper)
        for name, parameter in layer.named_parameters():
            if name.startswith("lora_"):
                _fill(parameter, self.trained(f"{path}.{name}"))
        setattr(layer.get_base_layer(), leaf, nn.Parameter(weight, False))
        layer.merge()
        return getattr(layer.get_base_layer(), leaf).data

    def _end(self, owner: str, leaf: str) -> Iterator[Tensor]:
        """The embedding's or the head's rows, with fresh tokens as the run started them or has trained them."""
        name, stored = f"{owner}.{leaf}", f"{self.ends[0] if self.tied and leaf == 'weight' else owner}.{leaf}"
        shape = self.sizes[name]
        if not shape or leaf not in ("weight", "bias"):
            yield self.base.read(name)
            return
        step = max(_PART_VALUES // shape[1:].numel(), 1)
        replaced: dict[int, Tensor] = {}

        def rows() -> Iterator[tuple[int, Tensor]]:
            for at in range(0, shape[0], step):
                part, stop = torch.zeros(min(step, shape[0] - at), *shape[1:]), min(at + step, self.base_rows)
                if stop > at:
                    part[: stop - at] = self.base.read(stored, slice(at, stop))
                for token in replaced.keys() & range(at, at + step):
                    part[token - at] = replaced[token]
                yield at, part

        delta = f"{owner}.token_adapter.trainable_tokens_delta.default"
        if delta in self.names and leaf == "weight":
            tokens = self.adapted.get_submodule(owner).token_adapter.token_indices["default"]
            replaced |= dict(zip(tokens, self.trained(delta), strict=True))
        else:
            for tokens, among in ((self.reset, self.base_rows), (self.new, min(self.new, default=0))):
                others = torch.arange(shape[0]) < among
                others[tokens] = False
                if tokens:
                    mean = sum(part[others[at : at + step]].sum(0) for at, part in rows()) / others.sum()
                    replaced |= dict.fromkeys(tokens, mean.to(self.base.read(stored, slice(0, 1)).dtype))
        yield from (part for _, part in rows())
