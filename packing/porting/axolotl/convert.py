"""Converting an axolotl config, apart from its datasets."""

import re

from packing.porting.axolotl.datasets import carry_datasets
from packing.porting.axolotl.other_keys import OTHER_KEYS
from packing.porting.keys import Keys
from packing.porting.optimization import (
    carry_batch,
    carry_length,
    carry_no_packing,
    carry_optimizer,
    carry_schedule,
    carry_warmup,
)
from packing.porting.run_settings import (
    carry_evaluation,
    carry_lora_dropout,
    carry_model_switches,
    carry_run_dir,
    carry_saving,
)
from packing.porting.sharding import carry_sharding

_OBJECTIVES = ("dpo", "ipo", "orpo", "simpo", "kto", "grpo")
_PROJECTIONS = re.compile(r"\((?:\?:)?([\w|]+)\)_proj\$?$")  # the end of a pattern such as `.*\.(q|v)_proj`
_GRPO_DIFFERS = (
    "`packing train` learns from stored rollouts, and these sources hold prompts. To sample and reward while training, "
    "give this config to packing.Engine in a loop of your own: see docs/guides/rl.md."
)


def convert_axolotl(keys: Keys) -> None:
    """Fill `keys.port` from the whole of an axolotl config."""
    _carry_objective(keys)
    _carry_model(keys)
    _carry_tokens(keys)
    _carry_adapter(keys)
    _carry_precision(keys)
    carry_model_switches(keys)

    carry_datasets(keys)
    keys.carry("seed", "data.seed", keys.number("seed", 42))

    carry_length(keys, "num_epochs", default_epochs=1)
    if "learning_rate" in keys:
        keys.carry("learning_rate", "train.lr", keys.number("learning_rate"))
    else:
        keys.differs("learning_rate", "It is missing, and axolotl has no default. train.lr: auto chooses one.")
    _carry_warmup(keys)
    carry_schedule(keys, "lr_scheduler", default="cosine")
    carry_optimizer(keys, "optimizer")
    carry_sharding(keys)
    _carry_batch(keys)

    carry_evaluation(keys, "early_stopping_patience", on_start=True)
    carry_run_dir(keys)
    carry_saving(keys)
    if not any(key in keys for key in ("save_steps", "saves_per_epoch", "save_strategy")):
        keys.carry("save_strategy", "run.checkpoint_every", "1 epochs")
    if "save_total_limit" not in keys:
        keys.carry("save_total_limit", "run.keep_checkpoints", 4)
    _carry_trackers(keys)
    keys.settle_rest(OTHER_KEYS)


def _carry_objective(keys: Keys) -> None:
    if keys.flag("process_reward_model"):
        raise keys.error("process_reward_model", "has no counterpart: a reward model here scores whole answers")
    if keys.flag("reward_model"):
        keys.carry("reward_model", "train.objective", "reward")
        if keys.number("num_labels", 1) == 1:
            keys.carried("num_labels", "A reward model gives one score.")
        if "center_rewards_coefficient" in keys:
            coefficient = keys.number("center_rewards_coefficient")
            keys.carry("center_rewards_coefficient", "train.center_rewards_coefficient", coefficient)
        return
    if not keys.get("rl"):
        for key in ("rl_beta", "dpo_beta", "orpo_alpha", "simpo_gamma", "cpo_alpha"):
            keys.not_needed(key, "Without `rl` the original does not use it either.")
        return

    objective = keys.text("rl").lower()
    if objective not in _OBJECTIVES:
        raise keys.error("rl", f"is {objective}, which has no counterpart. These have: {', '.join(_OBJECTIVES)}")
    keys.carry("rl", "train.objective", objective, _GRPO_DIFFERS if objective == "grpo" else "")
    if objective == "grpo":
        _carry_grpo_options(keys.section("trl"))
    else:
        _carry_preference_options(keys, objective)


def _carry_grpo_options(trl: Keys) -> None:
    """Carry the options of the loss. Those of sampling are arguments of `Engine.generate`."""
    for name in ("beta", "epsilon", "epsilon_high"):
        if name in trl:
            trl.carry(name, f"train.{name}", trl.number(name))
    if isinstance(trl.get("scale_rewards"), bool):
        trl.carry("scale_rewards", "train.scale_rewards", trl.flag("scale_rewards"))


def _carry_preference_options(keys: Keys, objective: str) -> None:
    trl = keys.section("trl")
    if "beta" in trl:
        trl.carry("beta", "train.beta", trl.number("beta"))
        beta_key = "trl.beta"
    else:
        beta_key = keys.first_of("rl_beta", "dpo_beta", "orpo_alpha")
        keys.carry(beta_key, "train.beta", keys.number(beta_key, 0.1))
    for key in ("rl_beta", "dpo_beta", "orpo_alpha"):
        if key != beta_key:
            keys.not_needed(key, f"{beta_key} overrules it.")

    if objective == "dpo":
        _carry_dpo_losses(keys)
    elif objective == "simpo":
        keys.carry("simpo_gamma", "train.simpo_gamma", keys.number("simpo_gamma", 0.5))
        keys.carry("cpo_alpha", "train.sft_weight", keys.number("cpo_alpha", 1))  # TRL adds this loss unless it is 0
    elif objective == "kto":
        for name in ("desirable_weight", "undesirable_weight"):
            keys.carry(f"kto_{name}", f"train.{name}", keys.number(f"kto_{name}") or 1)


def _carry_dpo_losses(keys: Keys) -> None:
    losses = keys.names("dpo_loss_type") or ["sigmoid"]
    if losses == ["ipo"]:
        keys.carry("dpo_loss_type", "train.objective", "ipo")
    elif losses == ["sigmoid"]:
        keys.carried("dpo_loss_type", "train.objective: dpo")
    if losses != ["ipo"] and "dpo_label_smoothing" in keys:
        keys.carry("dpo_label_smoothing", "train.label_smoothing", keys.number("dpo_label_smoothing"))
    if "rpo_alpha" in keys:
        keys.carry("rpo_alpha", "train.sft_weight", keys.number("rpo_alpha"))


def _carry_model(keys: Keys) -> None:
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


def _carry_tokens(keys: Keys) -> None:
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


def _carry_adapter(keys: Keys) -> None:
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


def _carry_precision(keys: Keys) -> None:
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


def _carry_warmup(keys: Keys) -> None:
    max_steps = keys.port.tree["train"].get("max_steps")
    if "warmup_steps" in keys:
        carry_warmup(keys, "warmup_steps", other_key="warmup_ratio")
    elif "warmup_ratio" in keys:
        carry_warmup(keys, "warmup_ratio", other_key="warmup_steps")
    elif max_steps:
        keys.carry("warmup_steps", "train.warmup", min(int(0.03 * max_steps), 100))
    else:
        keys.carry(
            "warmup_ratio", "train.warmup", 0.03, "axolotl caps its default at 100 steps: set 100 in a long run."
        )


def _carry_batch(keys: Keys) -> None:
    if keys.flag("sample_packing"):
        keys.carried("sample_packing", "Packing is on by default.")
    elif "pretraining_dataset" in keys:
        keys.not_carried("sample_packing", "Texts are packed, and each attends only to itself.")
    else:
        carry_no_packing(keys, "sample_packing")

    parallel_key = keys.first_of("context_parallel_size", "sequence_parallel_degree")
    gpus_per_sequence = keys.count(parallel_key)
    if gpus_per_sequence > 1:
        keys.carry(parallel_key, "train.sequence_parallel", gpus_per_sequence)
    else:
        keys.not_needed(parallel_key, "It is switched off.")

    stated_gpus = None
    for key in ("dp_shard_size", "dp_replicate_size"):
        if key in keys:
            stated_gpus = (stated_gpus or gpus_per_sequence) * keys.count(key)
            keys.carried(key, "It counts GPUs for train.packs_per_step. The layout is chosen automatically.")
    if "ray_num_workers" in keys:
        stated_gpus = stated_gpus or keys.count("ray_num_workers")
        keys.carry("ray_num_workers", "train.workers", keys.count("ray_num_workers"))

    per_gpu = keys.count("micro_batch_size") * keys.count("gradient_accumulation_steps")
    if "batch_size" in keys and "gradient_accumulation_steps" not in keys:
        per_gpu = keys.count("batch_size")
    carry_batch(keys, per_gpu, ("micro_batch_size", "gradient_accumulation_steps", "batch_size"), stated_gpus)


def _carry_trackers(keys: Keys) -> None:
    trackers = ["tensorboard"]
    if (keys.flag("use_wandb") or "wandb_project" in keys) and keys.text("wandb_mode") != "disabled":
        trackers.append("wandb")
    if keys.flag("use_mlflow") or "mlflow_experiment_name" in keys or "mlflow_tracking_uri" in keys:
        trackers.append("mlflow")
    keys.port.set("run.trackers", trackers)
    for key in ("use_tensorboard", "use_wandb", "use_mlflow"):
        keys.carried(key, "run.trackers")

    for key in ("wandb_project", "wandb_entity", "wandb_mode", "mlflow_tracking_uri", "mlflow_experiment_name"):
        if key in keys:
            keys.differs(key, f"run.trackers. The tracker reads this from the environment: set {key.upper()}.")
    name_key = keys.first_of("wandb_name", "mlflow_run_name")
    if name_key in keys:
        keys.carry(name_key, "run.name", keys.text(name_key))
