"""The settings of the training step, as plain data."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from packing.core.image_spans import ImageSetup
from packing.core.prefixes import WORTH_SHARING
from packing.stream.batching.micro_batches import Batching

AUTO = "auto"
TUNED = ("sharding", "activation_checkpointing", "forward_tokens", "compile")
SPLITS = ("expert_parallel", "sequence_parallel")
_WORTH_A_ROUTERS_LOSS = 0.2


@dataclass(frozen=True)
class StepSettings:
    """The config's keys under their own names. Those in `TUNED` may be `auto` until the planner has chosen."""

    seq_len: int
    packs_per_step: int = 8  # the most, under a ramp
    seed: int = 0
    attention: str = AUTO
    objective: Any = "sft"  # a name, or a `UserFunction`
    beta: float = 0.1
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    simpo_gamma: float = 0.5
    share_prefixes: bool | Literal["auto"] = "auto"
    loss_weighting: str = "token"
    z_loss: float = 0.0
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
    forward_tokens: Any = AUTO  # None: one pack
    compile: bool | Literal["auto"] = "auto"

    # These have no key.
    shared: float = 0  # the part of the data's sample that sharing would save
    images: ImageSetup | None = field(default=None, compare=False, repr=False)  # if the data has any
    gathered_layers: int = 0  # FSDP gathers this many last layers once a step, and not for every pass
    kept_products: tuple[int, ...] | None = None  # under `selective`, by their order in a layer; None: every second
    whole_layers: int = 0  # under `selective`, this many first layers keep only their input
    may_split: tuple[str, ...] = ()  # those of `SPLITS` that the config leaves out, to be raised if nothing else fits
    may_run_eager: bool = False  # `compile` was `auto`, so a layer that does not compile is no error

    @classmethod
    def of(cls, config: Any, shared: float = 0, images: ImageSetup | None = None) -> "StepSettings":
        train = {each.name: getattr(config.train, each.name) for each in fields(cls) if each.name in vars(config.train)}
        train["may_split"] = tuple(key for key in SPLITS if key not in config.train.model_fields_set)
        train["may_split"] = tuple(
            e for e in train["may_split"] if e != "expert_parallel" or train["optimizer"] == "adamw"
        )
        train |= {"shared": shared, "images": images, "packs_per_step": config.train.most_packs}
        return cls(config.data.seq_len, seed=config.data.seed, attention=config.model.attention, **train)

    @property
    def sharded(self) -> bool:
        return self.sharding == "fsdp"

    @property
    def needs_fsdp(self) -> bool:
        return bool(self.shard_group) or self.expert_parallel > 1

    @property
    def micro_batch_tokens(self) -> int:
        return self.forward_tokens or self.seq_len

    @property
    def wants_sharing(self) -> bool:
        return self.shared >= WORTH_SHARING if self.share_prefixes == AUTO else bool(self.share_prefixes)

    def spares_router(self, coefficient: float) -> str | None:
        """Why `auto` does not share, if that is the reason."""
        slight = coefficient and self.share_prefixes == AUTO and self.shared < _WORTH_A_ROUTERS_LOSS
        return "it would change the router's auxiliary loss, for a small saving" if slight else None

    def batching(self, share: bool, routed: bool = False) -> Batching:
        """`routed`: a router's loss follows the micro-batch, so balance alone is no reason to regroup."""
        regrouped = self.micro_batch_tokens if share or (self.share_prefixes and not routed) else None
        return Batching(self.forward_tokens, regrouped, share, self.sharded)

    def packs_per_rank(self, ranks: int) -> int:
        return math.ceil(self.packs_per_step / (ranks // self.sequence_parallel))

    def idle_notices(self, ranks: int) -> list[str]:
        packs, data_ranks = self.packs_per_step, ranks // self.sequence_parallel
        most = self.packs_per_rank(ranks) * data_ranks
        if packs > 0.95 * most:
            return []
        batches = " or ".join(str(each) for each in (most - data_ranks, most) if each)
        workers = max(each for each in range(1, data_ranks) if packs % each == 0) * self.sequence_parallel
        return [
            f"train.packs_per_step={packs} does not divide by the {data_ranks} data-parallel ranks, so GPUs are idle "
            f"for up to {1 - packs / most:.0%} of the time. train.packs_per_step={batches} would divide, and so would "
            f"train.workers={workers}."
        ]

    def untuned(self) -> "StepSettings":
        """What `auto` means on a CPU."""
        return self._where_auto("fsdp" if self.needs_fsdp else "ddp", False, None, False)

    def lightest(self, ranks: int) -> "StepSettings":
        """And on a GPU, for a model that the planner cannot trace."""
        settings = self.updated(may_run_eager=self.compile == AUTO)
        return settings._where_auto("fsdp" if ranks > 1 or self.needs_fsdp else "ddp", True, None, True)

    def _where_auto(self, *values: Any) -> "StepSettings":
        return self.updated(
            **{key: each for key, each in zip(TUNED, values, strict=True) if getattr(self, key) == AUTO}
        )

    def updated(self, **changes: Any) -> "StepSettings":
        return replace(self, **changes)

    def choices(self) -> dict[str, Any]:
        """What each `auto` became."""
        selective = self.activation_checkpointing == "selective"
        return {
            **{key: getattr(self, key) for key in TUNED},
            "forward_tokens": self.micro_batch_tokens,
            **{key: getattr(self, key) for key in ("shard_group", *SPLITS)},
            "gathered_layers": self.gathered_layers,
            "kept_products": len(self.kept_products) if selective and self.kept_products is not None else None,
            "whole_layers": self.whole_layers if selective else None,
        }


def describe_choices(choices: dict[str, Any]) -> str:
    """As overrides, with what has no key in brackets."""
    words = {key: f"train.{key}={str(choices[key]).lower()}" for key in TUNED}
    words |= {key: f"train.{key}={choices[key]}" for key in ("shard_group", *SPLITS) if (choices[key] or 1) > 1}
    if choices["gathered_layers"]:
        words["sharding"] += f" ({choices['gathered_layers']} layers stay gathered through a step)"
    if choices["activation_checkpointing"] == "selective":
        kept = choices["kept_products"]
        products = "every second product" if kept is None else f"{kept} product{'s' * (kept != 1)}"
        whole = f"; {choices['whole_layers']} layers are recomputed whole" * bool(choices["whole_layers"])
        words["activation_checkpointing"] += f" (a layer keeps attention and {products}{whole})"
    return " ".join(words.values())
