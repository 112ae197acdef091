"""The `train` and `run` sections."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from packing.config.intervals import Interval, OptionalInterval
from packing.config.values import (
    Amount,
    AutoOrBool,
    BelowOne,
    Count,
    Fraction,
    PoolSize,
    Positive,
    Section,
    Text,
    Whole,
    as_entries,
    value_or_schedule,
    value_or_word,
)
from packing.core.stages import stages_of
from packing.core.user_code import UserFunction, load_user_function

# Each of these is 1 if it is left to the run. Only `model_fields_set` tells that from a 1 that the user has asked for.
SPLIT_KEYS = ("sequence_parallel", "expert_parallel")

Split = Annotated[Any, value_or_word(Count, "a number from 1", "auto")]
Tracker = Literal["tensorboard", "wandb", "mlflow"]


def _objective(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if callable(value) or isinstance(value, UserFunction):
        return load_user_function(value, "objective")
    raise ValueError("should be a name, or module:function")


def _callbacks(value: Any) -> tuple[Any, ...]:
    entries = as_entries(value)
    if any(isinstance(entry, int | float | list | dict | None) for entry in entries):
        raise ValueError("should be module:object, or a list of those")
    return tuple(entry if isinstance(entry, str) else load_user_function(entry, "callback") for entry in entries)


def _profile(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError("should be true, false or a number of steps")
    return value


def _int_if_whole(value: float) -> float:
    return int(value) if value == int(value) else value


def _two_betas(value: Any) -> Any:
    entries = as_entries(value)
    if len(entries) != 2:
        raise ValueError("should be two numbers, such as [0.9, 0.95]")
    return entries


def _trackers(value: Any) -> Any:
    return [entry for entry in as_entries(value) if entry != "none"]


class TrainConfig(Section):
    """Any further keys are the objective's options, such as `beta`. objective_options.py checks those."""

    model_config = ConfigDict(extra="allow")

    workers: PoolSize = "auto"
    """How many processes train, each with one GPU: a number, or `[min, max]`. `auto` is one for each GPU, but no more
    than a step has packs for. With no GPU, `auto` is 1.
    """

    use_gpu: AutoOrBool = "auto"
    """Whether to train on GPUs. `auto` is true if the machine has a GPU, or the cluster can get one."""

    cpus_per_worker: Count | None = None
    """The CPUs that each worker reserves, which is also its number of torch threads. By default it is 1, except that
    CPU workers on an embedded Ray divide all the cores between them.
    """

    packs_per_step: Annotated[Any, value_or_schedule(Count, Count)] = 8
    """The global [batch size](training.md#batch-size-and-gradient-accumulation), in packs. It need not divide by the
    number of workers, and gradient accumulation is automatic. The default is lowered if `data.seq_len: auto` comes to
    more than 2,048.

    A [schedule](stream.md#change-the-mixture-or-the-batch-size-during-a-run) ramps the batch size up:
    `[[0, 64], [1e9, 256]]` is 64 at first, and 256 after a billion tokens.
    """

    epochs: Annotated[Positive, AfterValidator(_int_if_whole), PlainSerializer(_int_if_whole)] | None = None
    """End the run after this many epochs. `2.5` is two epochs, and half of a third one's estimated tokens.

    A run ends at the first limit that it reaches of `train.epochs`, `train.max_steps` and `train.max_tokens`. With none
    of the three, it trains for one epoch.
    """

    max_steps: Count | None = None
    """End the run after this many optimizer steps."""

    max_tokens: Count | None = None
    """End the run after this many tokens, such as `1e12`. The step that reaches the number is the last."""

    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """The [optimizer](training.md#optimizers)."""

    lr: Annotated[Any, value_or_word(Amount, "a finite number from 0", "auto")] = "auto"
    """The peak [learning rate](training.md#learning-rate). `auto` chooses it by the objective, and by whether the run
    trains from scratch, fine-tunes in full or uses LoRA.
    """

    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """The learning rate schedule. `wsd` is warm-up, a stable phase, and a linear decay.

    If `train.max_tokens` is the limit that comes first, the schedule follows tokens. A batch size ramp, or a branch
    with another batch size, then stays on the same curve.

    Otherwise the schedule follows steps. Its length is `train.max_steps`, or an estimate from a seeded sample of the
    data. The estimate does not depend on the number of workers. Any steps beyond the estimate train at the schedule's
    last rate, which is above zero.
    """

    warmup: Amount = 0.03
    """The length of the learning rate's warm-up: a number of steps such as `100`, or a fraction of the run such as
    `0.1`.
    """

    rewarmup: Whole = 0
    """For a [branch](resume.md#start-a-new-run-from-a-checkpoint): the learning rate climbs from 0 to the schedule's
    over this many steps.
    """

    decay: Positive = 0.2
    """The length of the decay in the `wsd` schedule: a number of steps such as `100`, or a fraction of the run such as
    `0.1`.
    """

    min_lr_ratio: Fraction = 0.1
    """The learning rate that the schedule decays to, as a fraction of `train.lr`."""

    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(_two_betas)] = (0.9, 0.999)
    """AdamW's β₁ and β₂."""

    eps: Positive = 1e-8
    """AdamW's ε."""

    weight_decay: Amount = 0.01
    """The weight decay. Norms and biases get none."""

    max_grad_norm: Positive | None = 1.0
    """Gradient clipping: a gradient with a larger norm is scaled down to this one. `null` turns clipping off."""

    objective: Annotated[Any, PlainValidator(_objective, json_schema_input_type=str)] = "sft"
    """The [loss](objectives.md) to train with: one of the names under
    [Options of the objectives](#options-of-the-objectives), such as `sft` or `dpo`, or your own as `module:function` or
    `module:Class`.
    """

    share_prefixes: AutoOrBool = "auto"
    """Compute a [prefix that documents share](sharing.md), such as a system prompt, only once. `auto` does so if enough
    prefixes repeat.
    """

    unpacked_steps: Whole = 0
    """For this many steps at the start, each pack holds one document. It is for base models that give NaN on full packs
    at first.
    """

    max_skipped_steps: Count = 5
    """A step whose loss or gradient is NaN or infinite is skipped. This many such steps in a row stop the run."""

    skip_spikes: Positive | None = None
    """Skip a step whose loss or gradient norm [spikes](training.md#loss-spikes-and-z-loss) by this many standard
    deviations, such as `6`.
    """

    eval_every: OptionalInterval = None
    """How often to evaluate: a number of steps, or of epochs, as in `1 epoch`, `0.5 epochs` or `1/3 epoch`. Half an
    epoch is half of its estimated tokens. By default, a run evaluates only at its end.
    """

    eval_steps: Count | None = None
    """Limit each evaluation to this many steps' worth of packs. By default, all the evaluation data is used."""

    eval_on_start: bool = False
    """Also evaluate before step 1."""

    eval_samples: Annotated[Whole, Field(le=64)] = 0
    """Generate text for this many [sample prompts](training.md#evaluation) at each evaluation."""

    early_stopping: Count | None = None
    """End the run after this many evaluations in a row with no new best loss."""

    token_accuracy: bool = False
    """Log the share of targets that are the model's likeliest token."""

    callbacks: Annotated[Any, PlainValidator(_callbacks, json_schema_input_type=list[str])] = ()
    """Your own [callbacks](own-loop.md#add-a-callback), each as `module:object`. In Python, an entry may be the object
    itself.
    """

    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    """How several GPUs hold the model. With `ddp` each has a whole copy, and with `fsdp` each has a shard.
    [`auto`](memory.md#what-the-run-chooses-for-you) takes the fastest that fits in VRAM.
    """

    shard_group: Count | None = None
    """FSDP shards the model over this many ranks, and replicates it over the rest, which is HSDP. By default it shards
    over all ranks, though `train.sharding: auto` may choose the ranks of one node.
    """

    sequence_parallel: Split = 1
    """[Split each pack](multi-gpu.md#sequence-parallelism) over this many GPUs. If you leave the key out or set it to
    `auto`, the run raises it where nothing else fits in VRAM.
    """

    expert_parallel: Split = 1
    """[Split the experts](multi-gpu.md#expert-parallelism) of a mixture-of-experts model over this many GPUs. If you
    leave the key out or set it to `auto`, the run raises it where that is faster, or where nothing else fits in VRAM.
    """

    activation_checkpointing: Annotated[Any, value_or_word(bool, "true, false", "auto", "selective")] = "auto"
    """Recompute activations in the backward pass to save VRAM, which is also called
    [gradient checkpointing](memory.md#gradient-checkpointing). `selective` recomputes less than `true`. `auto` takes
    the fastest that fits.
    """

    offload: AutoOrBool = "auto"
    """CPU offloading for [long context](memory.md#long-context-and-cpu-offloading). `true` keeps each layer's input in
    host memory, and runs the MLP in slices. `auto` does so only if nothing else fits in VRAM.
    """

    forward_tokens: Annotated[Any, value_or_word(Count | None, "a number from 1, null", "auto")] = "auto"
    """The micro-batch size: the most tokens that one forward pass computes. It cannot be below `data.seq_len`, and only
    a single preference pair may exceed it. It changes speed and memory, and never the global batch size. `auto` takes
    the fastest that fits. `null` is one pack of `data.seq_len` tokens.
    """

    compile: AutoOrBool = "auto"
    """Compile the layers with `torch.compile`. `auto` is true on a GPU, and false on a CPU."""

    float8: bool = False
    """Run the layers' [matmuls in float8](speed.md#fp8-training) (FP8)."""

    peak_flops: Positive | None = None
    """One device's peak FLOP/s, from which the metric `mfu` is computed. Common GPUs are known, and need no value."""

    profile: Annotated[Any, PlainValidator(_profile, json_schema_input_type=bool | Whole)] = False
    """Write a [profiler trace](speed.md#profile-a-run). `true` traces three steps, and a number traces that
    many.
    """

    @model_validator(mode="before")
    @classmethod
    def _auto_splits_are_left_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not (key in SPLIT_KEYS and value == "auto")}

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
    """The run's folder or URI, for its checkpoints, metrics and final model. If it holds a checkpoint, the run
    [resumes](resume.md).
    """

    name: Text | None = None
    """The run's name in Weights & Biases and MLflow. By default it is the last part of `run.dir`."""

    checkpoint_every: Interval = 500
    """How often to save a checkpoint, in steps or epochs, as in `train.eval_every`. One is also saved at the end."""

    checkpoint_every_s: Positive | None = 1800.0
    """Also save a checkpoint when this many seconds have passed since the last. `null` turns that off."""

    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept. Older ones are deleted."""

    keep_every: OptionalInterval = None
    """How often to save a checkpoint that is never deleted, in steps or epochs, as in `train.eval_every`. With the
    default `run.checkpoint_every`, `5000` keeps every tenth checkpoint.
    """

    keep_best: bool = False
    """Keep the checkpoint with the lowest evaluation loss, and export it to `best/`."""

    trackers: Annotated[tuple[Tracker, ...], BeforeValidator(_trackers)] = ("tensorboard",)
    """Where metrics are logged, in addition to `metrics.jsonl`. Install `wandb` or `mlflow` yourself, and set them up
    through their own environment variables.
    """

    export_every: OptionalInterval = None
    """How often to export the model to `snapshots/`, in steps or epochs, as in `train.eval_every`. A snapshot loads
    with `from_pretrained`, and is never deleted.
    """

    max_failures: Whole = 3
    """How many [failures](resume.md#what-happens-when-something-fails) are retried. Each new checkpoint resets the
    count.
    """

    stall_timeout_s: Positive = 1800
    """If no rank sends a heartbeat for this many seconds, the run counts as hung, and restarts. Each micro-batch and
    each write of a checkpoint sends one.
    """

    wait_for_nodes_s: Positive = 1800
    """How many seconds to wait for the workers to get their nodes, and then for their first step."""

    branch_from: Text | None = None
    """A run, or one of its checkpoints, that this run [branches](resume.md#start-a-new-run-from-a-checkpoint) from."""

    skip_steps: Whole = 0
    """For a branch: how many steps of the parent run's data to leave out, such as those that caused a loss spike."""

    @model_validator(mode="after")
    def _only_a_branch_skips(self) -> Self:
        if self.skip_steps and not self.branch_from:
            raise ValueError("skip_steps needs run.branch_from")
        return self
