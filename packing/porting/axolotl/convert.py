"""Converting an axolotl config: the order of its parts, and its schedule, batch and logging."""

from packing.porting.axolotl.datasets import carry_datasets
from packing.porting.axolotl.model import carry_adapter, carry_model, carry_precision, carry_tokens
from packing.porting.axolotl.objectives import carry_objective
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
    carry_model_switches,
    carry_run_dir,
    carry_saving,
)
from packing.porting.sharding import carry_sharding


def convert_axolotl(keys: Keys) -> None:
    """Fill `keys.port` from the whole of an axolotl config."""
    carry_objective(keys)
    carry_model(keys)
    carry_tokens(keys)
    carry_adapter(keys)
    carry_precision(keys)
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
