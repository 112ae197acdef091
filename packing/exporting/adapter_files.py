"""A LoRA run's adapter, as the files that peft stores."""

import json
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.checkpoint.record import ModelRecord
from packing.exporting.shards import METADATA
from packing.model.weights.adapter import add_adapter
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.reward_model import PEFT_TASK, SCORE_LAYER, score_layer_of
from packing.model.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from packing.storage.location import files_in
from packing.tokenization.model_source import ModelSource

if TYPE_CHECKING:
    from peft import PeftModel


class AdapterFiles:
    """Makes the files of one adapter, as often as its values change.

    peft takes a second or more to build the adapter on a skeleton and store it. Where it has stored just the trained
    tensors, each under a name of its own, later files need only their new values.
    """

    def __init__(self) -> None:
        self._config = b""
        self._trained_names: dict[str, str] = {}  # by peft's names

    def make(
        self,
        make_skeleton: Callable[[], PreTrainedModel],
        model: ModelRecord,
        source: ModelSource,
        trained: dict[str, Tensor],
    ) -> dict[str, bytes]:
        """Return the adapter's config and weights, by file name. The arguments are those of `_store_with_peft`."""
        if self._trained_names:
            tensors = {stored_name: trained[name].float() for stored_name, name in self._trained_names.items()}
            return {ADAPTER_CONFIG: self._config, ADAPTER_WEIGHTS: safetensors.torch.save(tensors, METADATA)}

        files = _store_with_peft(make_skeleton(), model, source, trained)
        stored = safetensors.torch.load(files[ADAPTER_WEIGHTS])
        names = {PEFT_PREFIX + name.replace(".default", ""): name for name in trained}
        if stored.keys() == names.keys() and all(stored[key].equal(trained[names[key]].float()) for key in names):
            self._config = files[ADAPTER_CONFIG]
            self._trained_names = names
        return files


def _store_with_peft(
    skeleton: PreTrainedModel, model: ModelRecord, source: ModelSource, trained: dict[str, Tensor]
) -> dict[str, bytes]:
    """The adapter's config and weights, by file name.

    `skeleton` is the base on the meta device, and gets the adapter. `source` is where the base is now, and `trained`
    are the checkpoint's tensors.
    """
    wrapper = add_recorded_adapter(skeleton, model)
    wrapper.active_peft_config.base_model_name_or_path = source.name
    wrapper.active_peft_config.revision = source.revision
    if score_layer_of(skeleton):
        wrapper.active_peft_config.task_type = PEFT_TASK
    for name, parameter in skeleton.named_parameters():
        if name in trained:
            fill_parameter(parameter, trained[name].float())
    with tempfile.TemporaryDirectory() as folder:
        wrapper.save_pretrained(folder, save_embedding_layers=False)
        files = {name: data for name, data in files_in(folder).items() if name.startswith("adapter_")}

    # peft knows nothing of the modules that trained whole. Of a tie, it needs both ends.
    whole_weights = {
        name: parameter.detach().clone()
        for name, parameter in skeleton.named_parameters(remove_duplicate=False)
        if not parameter.is_meta and "lora_" not in name and "token_adapter" not in name
    }
    if whole_weights:
        files |= _with_modules_to_save(files, whole_weights)
    return files


def _with_modules_to_save(files: dict[str, bytes], weights: dict[str, Tensor]) -> dict[str, bytes]:
    """The adapter's two files, with `weights` added as peft would have stored its own `modules_to_save`."""
    config = json.loads(files[ADAPTER_CONFIG])
    modules = {name.rpartition(".")[0] for name in weights}
    if config["task_type"] == PEFT_TASK:
        # peft adds a classifier's head itself. If it is listed, transformers 5.17 leaves it random.
        modules.discard(SCORE_LAYER)
    config["modules_to_save"] = sorted(modules) or None
    tensors = safetensors.torch.load(files[ADAPTER_WEIGHTS])
    tensors |= {PEFT_PREFIX + name: weight for name, weight in weights.items()}
    return {
        ADAPTER_CONFIG: json.dumps(config, indent=2).encode(),
        ADAPTER_WEIGHTS: safetensors.torch.save(tensors, METADATA),
    }


def add_recorded_adapter(skeleton: PreTrainedModel, model: ModelRecord) -> "PeftModel":
    """Give the skeleton the adapter that the run trained, without its values."""
    assert model.adapter is not None
    return add_adapter(skeleton, Adapter(**model.adapter), model.fresh_tokens)


def fill_parameter(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter values. They are swapped in, which works on the meta device, and a tied head sees them too."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
