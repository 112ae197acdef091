"""What a user must be told before serving an export."""

import json

from packing.checkpoint.record import Record
from packing.checkpoint.stamps import read_stamp
from packing.model.weights.saved_adapter import ADAPTER_CONFIG
from packing.storage.location import Location


def serving_advice(folder: Location, record: Record) -> str | None:
    """Say what the export in `folder` is not good for, and which export is. Returns None if there is nothing to say."""
    stamp = read_stamp(folder) or {}
    source = record.model.source
    if stamp.get("adapter") and source.score_head:
        return (
            f"An adapter has no config of its own, so load the one in {folder} with "
            f"AutoModelForSequenceClassification.from_pretrained(..., num_labels=1, pad_token_id={source.pad_token})."
        )
    if stamp.get("adapter"):
        return _describe_vllm_limit(folder, record)
    if stamp.get("merged_into_nf4"):
        return (
            f"{folder} holds the adapter merged into the 4-bit weights that it trained on. Loading it in NF4 again "
            "would round the fine-tune away. For a model to quantize, run `packing export --into-original`."
        )
    return None


def _describe_vllm_limit(adapter_folder: Location, record: Record) -> str | None:
    """Say why vLLM cannot serve this adapter, and what to serve instead. Returns None if nothing is in the way."""
    config = json.loads((adapter_folder / ADAPTER_CONFIG).read())
    settings = record.model_settings
    obstacles = {
        "trained token rows": config.get("trainable_token_indices"),
        "added tokens": record.model.new_tokens,
        "modules that trained whole": config.get("modules_to_save"),
        "DoRA's magnitudes": config.get("use_dora"),
        "layers in the vision tower or the projector": "lora" in (settings.vision_tower, settings.projector),
    }
    present = [name for name, is_present in obstacles.items() if is_present]
    if not present:
        return None
    return (
        f"vLLM cannot serve the adapter in {adapter_folder} as it was trained, since it has {' and '.join(present)}. "
        "Serve the merged model, which `packing export` writes without --adapter."
    )
