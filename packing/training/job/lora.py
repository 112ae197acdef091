"""From the config's `model.lora` to the adapter that a run trains."""

from dataclasses import replace
from typing import Any

import xxhash

from packing.config.model import LoraConfig
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.model.weights.adapter_settings import FIXED_BY_SAVED_ADAPTER, Adapter
from packing.model.weights.adapter_targets import ends_with_any, name_default_targets
from packing.model.weights.load import new_model
from packing.model.weights.saved_adapter import INIT_FROM_KEY, read_adapter_settings
from packing.model.weights.towers import VISION_PARTS
from packing.storage.location import Location
from packing.tokenization.downloads import ADAPTER_FILES, download_files
from packing.tokenization.model_source import ModelSource
from packing.training.job.earlier_stage import Base, lineage_of, refuse_applying_twice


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


def with_named_targets(adapter: Adapter, source: ModelSource) -> Adapter:
    """Find the names that the default targets of a new adapter come to in this model."""
    if adapter.targets or adapter.placement:
        return adapter
    try:
        skeleton = new_model(source.load_config(), "meta", source.trust_remote_code, source.named_class)
    except PackingError:  # the model's code may need a GPU, which only the workers have
        return adapter
    return replace(adapter, equal_targets=name_default_targets(skeleton, adapter))


def with_adapter_spelt_out(config: Config, adapter: Adapter) -> Config:
    """Return the config with the values of `model.lora` that the adapter really has, for resolved.yaml."""
    assert config.model.lora
    values = {key: getattr(adapter, key) for key in FIXED_BY_SAVED_ADAPTER}
    values["alpha"] = float(adapter.effective_alpha)
    values["modules_to_save"] = tuple(adapter.modules_to_save)
    values["targets"] = tuple(adapter.targets or adapter.equal_targets)
    model = config.model.model_copy(update={"lora": config.model.lora.model_copy(update=values)})
    return config.model_copy(update={"model": model})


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
    fixed = {key: getattr(saved, key) for key in FIXED_BY_SAVED_ADAPTER}
    saved_modules = saved.placement.get("target_modules")
    saved_targets = tuple(sorted(saved_modules)) if isinstance(saved_modules, list) else ()
    for key, saved_value in (fixed | {"targets": saved_targets}).items():
        given = getattr(lora, key)
        if given != LoraConfig.model_fields[key].default and not _are_same(given, saved_value):
            raise PackingError(
                f"model.lora.{key}={_shown(given)} differs from the adapter that the run goes on training, which has "
                f"{_shown(saved_value)}. Leave the key out. To train a new adapter, start from the merged model."
            )
    for part in VISION_PARTS:
        if getattr(adapter, part) == "lora":
            raise PackingError(
                f"model.{part}=lora cannot move the adapter in {INIT_FROM_KEY}, which trains wherever it lies."
            )
    return replace(adapter, **fixed, targets=(), equal_targets=lora.targets or saved_targets, placement=saved.placement)


def _are_same(given: Any, saved: Any) -> bool:
    """Compare two values of a key. In lists of modules, `q_proj` counts as the same as `self_attn.q_proj`."""
    if not isinstance(given, tuple):
        return bool(given == saved)

    def are_alike(first: str, second: str) -> bool:
        return ends_with_any(first, [second]) or ends_with_any(second, [first])

    all_given_are_saved = all(any(are_alike(name, other) for other in saved) for name in given)
    return all_given_are_saved and all(any(are_alike(name, other) for other in given) for name in saved)


def _shown(value: Any) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value)
