"""From the config's `model.lora` to the adapter that a run trains."""

from dataclasses import replace
from typing import Any

import xxhash

from packing.config.model import LoraConfig
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.saved_adapter import INIT_FROM_KEY, read_adapter_settings
from packing.model.weights.towers import VISION_PARTS
from packing.storage.location import Location
from packing.tokenization.downloads import ADAPTER_FILES, download_files
from packing.training.job.earlier_stage import Base, lineage_of, refuse_applying_twice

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
        nf4_experts=bool(config.model.quantize),
        vision_tower=config.model.vision_tower,
        projector=config.model.projector,
    )
    if lora.init_from:
        adapter = _match_saved_adapter(adapter, lora, lora.init_from)
    return _follow_earlier_stages(adapter, config, lora.init_from)


def _follow_earlier_stages(adapter: Adapter, config: Config, init_from: str | None) -> Adapter:
    """Record which earlier adapters this one builds on, and see that each counts exactly once."""
    base = Base.of(config.model)
    lineage = set()
    if init_from:
        lineage = lineage_of(init_from)
        refuse_applying_twice(base, init_from, lineage)
    own_id = xxhash.xxh3_128_hexdigest(f"{Location.of(config.run.dir).key} {base.name}".encode())
    adapter = replace(adapter, lineage=sorted({own_id, *lineage}), merged_in_base=sorted(base.merged_adapters))

    if not config.model.quantize or not base.is_erased_by_nf4():
        return adapter
    notice(
        f"{config.model.name} is 4-bit weights plus a fine-tune, which quantizing it again would round away. So what "
        "NF4 rounds away is kept too, and a weight takes 9 bits in place of 4.5. If that does not fit, set model.name "
        f"to the first stage's base and {INIT_FROM_KEY} to its run, or start from its `packing export --into-original`."
    )
    return replace(adapter, nf4_passes=2)


def _match_saved_adapter(adapter: Adapter, lora: LoraConfig, init_from: str) -> Adapter:
    """Give `adapter` the shape and place of the saved one. A config that asks for another is refused."""
    download_files(init_from, revision=None, names=ADAPTER_FILES)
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
