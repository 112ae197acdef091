"""From the config's `model.lora` to the adapter that a run trains."""

from dataclasses import replace
from typing import Any

from packing.config.model import LoraConfig
from packing.config.schema import Config
from packing.core.errors import PackingError
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.saved_adapter import INIT_FROM_KEY, read_adapter_settings
from packing.model.weights.towers import VISION_PARTS

_FIXED_BY_INIT_FROM = ("rank", "alpha", "rslora", "dora", "modules_to_save", "targets")


def choose_adapter(config: Config, stored: dict[str, Any] | None = None) -> Adapter | None:
    """The run's adapter, or None without `model.lora`.

    A run that has begun keeps the adapter that is `stored` in its checkpoint. Only the dropout may change.
    """
    lora = config.model.lora
    if not lora:
        return None
    if stored is not None:
        return replace(Adapter(**stored), dropout=lora.dropout)
    # peft has no adapter for stacked experts with any of these.
    cannot_adapt_experts = lora.dropout or lora.dora or config.train.expert_parallel > 1
    adapter = Adapter(
        rank=lora.rank,
        alpha=lora.alpha,
        dropout=lora.dropout,
        targets=lora.targets,
        rslora=lora.rslora,
        dora=lora.dora,
        modules_to_save=lora.modules_to_save,
        spared=config.model.freeze,
        experts=not cannot_adapt_experts,
        vision_tower=config.model.vision_tower,
        projector=config.model.projector,
    )
    if lora.init_from:
        return _match_saved_adapter(adapter, lora, lora.init_from)
    return adapter


def _match_saved_adapter(adapter: Adapter, lora: LoraConfig, init_from: str) -> Adapter:
    """Give `adapter` the shape and place of the saved one. A config that asks for another is refused."""
    saved = read_adapter_settings(init_from)
    fixed = {key: getattr(saved, key) for key in _FIXED_BY_INIT_FROM}
    for key, saved_value in fixed.items():
        given = getattr(lora, key)
        if given not in (saved_value, LoraConfig.model_fields[key].default):
            raise PackingError(f"model.lora.{key}={given} differs from the adapter in {INIT_FROM_KEY}. Leave it out.")
    for part in VISION_PARTS:
        if getattr(adapter, part) == "lora":
            raise PackingError(
                f"model.{part}=lora cannot move the adapter in {INIT_FROM_KEY}, which trains wherever it lies."
            )
    return replace(adapter, **fixed, placement=saved.placement)
