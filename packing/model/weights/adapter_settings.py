"""The settings of a LoRA adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Adapter:
    """All that decides an adapter's shape and place.

    A checkpoint stores these fields by name, so a run keeps its adapter whatever becomes of `init_from` or of the
    defaults.
    """

    rank: int = 16
    alpha: float | None = None  # None is twice the rank
    dropout: float = 0.0
    targets: Sequence[str] = ()  # endings of module names; none means the default targets
    rslora: bool = False
    dora: bool = False
    modules_to_save: Sequence[str] = ()  # patterns of modules that train whole
    spared: Sequence[str] = ()  # the patterns of model.freeze
    experts: bool = True  # whether the default targets include stacked experts
    all_linear: bool = False  # whether the default targets are peft's "all-linear", which includes routers
    placement: dict[str, Any] = field(default_factory=dict)  # peft's own keys, from the adapter in `init_from`
    vision_tower: str = "frozen"  # "frozen", "lora" or "full", as is the next
    projector: str = "frozen"
    nf4_passes: int = 1  # under QLoRA: 2 if the base holds a fine-tune that rounding it once would erase
    nf4_experts: bool = False  # under QLoRA: whether stacked experts are quantized too
    equal_targets: Sequence[str] = ()  # if `targets` is empty: names that would put it in the same places, if any do
    lineage: Sequence[str] = ()  # ids of this adapter, and of those that it went on from
    merged_in_base: Sequence[str] = ()  # ids of the adapters that have been merged into its base

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank


# The keys of model.lora that a saved adapter decides, for a run that goes on training it.
FIXED_BY_SAVED_ADAPTER = ("rank", "alpha", "rslora", "dora", "modules_to_save")
