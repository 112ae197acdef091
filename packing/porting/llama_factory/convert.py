"""Converting a LLaMA-Factory config: the order of its parts, and its schedule, batch and logging."""

import math

from packing.porting.keys import Keys
from packing.porting.llama_factory.datasets import carry_datasets
from packing.porting.llama_factory.model import carry_model, carry_precision, carry_trained_weights
from packing.porting.llama_factory.objectives import carry_objective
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
from packing.porting.run_settings import (
    carry_evaluation,
    carry_model_switches,
    carry_run_dir,
    carry_saving,
)
from packing.porting.sharding import carry_sharding

_TRACKERS = ("tensorboard", "wandb", "mlflow")


def convert_llama_factory(keys: Keys) -> None:
    """Fill `keys.port` from the whole of a LLaMA-Factory config."""
    stage = keys.text("stage", "sft")
    carry_objective(keys, stage)
    carry_model(keys)
    carry_trained_weights(keys)
    carry_precision(keys)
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
