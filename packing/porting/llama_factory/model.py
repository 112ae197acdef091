"""LLaMA-Factory's keys for the model: its files, tokens, trained weights and precision."""

from pathlib import Path

from packing.porting.keys import Keys
from packing.porting.reading import read_mapping
from packing.porting.run_settings import (
    carry_lora_dropout,
)

_LORA_SHAPE_KEYS = ("lora_rank", "lora_alpha", "lora_target", "additional_target", "use_rslora", "use_dora")


def carry_model(keys: Keys) -> None:
    """Carry the model's name and the added tokens."""
    keys.carry("model_name_or_path", "model.name", keys.text("model_name_or_path"))
    if "model_revision" in keys:
        keys.carry("model_revision", "model.revision", keys.text("model_revision"))
    special_key = keys.first_of("add_special_tokens", "new_special_tokens")
    for key, ours in ((special_key, "add_tokens"), ("add_tokens", "add_plain_tokens")):
        keys.port.add_tokens(ours, keys.names(key, separator=","))
        if key in keys:
            keys.differs(key, f"model.{ours}. New embeddings start from the mean of the others, with no noise.")


def carry_trained_weights(keys: Keys) -> None:
    """Carry `finetuning_type` and its options. The objective must have been carried."""
    kind = keys.text("finetuning_type", "lora")
    is_lora = kind not in ("full", "freeze")
    if is_lora:
        _carry_lora(keys)
        if kind != "lora":
            keys.not_carried("finetuning_type", "A plain LoRA adapter trains in its place.")
    else:
        keys.carried("finetuning_type", "All weights train by default.")
        for key in (*_LORA_SHAPE_KEYS, "lora_dropout"):
            keys.not_needed(key, "The original trains no adapter either.")
        if keys.flag("train_from_scratch"):
            keys.carry("train_from_scratch", "model.from_scratch", True)
    if kind == "freeze":
        _carry_frozen_layers(keys)
    else:
        for key in ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules"):
            keys.not_needed(key, "It is for `finetuning_type: freeze`.")

    for key, ours in (("freeze_vision_tower", "vision_tower"), ("freeze_multi_modal_projector", "projector")):
        if keys.flag(key, True):
            keys.carried(key, "It is frozen by default.")
        elif kind == "full":
            keys.carry(key, f"model.{ours}", "full")
        elif is_lora and ours == "vision_tower" and "init_from" not in keys.port.tree["model"]["lora"]:
            keys.carry(key, f"model.{ours}", "lora")
        else:
            keys.not_carried(key, f"It stays frozen. model.{ours} can train it.")


def _carry_lora(keys: Keys) -> None:
    keys.port.set("model.lora", {})
    keys.explain("finetuning_type", "model.lora")
    carry_lora_dropout(keys)
    is_nf4 = keys.text("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if keys.number("quantization_bit") == 4:
        keys.carry("quantization_bit", "model.quantize", "nf4", "" if is_nf4 else "It is bitsandbytes' NF4.")
    if is_nf4:
        keys.carried("quantization_method", "model.quantize uses bitsandbytes.")

    adapters = keys.names("adapter_name_or_path", separator=",")
    if len(adapters) == 1 and not keys.flag("create_new_adapter"):
        difference = ""
        if keys.port.objective in ("dpo", "ipo", "kto"):
            difference = "The reference model includes this adapter. The original's was the base without it."
        keys.carry("adapter_name_or_path", "model.lora.init_from", adapters[0], difference)
        for key in _LORA_SHAPE_KEYS:
            keys.not_needed(key, "The adapter in adapter_name_or_path has its own.")
        return

    rank = keys.count("lora_rank", 8)
    keys.carry("lora_rank", "model.lora.rank", rank)
    keys.carry("lora_alpha", "model.lora.alpha", keys.number("lora_alpha") or 2 * rank)
    targets = keys.names("lora_target", separator=",")
    if targets in ([], ["all"]):
        keys.carried(
            "lora_target", "Every linear layer of the decoder gets the adapter, and so do a mixture's experts."
        )
    else:
        keys.carry("lora_target", "model.lora.targets", targets)
    if "additional_target" in keys:
        keys.carry("additional_target", "model.lora.modules_to_save", keys.names("additional_target", separator=","))
    for name in ("rslora", "dora"):
        if f"use_{name}" in keys:
            keys.carry(f"use_{name}", f"model.lora.{name}", keys.flag(f"use_{name}"))


def _carry_frozen_layers(keys: Keys) -> None:
    """Turn "train the last N layers" into a list of all else, which takes the model's number of layers."""
    key = "freeze_trainable_layers"
    layers = _count_layers(keys.text("model_name_or_path"))
    is_whole_layers = keys.text("freeze_trainable_modules", "all") == "all" and not keys.flag("use_llama_pro")
    if not layers or not is_whole_layers:
        change = (
            "ALL weights train. List those that should not in model.freeze, such as [embed_tokens, 'layers.[0-9]']."
        )
        if not layers:
            change += " Or download the model and convert again."
        for lost_key in ("finetuning_type", key, "freeze_trainable_modules", "freeze_extra_modules"):
            keys.not_carried(lost_key, change)
        return

    given = keys.text(key, "2")
    if not given.removeprefix("-").isdecimal():
        raise keys.error(key, f"should be a whole number, not {given}")
    trained = int(given)  # the last so many, or if negative the first
    frozen_layers = range(layers - trained) if trained > 0 else range(-trained, layers)
    extra_modules = keys.names("freeze_extra_modules", separator=",")
    frozen = [name for name in ("embed_tokens", "model.norm", "lm_head") if name.split(".")[-1] not in extra_modules]
    keys.port.set("model.freeze", frozen + [f"layers.{layer}" for layer in frozen_layers])
    keys.explain(key, f"model.freeze lists what does not train, of the model's {layers} layers.")
    for carried_key in ("finetuning_type", "freeze_trainable_modules", "freeze_extra_modules"):
        keys.carried(carried_key, "model.freeze")


def _count_layers(model: str) -> int | None:
    """Read the number of layers from a model's folder or from the hub's cache, if it is there."""
    from huggingface_hub import try_to_load_from_cache

    file = Path(model) / "config.json"
    if not file.is_file():
        try:
            cached = try_to_load_from_cache(model, "config.json")
        except ValueError:  # it is no hub id
            return None
        if not isinstance(cached, str):
            return None
        file = Path(cached)
    config, _ = read_mapping(file)
    return config.get("num_hidden_layers")


def carry_precision(keys: Keys) -> None:
    """Set `model.dtype`. The trained weights must have been carried."""
    is_bfloat16 = keys.flag("bf16") or keys.flag("pure_bf16")
    dtype = "auto"
    if is_bfloat16:
        dtype = "bfloat16"
    elif not keys.flag("fp16") and "lora" not in keys.port.tree["model"]:  # the original casts what trains to float32
        dtype = "float32"
    keys.carry("bf16", "model.dtype", dtype)
    for key in ("fp16", "pure_bf16"):
        keys.carried(key, f"model.dtype: {dtype}")
    if keys.flag("fp16"):
        keys.not_carried("fp16", "There is no float16. The run computes in bfloat16, or in float32 on older GPUs.")
    if keys.flag("pure_bf16"):
        keys.differs("pure_bf16", "What trains and its optimizer state stay in float32, which takes more VRAM.")
