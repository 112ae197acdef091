"""FSDP's and DeepSpeed's settings, which both trainers spell alike."""

from packing.porting.keys import Keys, OtherKeys
from packing.porting.reading import read_mapping
from packing.porting.run_settings import AUTOMATIC

_STAYS_ON_GPU = (
    "Weights and optimizer state stay on the GPUs, so the run needs more VRAM. `packing plan` says how much."
)

_FSDP_KEYS = OtherKeys(
    not_needed={
        "*version *auto_wrap_policy *transformer_layer_cls_to_wrap *min_num_params *state_dict_type *sharding_strategy "
        "*reshard_after_forward *cpu_ram_efficient_loading *sync_module_states *use_orig_params *limit_all_gathers "
        "*prefetch *activation_checkpointing *cpu_offload_pin_memory": AUTOMATIC
    },
    not_carried={
        "*offload_params": _STAYS_ON_GPU,
        "*mixed_precision_policy": "model.dtype sets the compute precision.",
    },
)
_DEEPSPEED_KEYS = OtherKeys(
    not_needed={
        "zero_optimization.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer compile": AUTOMATIC,
        "steps_per_print wall_clock_breakdown": "Every step is logged.",
        "fp16.loss_scale* fp16.initial_scale_power fp16.hysteresis fp16.min_loss_scale fp16.auto_cast": (
            "Without float16 the loss needs no scaling."
        ),
    },
    not_carried={
        "zero_optimization.offload_* zero_optimization.cpu_offload*": _STAYS_ON_GPU,
        "zero_optimization.zero_quantized_*": "Weights and gradients are sent unquantized.",
        "optimizer.* scheduler.*": "DeepSpeed's own optimizer and schedule are not used. Compare the `train` section.",
        "bf16.enabled fp16.enabled": "model.dtype sets the compute precision.",
    },
)


def carry_sharding(keys: Keys) -> None:
    _carry_fsdp(keys)
    _carry_deepspeed(keys)


def _carry_fsdp(keys: Keys) -> None:
    options = str(keys.get("fsdp", "")).lower()
    if keys.get("fsdp"):
        sharding = "ddp" if "no_shard" in options else "fsdp"
        keys.carry("fsdp", "train.sharding", sharding, _STAYS_ON_GPU if "offload" in options else "")
    else:
        keys.not_needed("fsdp", "It is switched off.")

    if "fsdp_config" in keys and (settings := _read_settings(keys, "fsdp_config")):
        if "sharding" not in keys.port.tree["train"]:
            keys.carry("(FSDP)", "train.sharding", "fsdp")
        settings.settle_rest(_FSDP_KEYS)


def _carry_deepspeed(keys: Keys) -> None:
    if not keys.get("deepspeed"):
        keys.not_needed("deepspeed", "It is switched off.")
        return
    settings = _read_settings(keys, "deepspeed")
    if not settings:
        keys.port.set("train.sharding", "ddp" if "z0" in keys.text("deepspeed") else "fsdp")
        return

    zero = settings.section("zero_optimization")
    zero.carry("stage", "train.sharding", "fsdp" if zero.number("stage") else "ddp")
    for key in ("offload_optimizer", "offload_param"):
        if zero.section(key).text("device", "none") == "none":
            zero.not_needed(key, "It is switched off.")
    if settings.get("gradient_clipping", "auto") != "auto":
        settings.carry("gradient_clipping", "train.max_grad_norm", settings.number("gradient_clipping") or None)
    _settle_autos(settings)
    settings.settle_rest(_DEEPSPEED_KEYS)


def _read_settings(keys: Keys, key: str) -> Keys | None:
    """Read settings that are given in place or as a file's name. Return None if that file is missing."""
    if isinstance(keys.get(key), dict):
        return keys.section(key)
    file = keys.port.find(keys.text(key))
    if not file:
        keys.differs(key, "The file was not found. train.sharding takes its place, and its other settings are lost.")
        return None
    keys.carried(key, f"The keys of {file} are listed as {key}.*")
    values, _ = read_mapping(file)
    return Keys(keys.port, values, f"{key}.")


def _settle_autos(settings: Keys) -> None:
    for key, value in settings.values.items():
        if value == "auto":
            settings.not_needed(key, "DeepSpeed takes it from the config's other keys.")
        elif isinstance(value, dict) and settings.prefix + key not in settings.port.entries:
            _settle_autos(settings.section(key))
