"""Converting a LLaMA-Factory config, apart from its datasets and its template."""

import math
from pathlib import Path

from packing.porting.keys import Keys
from packing.porting.llama_factory.datasets import carry_datasets
from packing.porting.llama_factory.other_keys import OTHER_KEYS
from packing.porting.llama_factory.templates import carry_template
from packing.porting.optimization import (
    MUON_DIFFERS,
    carry_batch,
    carry_length,
    carry_no_packing,
    carry_optimizer,
    carry_schedule,
    carry_warmup,
)
from packing.porting.reading import read_mapping
from packing.porting.run_settings import (
    carry_evaluation,
    carry_lora_dropout,
    carry_model_switches,
    carry_run_dir,
    carry_saving,
)
from packing.porting.sharding import carry_sharding

_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto", "orpo": "orpo"}
_PAIR_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
# The objectives' options, each with the stages that read it. `dpo_*`, `kto_beta` and `orpo_beta` are older names.
_STAGES_OF_OPTION = {
    "pref_beta": ("dpo", "kto"),
    "pref_ftx": ("dpo", "kto"),
    "pref_loss": ("dpo",),
    "dpo_beta": ("dpo",),
    "dpo_ftx": ("dpo",),
    "dpo_loss": ("dpo",),
    "dpo_label_smoothing": ("dpo",),
    "simpo_gamma": ("dpo",),
    "kto_beta": ("kto",),
    "kto_chosen_weight": ("kto",),
    "kto_rejected_weight": ("kto",),
    "orpo_beta": ("orpo",),
}
_LORA_SHAPE_KEYS = ("lora_rank", "lora_alpha", "lora_target", "additional_target", "use_rslora", "use_dora")
_TRACKERS = ("tensorboard", "wandb", "mlflow")


def convert_llama_factory(keys: Keys) -> None:
    """Fill `keys.port` from the whole of a LLaMA-Factory config."""
    stage = keys.text("stage", "sft")
    _carry_objective(keys, stage)
    _carry_model(keys)
    _carry_trained_weights(keys)
    _carry_precision(keys)
    carry_model_switches(keys)

    carry_datasets(keys, stage)
    carry_template(keys, stage)
    _carry_sequences(keys, stage)
    seed_key = "data_seed" if "data_seed" in keys else "seed"
    keys.carry(seed_key, "data.seed", keys.number(seed_key, 42))

    carry_length(keys, "num_train_epochs", default_epochs=3)
    keys.carry("learning_rate", "train.lr", keys.number("learning_rate", 5e-5))
    if keys.number("warmup_steps") or "warmup_ratio" not in keys:
        carry_warmup(keys, "warmup_steps", other_key="warmup_ratio")
    else:
        carry_warmup(keys, "warmup_ratio", other_key="warmup_steps")
    carry_schedule(keys, "lr_scheduler_type", default="linear")
    _carry_default_decay(keys)
    carry_optimizer(keys, "optim")
    if keys.flag("use_muon"):
        keys.carry("use_muon", "train.optimizer", "muon", MUON_DIFFERS)
    carry_sharding(keys)
    _carry_batch(keys)

    carry_evaluation(keys, "early_stopping_steps", on_start=False)
    carry_run_dir(keys)
    carry_saving(keys)
    if "save_total_limit" not in keys:
        keys.differs("save_total_limit", "The original keeps every checkpoint, and run.keep_checkpoints the last 3.")
    _carry_logging(keys)
    keys.settle_rest(OTHER_KEYS)


def _carry_objective(keys: Keys, stage: str) -> None:
    if stage not in _STAGES:
        raise keys.error(
            "stage",
            f"is {stage}, which has no counterpart. These have: {', '.join(_STAGES)}. For RL, see docs/guides/rl.md",
        )
    objective = _STAGES[stage]
    if objective == "sft":
        keys.carried("stage", "train.objective: sft, the default, is next-token prediction on texts or chats.")
    else:
        keys.carry("stage", "train.objective", objective)

    for key, stages in _STAGES_OF_OPTION.items():
        if stage not in stages:
            keys.not_needed(key, "It is for another stage.")
    if stage == "dpo":
        _carry_pair_loss(keys)
    if stage == "kto":
        keys.carry("kto_chosen_weight", "train.desirable_weight", keys.number("kto_chosen_weight", 1))
        keys.carry("kto_rejected_weight", "train.undesirable_weight", keys.number("kto_rejected_weight", 1))
    if stage in ("dpo", "kto", "orpo"):
        beta_key = keys.first_of("pref_beta", f"{stage}_beta")
        keys.carry(beta_key, "train.beta", keys.number(beta_key, 0.1))


def _carry_pair_loss(keys: Keys) -> None:
    loss_key = keys.first_of("pref_loss", "dpo_loss")
    objective = _PAIR_LOSSES.get(keys.text(loss_key, "sigmoid"), "")
    if objective:
        keys.carry(loss_key, "train.objective", objective)
    sft_weight_key = keys.first_of("pref_ftx", "dpo_ftx")
    if sft_weight_key in keys and objective != "orpo":
        keys.carry(sft_weight_key, "train.sft_weight", keys.number(sft_weight_key))
    if "dpo_label_smoothing" in keys and objective == "dpo":
        keys.carry("dpo_label_smoothing", "train.label_smoothing", keys.number("dpo_label_smoothing"))
    if objective == "simpo":
        keys.carry("simpo_gamma", "train.simpo_gamma", keys.number("simpo_gamma", 0.5))
    else:
        keys.not_needed("simpo_gamma", "It is for another loss.")


def _carry_model(keys: Keys) -> None:
    keys.carry("model_name_or_path", "model.name", keys.text("model_name_or_path"))
    if "model_revision" in keys:
        keys.carry("model_revision", "model.revision", keys.text("model_revision"))
    special_key = keys.first_of("add_special_tokens", "new_special_tokens")
    for key, ours in ((special_key, "add_tokens"), ("add_tokens", "add_plain_tokens")):
        keys.port.add_tokens(ours, keys.names(key, separator=","))
        if key in keys:
            keys.differs(key, f"model.{ours}. New embeddings start from the mean of the others, with no noise.")


def _carry_trained_weights(keys: Keys) -> None:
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


def _carry_precision(keys: Keys) -> None:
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


def _carry_sequences(keys: Keys, stage: str) -> None:
    """Carry the sequence length, the packing, what happens to long rows, and which tokens have a loss."""
    keys.carry("cutoff_len", "data.seq_len", keys.count("cutoff_len", 2048))
    packing_key = keys.first_of("packing", "sft_packing")
    packs = stage in ("pt", "sft") and (keys.flag(packing_key, default=stage == "pt") or keys.flag("neat_packing"))
    isolated = "Here a document never attends to the one before it. In the original it did."
    keys.carried("neat_packing", "Packed documents are always kept apart.")
    if not packs:
        carry_no_packing(keys, packing_key)
    elif stage == "pt":
        keys.carry(packing_key, "data.packing", "wrap", isolated)
    elif keys.flag("neat_packing"):
        keys.carried(packing_key, "Packing is on by default.")
    else:
        keys.differs(packing_key, f"Packing is on by default. {isolated}")

    if stage == "pt":
        keys.carry("(long rows)", "data.overlong", "split" if packs else "truncate")
    else:
        difference = "A long row loses its end. The original shortens both the prompt and the answer."
        keys.carry("(long rows)", "data.overlong", "truncate", difference)

    for key, targets in (("train_on_prompt", "all"), ("mask_history", "last_turn")):
        if keys.flag(key) and stage == "sft":
            keys.carry(key, "data.targets", targets)
        else:
            keys.not_needed(key, "It is switched off, or is for another stage.")
    if keys.flag("disable_shuffling"):
        keys.carry("disable_shuffling", "data.shuffle", False)


def _carry_default_decay(keys: Keys) -> None:
    """Write out that LLaMA-Factory's WSD schedule decays over two thirds of what follows the warm-up."""
    train = keys.port.tree["train"]
    if train["schedule"] != "wsd" or "decay" in train:
        return
    key = "(the length of the decay)"
    warmup = train["warmup"]
    if warmup < 1:
        keys.carry(key, "train.decay", round(2 / 3 * (1 - warmup), 6))
    elif warmup < train.get("max_steps", 0):
        keys.carry(key, "train.decay", math.ceil(2 / 3 * (train["max_steps"] - warmup)))
    else:
        keys.carry(key, "train.decay", round(2 / 3, 6), "It is a share of the whole run, with its warm-up.")


def _carry_batch(keys: Keys) -> None:
    stated_gpus = None
    if "ray_num_workers" in keys:
        stated_gpus = keys.count("ray_num_workers")
        keys.carry("ray_num_workers", "train.workers", stated_gpus)
    per_gpu = keys.count("per_device_train_batch_size", 8) * keys.count("gradient_accumulation_steps")
    carry_batch(keys, per_gpu, ("per_device_train_batch_size", "gradient_accumulation_steps"), stated_gpus)


def _carry_logging(keys: Keys) -> None:
    if "report_to" in keys:
        names = [name for name in keys.names("report_to", separator=",") if name != "none"]
        trackers = [name for name in names if name in _TRACKERS]
        others = ", ".join(name for name in names if name not in _TRACKERS)
        keys.carry("report_to", "run.trackers", trackers, f"There is no tracker named {others}." if others else "")
    if "run_name" in keys:
        keys.carry("run_name", "run.name", keys.text("run_name"))
    if keys.flag("compute_accuracy") and keys.port.objective == "sft":
        keys.carry("compute_accuracy", "train.token_accuracy", True)
