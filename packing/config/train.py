"""The `train` and `run` sections."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, PlainSerializer, PlainValidator, model_validator

from packing.config.values import (
    Amount,
    BelowOne,
    Count,
    Fraction,
    Interval,
    PoolSize,
    Positive,
    Section,
    Text,
    Whole,
    value_or_schedule,
    value_or_word,
)
from packing.core.stages import stages_of
from packing.core.user_code import UserFunction, load_user_function


def _objective(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if callable(value) or isinstance(value, UserFunction):
        return load_user_function(value, "objective")
    raise ValueError("should be a name, or module:function")


def _callbacks(value: Any) -> tuple[Any, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(entry if isinstance(entry, str) else load_user_function(entry, "callback") for entry in entries)


def _profile(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError("should be true, false or a number of steps")
    return value


def _int_if_whole(value: float) -> float:
    return int(value) if value == int(value) else value


def _interval_as_text(interval: Interval | None) -> str | None:
    return str(interval) if interval else None


class TrainConfig(Section):
    """Any further keys are the objective's options, such as `beta`. objective_options.py checks those."""

    model_config = ConfigDict(extra="allow")

    workers: PoolSize = "auto"
    use_gpu: Literal["auto"] | bool = "auto"
    cpus_per_worker: Count | None = None
    packs_per_step: Annotated[Any, value_or_schedule(Count, Count)] = 8
    epochs: Annotated[Positive, AfterValidator(_int_if_whole), PlainSerializer(_int_if_whole)] | None = None
    max_steps: Count | None = None
    max_tokens: Count | None = None
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    lr: Annotated[Any, value_or_word(Amount, "a finite number from 0", "auto")] = "auto"
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup: Amount = 0.03
    rewarmup: Whole = 0
    decay: Positive = 0.2
    min_lr_ratio: Fraction = 0.1
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Amount = 0.01
    max_grad_norm: Positive | None = 1.0
    objective: Annotated[Any, PlainValidator(_objective)] = "sft"  # a name in packing.objectives, or user code
    share_prefixes: Annotated[Any, value_or_word(bool, "true, false", "auto")] = "auto"
    unpacked_steps: Whole = 0
    max_skipped_steps: Count = 5
    skip_spikes: Positive | None = None
    eval_every: Count | None = None
    eval_steps: Count | None = None
    eval_on_start: bool = False
    eval_samples: Annotated[Whole, Field(le=64)] = 0
    early_stopping: Count | None = None
    token_accuracy: bool = False
    callbacks: Annotated[Any, PlainValidator(_callbacks)] = ()
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    shard_group: Count | None = None
    sequence_parallel: Count = 1
    expert_parallel: Count = 1
    activation_checkpointing: Annotated[Any, value_or_word(bool, "true, false", "auto", "selective")] = "auto"
    offload: Annotated[Any, value_or_word(bool, "true, false", "auto")] = "auto"
    forward_tokens: Annotated[Any, value_or_word(Count | None, "a number from 1, null", "auto")] = "auto"
    compile: Annotated[Any, value_or_word(bool, "true, false", "auto")] = "auto"
    float8: bool = False
    peak_flops: Positive | None = None
    profile: Annotated[Any, PlainValidator(_profile)] = False

    @property
    def objective_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def lr_is_auto(self) -> bool:
        """Whether the user has left the learning rate to us. `lr` may still hold a number: see `with_auto_lr`."""
        return self.lr == "auto" or "lr" not in self.model_fields_set

    def with_auto_lr(self, rate: float) -> "TrainConfig":
        """Put a number in place of `lr: auto` that does not count as given, so that a begun run keeps its own."""
        train = self.model_copy(update={"lr": rate})
        train.model_fields_set.discard("lr")
        return train

    @property
    def most_packs(self) -> int:
        """The most packs that any step has."""
        return max(packs for _, packs in stages_of(self.packs_per_step))

    @property
    def epoch_limit(self) -> int | None:
        """The last epoch that is begun. None: only steps or tokens limit the run."""
        if self.epochs is None and self.max_steps is None and self.max_tokens is None:
            return 1
        return math.ceil(self.epochs) if self.epochs else None


class RunConfig(Section):
    dir: Text = "runs/example"
    name: Text | None = None
    """The run's name in Weights & Biases and MLflow. By default it is the last part of `run.dir`."""
    checkpoint_every: Count = 500
    checkpoint_every_s: Positive | None = 1800.0
    keep_checkpoints: Count = 3
    keep_every: Count | None = None
    keep_best: bool = False
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ("tensorboard",)
    export_every: Annotated[Any, PlainValidator(Interval.parse), PlainSerializer(_interval_as_text)] = None
    max_failures: Whole = 3
    stall_timeout_s: Positive = 1800
    wait_for_nodes_s: Positive = 1800
    branch_from: Text | None = None
    skip_steps: Whole = 0

    @model_validator(mode="after")
    def _only_a_branch_skips(self) -> Self:
        if self.skip_steps and not self.branch_from:
            raise ValueError("skip_steps needs run.branch_from")
        return self
