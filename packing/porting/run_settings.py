"""What both trainers spell alike, and what does not touch the gradients: the folder, saving and evaluating."""

import os
from fractions import Fraction

from packing.porting.keys import Keys, OtherKeys

AUTOMATIC = "It only tunes speed or memory, and such settings are chosen automatically."

SHARED_KEYS = OtherKeys(
    not_needed={
        "logging_steps logging_strategy logging_first_step disable_tqdm log_level": "Every step is logged.",
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers": (
            "Tokenizer actors feed the GPUs, as many as data.actors allows."
        ),
        "gradient_checkpointing_kwargs tf32 torch_compile torch_compile_* torch_empty_cache_steps low_cpu_mem_usage "
        "fp8_enable_fsdp_float8_all_gather": AUTOMATIC,
        "ddp ddp_* local_rank device device_map use_ray ray_run_name ray_init_kwargs resources_per_worker": (
            "Ray starts and connects the workers."
        ),
        "remove_unused_columns": "The row format chooses the columns.",
        "save_only_model save_safetensors": "Checkpoints can always resume, and the model is saved as safetensors.",
        "streaming": "Data is always streamed.",
        "include_tokens_per_second include_num_input_tokens_seen": "Tokens and speed are always logged.",
    },
    not_carried={
        "resume_from_checkpoint": (
            "The run starts at step 0, since the original's checkpoints cannot be resumed. To go on from their "
            "weights, set model.name or model.lora.init_from."
        ),
        "hub_model_id hub_strategy hub_revision hub_private_repo push_to_hub": (
            "Nothing is uploaded while training. Afterwards, run: packing export RUN --push OWNER/NAME"
        ),
        "neftune_noise_alpha": "No noise is added to the embeddings.",
        "group_by_length": "Steps are not made of examples of similar length.",
        "dataloader_drop_last": "An epoch's last, short batch is trained on.",
        "auto_find_batch_size": "The batch size is not lowered. The micro-batch is chosen to fit.",
        "loraplus_*": "There is no LoRA+: both matrices train at train.lr.",
        "optim_args optim_target_modules lr_scheduler_kwargs.*": "The optimizer and the schedule run without it.",
        "metric_for_best_model greater_is_better": "The best checkpoint is the one with the lowest evaluation loss.",
        "full_determinism": "The data's order is deterministic, and GPU kernels may not be.",
        "use_swanlab swanlab_* use_trackio trackio_* use_comet comet_*": (
            "Nothing is logged there. run.trackers has tensorboard, wandb and mlflow."
        ),
    },
    harmless={"metric_for_best_model": "eval_loss", "neftune_noise_alpha": 0},
)


def carry_run_dir(keys: Keys) -> None:
    if "output_dir" not in keys:
        keys.port.set("run.dir", f"runs/{keys.port.original.stem}")
        return
    folder = keys.text("output_dir")
    if os.path.isdir(folder) and os.listdir(folder):
        keys.carry("output_dir", "run.dir", f"{os.path.normpath(folder)}-packing", "The original's folder is in use.")
    else:
        keys.carry("output_dir", "run.dir", folder)


def carry_saving(keys: Keys) -> None:
    """Carry how often checkpoints are saved, and how many are kept."""
    _carry_interval(keys, "run.checkpoint_every", "save_steps", "save_strategy", "saves_per_epoch")
    if keys.text("save_strategy") in ("no", "best"):
        keys.not_carried("save_strategy", "Checkpoints are saved all the same, so that a run can resume.")
    if keys.number("save_total_limit"):
        keys.carry("save_total_limit", "run.keep_checkpoints", keys.count("save_total_limit"))


def carry_evaluation(keys: Keys, patience_key: str, on_start: bool) -> None:
    """Carry when to evaluate, and what depends on that. `on_start` is the original's default for `eval_on_start`."""
    tree = keys.port.tree
    strategy_key = keys.first_of("eval_strategy", "evaluation_strategy")
    if not (tree["data"].get("eval") or tree["data"].get("holdout")):
        timing_keys = (strategy_key, "eval_steps", "evals_per_epoch", "eval_on_start")
        for key in (*timing_keys, patience_key, "load_best_model_at_end"):
            keys.not_needed(key, "There is no data to evaluate on.")
        return

    if keys.text(strategy_key) == "no":
        keys.differs(strategy_key, "The run evaluates once, at its end.")
        for key in ("eval_steps", "evals_per_epoch"):
            keys.not_needed(key, f"{strategy_key} overrules it.")
    else:
        _carry_interval(keys, "train.eval_every", "eval_steps", strategy_key, "evals_per_epoch")
    evaluates_often = "eval_every" in tree["train"]
    if "eval_on_start" in keys or (on_start and evaluates_often):
        keys.carry("eval_on_start", "train.eval_on_start", keys.flag("eval_on_start", on_start))

    if keys.number(patience_key) and evaluates_often:
        keys.carry(patience_key, "train.early_stopping", keys.count(patience_key))
    else:
        keys.not_carried(patience_key, "The run does not stop early. train.early_stopping needs train.eval_every.")
    if keys.flag("load_best_model_at_end"):
        keys.carry(
            "load_best_model_at_end", "run.keep_best", True, "The best model is in best/, and the last in model/."
        )
    else:
        keys.not_needed("load_best_model_at_end", "It is switched off.")


def _carry_interval(keys: Keys, ours: str, steps_key: str, strategy_key: str, per_epoch_key: str) -> None:
    steps = keys.number(steps_key)
    per_epoch = keys.number(per_epoch_key)
    max_steps = keys.port.tree["train"].get("max_steps")
    if keys.text(strategy_key) == "epoch":
        keys.carry(strategy_key, ours, "1 epochs")
        keys.not_needed(steps_key, f"{strategy_key} overrules it.")
        keys.not_needed(per_epoch_key, f"{strategy_key} overrules it.")
        return

    keys.carried(strategy_key, ours)
    if steps >= 1:
        keys.carry(steps_key, ours, int(steps))
        keys.not_carried(per_epoch_key, f"{steps_key} is used.")
    elif (steps or per_epoch) and max_steps:  # a share of the run
        share = steps or 1 / (per_epoch * (keys.number("num_epochs", 1) or 1))
        keys.carry(steps_key if steps else per_epoch_key, ours, max(round(share * max_steps), 1))
    elif steps or per_epoch:
        epochs = steps * keys.port.tree["train"]["epochs"] if steps else 1 / per_epoch
        keys.carry(steps_key if steps else per_epoch_key, ours, f"{Fraction(epochs).limit_denominator(10**6)} epochs")
    else:
        keys.not_needed(steps_key, "It is switched off.")
        keys.not_needed(per_epoch_key, "It is switched off.")
        keys.not_carried(strategy_key, f"No interval is given. Set {ours}.")


def carry_model_switches(keys: Keys) -> None:
    """Carry the switches for the model's code, gradient checkpointing and float8."""
    if "trust_remote_code" in keys:
        keys.carry("trust_remote_code", "model.trust_remote_code", keys.flag("trust_remote_code"))
    if keys.get("gradient_checkpointing"):
        keys.carry("gradient_checkpointing", "train.activation_checkpointing", True)
    else:
        keys.not_needed(
            "gradient_checkpointing", "train.activation_checkpointing: auto uses it only where it is needed."
        )
    if not keys.flag("fp8"):
        keys.not_needed("fp8", "It is switched off.")
    elif "quantize" in keys.port.tree["model"]:
        keys.not_carried("fp8", "A model in 4 bits cannot use float8 matmuls.")
    else:
        keys.carry("fp8", "train.float8", True)


def carry_lora_dropout(keys: Keys) -> None:
    dropout = keys.number("lora_dropout")
    objective = keys.port.objective
    if not dropout or objective in ("sft", "grpo"):
        keys.carry("lora_dropout", "model.lora.dropout", dropout)
    elif objective == "reward":
        keys.not_carried("lora_dropout", "A reward model trains without dropout.")
    else:
        keys.carried("lora_dropout", "No dropout: the original's trainer switches it off for this objective.")
