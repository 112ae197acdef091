"""Going on from an exported adapter, which `model.lora.init_from` names: a folder, a run's folder or a hub id."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from packing.compat.tokenization import model_file
from packing.core.errors import PackingError, brief
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.reward_model import PEFT_TASK, SCORE_LAYER

if TYPE_CHECKING:
    from peft import PeftModel

INIT_FROM_KEY = "model.lora.init_from"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # of the names in an adapter's file
_PEFTS_CLASSIFIER_NAMES = ("classifier", "pre_classifier", SCORE_LAYER)  # it lists all, whichever the model has

# The keys of peft's config that say where an adapter lies.
_PLACEMENT_KEYS = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "layers_pattern",
)


def read_adapter_settings(init_from: str) -> Adapter:
    """The settings that a saved adapter fixes: its rank, its scaling, its kind and where it lies."""
    config = _read_config(init_from)
    has_biases = config.get("bias", "none") != "none" or config.get("lora_bias")
    if config.get("peft_type") != "LORA" or has_biases:
        raise PackingError(f"{INIT_FROM_KEY}: {init_from} is no LoRA adapter, or has biases, which is unsupported.")
    modules_to_save = config.get("modules_to_save") or ()
    if config.get("task_type") == PEFT_TASK:  # a score layer always trains whole
        modules_to_save = [name for name in modules_to_save if name not in _PEFTS_CLASSIFIER_NAMES]
    return Adapter(
        rank=config.get("r", False),
        alpha=config.get("lora_alpha", False),
        rslora=config.get("use_rslora", False),
        dora=config.get("use_dora", False),
        modules_to_save=tuple(modules_to_save),
        placement={key: config[key] for key in _PLACEMENT_KEYS if config.get(key)},
    )


def is_reward_adapter(init_from: str) -> bool:
    """Whether a saved adapter makes a reward model of its base. It then holds the score layer."""
    return _read_config(init_from).get("task_type") == PEFT_TASK


def read_trained_tokens(init_from: str, vocab_size: int) -> list[int]:
    """The tokens whose rows a saved adapter has trained, in order. All must be below `vocab_size`."""
    indices = _read_config(init_from).get("trainable_token_indices") or []
    token_lists = indices.values() if isinstance(indices, dict) else [indices]  # by layer, or one list for all
    tokens = sorted({token for token_list in token_lists for token in token_list})
    if tokens and tokens[-1] >= vocab_size:
        raise PackingError(
            f"{INIT_FROM_KEY}: {init_from} has trained the token {tokens[-1]}, which this run lacks. Give the "
            "model.add_tokens, model.add_plain_tokens and data.chat_template of the run that made it."
        )
    return tokens


@torch.no_grad()
def load_adapter(wrapper: "PeftModel", init_from: str) -> None:
    """Load a saved adapter's weights into the one that `add_adapter` made. Every tensor must find its place."""
    import peft

    try:
        saved = load_file(find_adapter_file(init_from, ADAPTER_WEIGHTS))
    except SafetensorError as error:
        raise PackingError(
            f"{INIT_FROM_KEY}: the {ADAPTER_WEIGHTS} of {init_from} is damaged: {brief(error)}"
        ) from None
    saved_token_indices = _read_config(init_from).get("trainable_token_indices")
    model = wrapper.get_base_model()
    weights = dict(model.named_parameters(remove_duplicate=False))

    for_peft: dict[str, Tensor] = {}
    try:
        for key, tensor in saved.items():
            name = key.removeprefix(PEFT_PREFIX)
            if name in weights and weights[name].requires_grad:  # it trains whole, which peft knows nothing of
                weights[name].copy_(tensor)
            elif ".token_adapter.trainable_tokens_delta" in key:
                layer_name = name.partition(".token_adapter")[0]
                for_peft[key] = _place_saved_rows(model, layer_name, tensor, saved_token_indices)
            else:
                for_peft[key] = tensor
        # peft wants rows for every layer that has some, even where the saved adapter trained none.
        current_rows = {
            name.replace(".default", ""): weight.detach().clone()
            for name, weight in wrapper.named_parameters()
            if "tokens_delta" in name
        }
        result = peft.set_peft_model_state_dict(wrapper, current_rows | for_peft)
    except (RuntimeError, AttributeError, KeyError) as error:
        raise PackingError(f"{INIT_FROM_KEY}: {init_from} does not fit this model: {brief(error)}") from None

    missing = [key for key in result.missing_keys if ".lora_" in key]
    frozen_here = [key for key in for_peft if ".lora_" not in key and "tokens_delta" not in key]
    unfit = [*result.unexpected_keys, *missing, *frozen_here]
    if unfit:
        example = unfit[0].removeprefix(PEFT_PREFIX)
        raise PackingError(f"{INIT_FROM_KEY}: {init_from} does not fit this model, as in {example}.")


def _place_saved_rows(model: nn.Module, layer_name: str, saved_rows: Tensor, saved_token_indices: Any) -> Tensor:
    """The layer's trainable rows [tokens, hidden], with the saved ones in their places. This run may train more."""
    token_adapter: Any = model.get_submodule(layer_name).token_adapter
    saved_tokens = saved_token_indices
    if not isinstance(saved_tokens, list):  # by layer; a tied head has the embedding's
        saved_tokens = saved_token_indices.get(layer_name) or next(iter(saved_token_indices.values()))
    tokens = token_adapter.token_indices["default"]
    rows = token_adapter.trainable_tokens_delta["default"].detach().clone()
    rows[[tokens.index(token) for token in saved_tokens]] = saved_rows.to(rows)
    return rows


def _read_config(init_from: str) -> dict[str, Any]:
    return json.loads(find_adapter_file(init_from, ADAPTER_CONFIG).read_bytes())


def find_adapter_file(init_from: str, name: str) -> Path:
    """The local path of one of a saved adapter's files, which is downloaded if it is on the hub."""
    path = Path(init_from).expanduser()
    looks_like_hub_id = init_from.count("/") == 1 and not init_from.startswith(("/", ".", "~"))
    if looks_like_hub_id and not path.exists():
        try:
            return Path(model_file(init_from, name, revision=None))
        except Exception as error:  # the hub client raises many kinds
            raise PackingError(
                f"{INIT_FROM_KEY}: {init_from} is no folder, and the hub has no {name} for it: {brief(error)}"
            ) from None
    for folder in (path, path / "adapter", path / "model"):
        if (folder / name).is_file():
            return folder / name
    raise PackingError(f"{INIT_FROM_KEY}: {init_from} has no {name}. `packing export --adapter` writes one.")


def digest_adapter(name: str) -> str:
    """Hash a saved adapter's weights. Runs and folders of scores store this, to notice another adapter."""
    return xxhash.xxh3_128_hexdigest(find_adapter_file(name, ADAPTER_WEIGHTS).read_bytes())
