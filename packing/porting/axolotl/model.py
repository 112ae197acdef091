"""axolotl's keys for the model: its files, tokens, adapter and precision."""

import re

from packing.porting.keys import Keys
from packing.porting.run_settings import (
    carry_lora_dropout,
)

_PROJECTIONS = re.compile(r"\((?:\?:)?([\w|]+)\)_proj\$?$")  # the end of a pattern such as `.*\.(q|v)_proj`


def carry_model(keys: Keys) -> None:
    """Carry which model is loaded, and how."""
    name = keys.text("base_model")
    keys.carry("base_model", "model.name", name)
    if keys.text("base_model_config") == name:
        keys.not_needed("base_model_config", "It is the model's own.")
    if "tokenizer_config" in keys:
        keys.carry("tokenizer_config", "model.tokenizer", keys.text("tokenizer_config"))
    revision_key = keys.first_of("revision_of_model", "model_revision")
    if revision_key in keys:
        keys.carry(revision_key, "model.revision", keys.text(revision_key))
    overrides_key = keys.first_of("overrides_of_model_config", "model_config")
    if overrides_key in keys:
        keys.carry(overrides_key, "model.overrides", keys.section(overrides_key).values)
    if keys.flag("reinit_weights") and "adapter" not in keys:
        keys.carry("reinit_weights", "model.from_scratch", True)

    class_key = keys.first_of("type_of_model", "model_type")
    endings = ("ForCausalLM", "ForConditionalGeneration", "ForImageTextToText")
    if keys.text(class_key).endswith(endings) or keys.port.objective == "reward":
        keys.not_needed(class_key, "The class follows from the model's config and the objective.")

    if "processor_type" in keys and "adapter" not in keys and not keys.flag("freeze_mm_modules"):
        keys.port.set("model.vision_tower", "full")
        keys.port.set("model.projector", "full")
        keys.explain("freeze_mm_modules", "model.vision_tower: full, model.projector: full")
    elif keys.flag("freeze_mm_modules"):
        keys.carried("freeze_mm_modules", "The vision tower and the projector are frozen by default.")


def carry_tokens(keys: Keys) -> None:
    """Carry the EOS and the added tokens."""
    port = keys.port
    special = keys.section("special_tokens")
    if "eos_token" in special:
        special.carry("eos_token", "model.eos_token", special.text("eos_token"))
        port.add_tokens("add_tokens", [special.text("eos_token")])  # axolotl adds one that the tokenizer lacks
    port.add_tokens("add_tokens", special.names("additional_special_tokens"))
    special.carried("additional_special_tokens", "model.add_tokens")
    if isinstance(keys.get("tokens"), dict):
        keys.not_carried("tokens", "It should be a list. The tokenizer keeps its own tokens, which may be the same.")
    else:
        port.add_tokens("add_plain_tokens", keys.names("tokens"))
        keys.carried("tokens", "model.add_plain_tokens")
    if keys.get("fix_untrained_tokens") is True:
        keys.carry("fix_untrained_tokens", "model.init_untrained_tokens", True, "It covers the chat template's tokens.")


def carry_adapter(keys: Keys) -> None:
    """Carry LoRA and QLoRA. The objective must have been carried."""
    kind = keys.text("adapter")
    if not kind:
        for key in keys.values:
            if key.startswith(("lora_", "peft_")) and key != "lora_model_dir":
                keys.not_needed(key, "Without `adapter` the original trains all weights too.")
        return
    keys.port.set("model.lora", {})
    if kind in ("lora", "qlora"):
        keys.carried("adapter", "model.lora")
    else:
        keys.not_carried("adapter", "A plain LoRA adapter trains in its place.")
    if keys.flag("load_in_4bit") or (kind == "qlora" and not keys.flag("gptq")):
        keys.carry("load_in_4bit", "model.quantize", "nf4")
    carry_lora_dropout(keys)

    if "lora_model_dir" in keys:
        keys.carry("lora_model_dir", "model.lora.init_from", keys.text("lora_model_dir"))
        shape_keys = ("lora_r", "lora_alpha", "lora_target_modules", "lora_target_linear", "lora_modules_to_save")
        for key in (*shape_keys, "peft_use_rslora", "peft_use_dora"):
            keys.not_needed(key, "The adapter in lora_model_dir has its own.")
        return

    keys.carry("lora_r", "model.lora.rank", keys.count("lora_r", 8))  # where axolotl has no default, peft's
    keys.carry("lora_alpha", "model.lora.alpha", keys.number("lora_alpha", 8))
    _carry_lora_targets(keys)
    if "lora_modules_to_save" in keys:
        keys.carry("lora_modules_to_save", "model.lora.modules_to_save", keys.names("lora_modules_to_save"))
    for name in ("rslora", "dora"):
        if f"peft_use_{name}" in keys:
            keys.carry(f"peft_use_{name}", f"model.lora.{name}", keys.flag(f"peft_use_{name}"))


def _carry_lora_targets(keys: Keys) -> None:
    key = "lora_target_modules"
    targets = keys.names(key)
    all_linear = "Every linear layer of the decoder gets the adapter by default, and so do a mixture's experts."
    keys.carried("lora_target_linear", all_linear)
    if keys.flag("lora_target_linear") or targets == ["all-linear"]:
        keys.carried(key, all_linear)
        if any("embed" in target or target == "lm_head" for target in targets):
            keys.not_carried(key, "The embeddings and the head get no adapter. List all modules in model.lora.targets.")
        return

    keys.not_needed("lora_target_linear", "It is switched off.")
    if not targets:
        keys.differs(key, f"No module is named. {all_linear}")
    elif all(re.fullmatch(r"[\w.]+", target) for target in targets):
        keys.carry(key, "model.lora.targets", targets)
    elif projections := _PROJECTIONS.search(targets[0]):
        names = [f"{name}_proj" for name in projections[1].split("|")]
        keys.carry(key, "model.lora.targets", names, "These are the pattern's names, in every layer of the decoder.")
    else:
        keys.not_carried(key, f"model.lora.targets takes names and no pattern. {all_linear}")


def carry_precision(keys: Keys) -> None:
    """Set `model.dtype`."""

    def is_on(key: str) -> bool:
        return keys.get(key) == "full" or (keys.get(key) != "auto" and keys.flag(key))

    precision_keys = ("bf16", "bfloat16", "fp16", "float16", "float32")
    is_half = is_on("fp16") or is_on("float16")
    dtype = "auto"
    if is_on("bf16") or is_on("bfloat16"):
        dtype = "bfloat16"
    elif is_on("float32") or (keys.get("bf16", "auto") != "auto" and not is_half):
        dtype = "float32"
    keys.port.set("model.dtype", dtype)
    for key in precision_keys:
        keys.carried(key, f"model.dtype: {dtype}")
    for key in ("fp16", "float16"):
        if is_on(key) and dtype == "auto":
            keys.not_carried(key, "There is no float16. The run computes in bfloat16, or in float32 on older GPUs.")
