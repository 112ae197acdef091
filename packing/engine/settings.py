"""The engine's settings, as plain data."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from packing.core.image_spans import ImageSetup
from packing.core.pack_limits import PackLimits
from packing.core.prefixes import WORTH_SHARING
from packing.stream.batching.micro_batches import Batching

AUTO = "auto"
TUNED = ("sharding", "activation_checkpointing", "forward_tokens", "compile")  # may be `auto` until the planner chooses
SPLITS = ("expert_parallel", "sequence_parallel")
_SAVING_WORTH_A_ROUTERS_LOSS = 0.2


@dataclass(frozen=True)
class EngineSettings:
    """Up to `compile`, each field is the config's key of the same name."""

    seq_len: int
    packs_per_step: int = 8  # the largest number, if it changes as the run goes
    seed: int = 0
    attention: str = AUTO
    share_prefixes: bool | Literal["auto"] = "auto"
    token_accuracy: bool = False

    optimizer: str = "adamw"
    lr: float = 2e-5
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float | None = 1.0

    sequence_parallel: int = 1
    expert_parallel: int = 1
    float8: bool = False
    shard_group: int | None = None
    sharding: str = AUTO
    activation_checkpointing: bool | Literal["auto", "selective"] = "auto"
    forward_tokens: Any = AUTO  # the tokens of a micro-batch; None: one pack
    offload: bool = False  # `auto` is false here, with `may_offload`
    compile: bool | Literal["auto"] = "auto"

    # False: the model is only run. Its weights are frozen and in the compute precision, and it has no optimizer.
    trains: bool = True

    # From the data.
    shared: float = 0  # the share of the sample's tokens that sharing prefixes would save
    images: ImageSetup | None = field(default=None, compare=False, repr=False)  # if the data has any
    limits: PackLimits = field(default_factory=PackLimits)
    # If set, a segment may be longer than `seq_len`, up to this. No memory is planned for that.
    tolerated_len: int | None = None

    # For and from the planner.
    may_split: tuple[str, ...] = ()  # those of `SPLITS` that it may raise if nothing else fits
    may_offload: bool = False  # it may switch `offload` on if nothing else fits
    host_memory: float = math.inf  # the most bytes that it may then pin for a rank
    may_run_eager: bool = False  # `compile` was `auto`, so a layer that does not compile is no error
    gathered_layers: int = 0  # FSDP gathers this many last layers once a step, and not for every pass
    # Under selective checkpointing: the matmuls whose outputs are saved, by their order in a layer (None: every other),
    # and how many first layers save only their input.
    kept_products: tuple[int, ...] | None = None
    whole_layers: int = 0

    @property
    def sharded(self) -> bool:
        return self.sharding == "fsdp"

    @property
    def needs_fsdp(self) -> bool:
        return bool(self.shard_group) or self.expert_parallel > 1

    @property
    def longest_segment(self) -> int:
        return self.tolerated_len or self.seq_len

    @property
    def micro_batch_tokens(self) -> int:
        return self.forward_tokens or self.seq_len

    @property
    def most_pass_tokens(self) -> int:
        """The most tokens that one pass may compute. A pair is never divided, so it may exceed a micro-batch."""
        return max(self.micro_batch_tokens, self.limits.example_tokens(self.seq_len))

    @property
    def most_rank_tokens(self) -> int:
        """The most tokens of one pass that one rank computes."""
        return math.ceil(self.most_pass_tokens / self.sequence_parallel)

    @property
    def wants_sharing(self) -> bool:
        if self.share_prefixes == AUTO:
            return self.shared >= WORTH_SHARING
        return bool(self.share_prefixes)

    def why_router_prevents_sharing(self, router_coefficient: float) -> str | None:
        """Return a reason if `auto` should not share prefixes on a model with this auxiliary loss."""
        if router_coefficient and self.share_prefixes == AUTO and self.shared < _SAVING_WORTH_A_ROUTERS_LOSS:
            return "it would change the router's auxiliary loss, for a small saving"
        return None

    def batching(self, share: bool, routed: bool = False) -> Batching:
        """Return how a step is divided into micro-batches.

        `routed`: the model has a router's loss. That depends on the micro-batches, so examples are not regrouped across
        packs merely to balance the ranks.
        """
        regroups = share or (self.share_prefixes and not routed)
        return Batching(
            self.forward_tokens, self.micro_batch_tokens if regroups else None, share, self.sharded, self.seq_len
        )

    def packs_per_rank(self, ranks: int) -> int:
        return math.ceil(self.packs_per_step / (ranks // self.sequence_parallel))

    def idle_notices(self, ranks: int) -> list[str]:
        """Return a line for the user if the packs of a step divide so unevenly that GPUs wait."""
        packs = self.packs_per_step
        data_ranks = ranks // self.sequence_parallel
        capacity = self.packs_per_rank(ranks) * data_ranks
        if packs > 0.95 * capacity:
            return []
        even_sizes = " or ".join(str(size) for size in (capacity - data_ranks, capacity) if size)
        even_workers = max(count for count in range(1, data_ranks) if packs % count == 0) * self.sequence_parallel
        return [
            f"train.packs_per_step={packs} does not divide by the {data_ranks} data-parallel ranks, so GPUs are idle "
            f"for up to {1 - packs / capacity:.0%} of the time. train.packs_per_step={even_sizes} would divide, and so "
            f"would train.workers={even_workers}."
        ]

    def updated(self, **changes: Any) -> "EngineSettings":
        return replace(self, **changes)

    def untuned(self) -> "EngineSettings":
        """Replace each `auto` by what it means on a CPU."""
        packs = self.limits.packs_worth_joining if self.wants_sharing else 1
        return self._replace_auto(
            sharding="fsdp" if self.needs_fsdp else "ddp",
            activation_checkpointing=self.offload,
            forward_tokens=packs * self.seq_len if packs > 1 else None,
            compile=False,
        )

    def lightest(self, ranks: int) -> "EngineSettings":
        """Replace each `auto` by the value that needs the least GPU memory, for when the planner cannot say more."""
        return self.updated(may_run_eager=self.compile == AUTO)._replace_auto(
            sharding="fsdp" if ranks > 1 or self.needs_fsdp else "ddp",
            activation_checkpointing=True,
            forward_tokens=None,
            compile=True,
        )

    def _replace_auto(self, **values: Any) -> "EngineSettings":
        return self.updated(**{key: value for key, value in values.items() if getattr(self, key) == AUTO})

    def choices(self) -> dict[str, Any]:
        """Return what each `auto` has become, as `plan` reports it."""
        selective = self.activation_checkpointing == "selective"
        return {
            "sharding": self.sharding,
            "activation_checkpointing": self.activation_checkpointing,
            "offload": self.offload,
            "forward_tokens": self.micro_batch_tokens,
            "compile": self.compile,
            "shard_group": self.shard_group,
            "expert_parallel": self.expert_parallel,
            "sequence_parallel": self.sequence_parallel,
            "gathered_layers": self.gathered_layers,
            "kept_products": len(self.kept_products) if selective and self.kept_products is not None else None,
            "whole_layers": self.whole_layers if selective else None,
        }


def describe_choices(choices: dict[str, Any]) -> str:
    """Write `EngineSettings.choices` as overrides. What has no config key follows in brackets."""
    overrides = {key: f"train.{key}={str(choices[key]).lower()}" for key in TUNED}
    if choices["offload"]:
        overrides["offload"] = "train.offload=true"
    for key in ("shard_group", *SPLITS):
        if (choices[key] or 1) > 1:
            overrides[key] = f"train.{key}={choices[key]}"
    if choices["gathered_layers"]:
        overrides["sharding"] += f" ({choices['gathered_layers']} layers stay gathered through a step)"
    if choices["activation_checkpointing"] == "selective":
        saved = choices["kept_products"]
        if saved is None:
            detail = "a layer saves attention and every other matmul"
        else:
            detail = f"a layer saves attention and {saved} {'matmul' if saved == 1 else 'matmuls'}"
        if choices["whole_layers"]:
            detail += f"; {choices['whole_layers']} layers are recomputed whole"
        overrides["activation_checkpointing"] += f" ({detail})"
    return " ".join(overrides.values())
