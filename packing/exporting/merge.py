"""Merging a LoRA run's adapter into its base model, a tensor at a time."""

import copy
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.checkpoint.changes import other_base
from packing.checkpoint.record import Record
from packing.core.errors import PackingError
from packing.engine.state import MODEL, model_tensors
from packing.exporting.adapter_files import add_recorded_adapter, fill_parameter
from packing.exporting.base_files import BaseFiles
from packing.exporting.base_weights import BaseWeights
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.experts.nf4 import quantizable_stacks, round_stack_to_nf4
from packing.model.weights.load import is_4bit
from packing.model.weights.quantized import Format, quantizable_layers, round_to_nf4
from packing.model.weights.ties import is_tied
from packing.tokenization.model_source import ModelSource

_BLOCK_VALUES = 1 << 23  # of an embedding or a head that are read at a time


class MergedModel:
    """The tensors of the base with the adapter merged in. Each is made when it is asked for.

    A LoRA checkpoint holds only what trained: `trained_names` are those tensors, and `read_trained` loads one in
    float32. `skeleton` is the model on the meta device, and `base` comes from `open_base`.

    The embedding and the head, which have a row for each token, are called the model's two ends here.
    """

    def __init__(
        self,
        skeleton: PreTrainedModel,
        base: BaseFiles,
        record: Record,
        trained_names: Collection[str],
        read_trained: Callable[[str], Tensor],
        into_original: bool = False,
    ) -> None:
        self._skeleton = skeleton
        self._trained_names = trained_names
        self._read_trained = read_trained
        self._adapted_skeleton = copy.deepcopy(skeleton)
        add_recorded_adapter(self._adapted_skeleton, record.model)

        tensors = model_tensors(skeleton, adapter_only=False)
        self._tensors = {name.removeprefix(MODEL): tensor for name, tensor in tensors.items()}
        self._base = BaseWeights(base, skeleton)

        # Under QLoRA the adapter was trained on rounded weights. A base that is stored in 4 bits is rounded already.
        settings = record.model_settings
        adapter = Adapter(**record.model.adapter or {})
        self._nf4_passes = adapter.nf4_passes
        self._rounded_stacks = quantizable_stacks(skeleton) if adapter.nf4_experts and not into_original else {}
        self._rounded_layers: dict[str, Format] = {}
        if settings.quantize and not is_4bit(self._base.quantization) and not into_original:
            self._rounded_layers = quantizable_layers(skeleton, adapter.nf4_passes)

        # The run began these tokens' rows from a mean, which the base's files do not have.
        self._new_tokens = list(record.model.new_tokens)
        self._reset_tokens: list[int] = []
        if settings.init_untrained_tokens:
            self._reset_tokens = sorted(set(record.model.fresh_tokens) - set(self._new_tokens))

        embedding = skeleton.get_input_embeddings()
        head = skeleton.get_output_embeddings()
        module_names = {module: name for name, module in skeleton.named_modules()}
        self._embedding_name = module_names[embedding]
        self._ends = [module_names[end] for end in (embedding, head) if end is not None]  # a reward model has one
        self._base_is_tied = is_tied(skeleton)

        # An adapter on one end of a tie has trained that end alone, so the merged model needs both.
        end_adapters = tuple(f"{end}.lora_" for end in self._ends)
        self.breaks_tie = self._base_is_tied and any(name.startswith(end_adapters) for name in trained_names)
        if self.breaks_tie:
            for end in self._ends:
                self._tensors[f"{end}.weight"] = torch.empty_like(embedding.weight)

    @torch.no_grad()
    def read(self, names: list[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """Make these tensors of the model. Floating-point ones get `dtype`."""
        return {name: self._make_tensor(name, dtype) for name in names}

    def _make_tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        if not self._tensors[name].is_floating_point():
            dtype = self._tensors[name].dtype
        if name in self._trained_names:
            return self._read_trained(name).to(dtype)

        module_name, _, attribute = name.rpartition(".")
        lora_layer = self._find_lora_layer(module_name, attribute)
        if module_name in self._ends:
            weight = self._read_end(module_name, attribute, dtype if lora_layer is None else torch.float32)
        else:
            weight = self._base.read(name)
        if module_name in self._rounded_layers and attribute == "weight":
            weight = round_to_nf4(self._skeleton.get_submodule(module_name), weight, self._rounded_layers[module_name])
        if name in self._rounded_stacks:
            weight = round_stack_to_nf4(self._skeleton.get_submodule(module_name), weight, self._nf4_passes)
        if lora_layer is not None:
            weight = weight.to(torch.float32, copy=self._base.is_loaded_whole)  # the merge works in place
            weight = self._merge(lora_layer, attribute, weight)
        return weight.to(dtype)

    def _find_lora_layer(self, module_name: str, attribute: str) -> nn.Module | None:
        """peft's layer that adapts this attribute of this module, if there is one."""
        module: Any = self._adapted_skeleton
        for child_name in filter(None, module_name.split(".")):
            if hasattr(module, "parameter_name"):  # an adapter on a module's bare weight hides the module's children
                module = module.get_base_layer()
            module = getattr(module, child_name)
        while True:
            if hasattr(module, "lora_A") and getattr(module, "parameter_name", "weight") == attribute:
                return module
            if not hasattr(module, "parameter_name"):
                return None
            module = module.base_layer  # such adapters are nested, one for each of the module's weights

    def _merge(self, lora_layer: nn.Module, attribute: str, weight: Tensor) -> Tensor:
        """Add the adapter's update to `weight`, by peft's own `merge` on a copy of the layer that has values."""
        layer_name = next(name for name, module in self._adapted_skeleton.named_modules() if module is lora_layer)
        layer: Any = copy.deepcopy(lora_layer)
        for name, parameter in layer.named_parameters():
            if name.startswith("lora_"):
                fill_parameter(parameter, self._read_trained(f"{layer_name}.{name}"))
        setattr(layer.get_base_layer(), attribute, nn.Parameter(weight, requires_grad=False))
        layer.merge()
        return getattr(layer.get_base_layer(), attribute).data

    def _read_end(self, end: str, attribute: str, dtype: torch.dtype) -> Tensor:
        """An end's weight or bias, with the fresh tokens' rows as the run began them or has trained them."""
        name = f"{end}.{attribute}"
        shape = self._tensors[name].shape
        if not shape or attribute not in ("weight", "bias"):  # it has no row for each token
            return self._base.read(name)
        base_name = name
        if self._base_is_tied and attribute == "weight":
            base_name = f"{self._embedding_name}.weight"

        trained_rows_name = f"{end}.token_adapter.trainable_tokens_delta.default"
        if attribute == "weight" and trained_rows_name in self._trained_names:
            token_adapter: Any = self._adapted_skeleton.get_submodule(end).token_adapter
            tokens = token_adapter.token_indices["default"]
            fresh_rows = dict(zip(tokens, self._read_trained(trained_rows_name), strict=True))
        else:
            fresh_rows = self._starting_rows(base_name, shape)

        tensor = torch.empty(shape, dtype=dtype)
        for rows, block in self._read_blocks(base_name, shape, fresh_rows):
            tensor[rows] = block
        return tensor

    def _starting_rows(self, base_name: str, shape: torch.Size) -> dict[int, Tensor]:
        """The rows that the run gave its fresh tokens, by token. This repeats `set_to_mean` and `grow_vocabulary`."""
        fresh_rows: dict[int, Tensor] = {}
        first_new_token = min(self._new_tokens, default=0)
        # In the run's order: the rows that were reset count for the new tokens' mean.
        for tokens, among in ((self._reset_tokens, self._base.vocab_size), (self._new_tokens, first_new_token)):
            if not tokens:
                continue
            is_averaged = torch.arange(shape[0]) < among
            is_averaged[tokens] = False
            blocks = self._read_blocks(base_name, shape, fresh_rows)
            mean = sum(block[is_averaged[rows]].sum(dim=0) for rows, block in blocks) / is_averaged.sum()
            stored_dtype = self._base.read(base_name, slice(0, 1)).dtype
            fresh_rows |= dict.fromkeys(tokens, mean.to(stored_dtype))
        return fresh_rows

    def _read_blocks(
        self, base_name: str, shape: torch.Size, fresh_rows: dict[int, Tensor]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield a tensor [vocabulary, ...] in float32 blocks of rows, each with its place in the whole.

        A token in `fresh_rows` gets that row. Any other beyond the base's vocabulary gets zeros.
        """
        block_rows = max(_BLOCK_VALUES // shape[1:].numel(), 1)
        for start in range(0, shape[0], block_rows):
            stop = min(start + block_rows, shape[0])
            block = torch.zeros(stop - start, *shape[1:])
            base_stop = min(stop, self._base.vocab_size)
            if base_stop > start:
                block[: base_stop - start] = self._base.read(base_name, slice(start, base_stop))
            for token, row in fresh_rows.items():
                if start <= token < stop:
                    block[token - start] = row
            yield slice(start, stop), block


def open_base(source: ModelSource, record: Record) -> BaseFiles:
    """Open the base to merge into, which is now at `source`. Raises unless it is the one that the run began with."""
    if os.path.isabs(source.name) and not source.digest():
        raise PackingError(f"The run's base model is no longer in {source.name}. Put it back, or export the --adapter.")
    difference = other_base(source, record)
    if difference:
        raise PackingError(f"The adapter cannot be merged into another base model than its own: {difference}.")
    return BaseFiles(source)
