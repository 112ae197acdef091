"""From a checkpoint's files to the model that trains. `TrainStep` then checks, compiles and replicates it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from packing.engine.parallel import ParallelLayout, fill_shards, named_tensors
from packing.engine.settings import StepSettings
from packing.model.attention.backends import Capability, capability
from packing.model.packed import PackedModel
from packing.model.structure import layers_of, matching
from packing.model.weights.adapter import (
    Adapter,
    add_adapter,
    earlier_tokens,
    idle_targets,
    load_adapter,
    stacked_experts,
)
from packing.model.weights.load import (
    freeze,
    grow_vocabulary,
    is_4bit,
    load_model,
    new_model,
    set_to_mean,
    stored_quantization,
    untrained_tokens,
)
from packing.model.weights.matmuls import use_float8, use_grouped_products
from packing.model.weights.quantized import Format, dequantize, formats_of, quantizable, quantize, store_as
from packing.model.weights.random_weights import RandomWeights
from packing.model.weights.towers import VISION_PARTS, frozen_towers, park_towers, parked_tensors, vision_modules

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.checkpoint.folders import Checkpoint
    from packing.training.job import Job


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to make the model without its weights, in any process."""

    source: Any  # a `ModelSource`, or a transformers config
    vocab_size: int | None = None
    adapter: Adapter | None = None
    trained_tokens: tuple[int, ...] = ()  # whose rows train beside the adapter
    trust_remote_code: bool = False
    named_class: bool = True
    frozen: tuple[str, ...] = ()  # patterns
    quantized: bool | dict[str, Format] = False  # true: every layer that can be
    sees: bool = False  # the data has images
    trained_whole: tuple[str, ...] = ()  # of `VISION_PARTS`

    @classmethod
    def of(
        cls,
        config: Any,
        source: Any,
        vocab_size: int,
        tokens: Sequence[int],
        adapter: Adapter | None,
        sees: bool = False,
    ) -> "Blueprint":
        quantized = bool(adapter and (config.model.quantize or is_4bit(stored_quantization(source.load_config()))))
        code = (source.trust_remote_code, source.named_class)
        whole = tuple(part for part in VISION_PARTS if getattr(config.model, part) == "full")
        return cls(source, vocab_size, adapter, tuple(tokens), *code, config.model.freeze, quantized, sees, whole)

    @classmethod
    def of_job(cls, job: "Job", tokens: Sequence[int] = ()) -> "Blueprint":
        adapter = Adapter(**job.model.adapter) if job.model.adapter else None
        return cls.of(job.config, job.model.source, job.model.vocab_size, tokens, adapter, bool(job.images))

    def skeleton(self, device: str = "meta") -> Any:
        config = self.source.load_config() if hasattr(self.source, "load_config") else copy.deepcopy(self.source)
        shape = config.get_text_config()
        shape.vocab_size = self.vocab_size or shape.vocab_size
        return self.for_training(new_model(config, device, self.trust_remote_code, self.named_class))

    def for_training(self, model: Any, init_from: str | None = None, device: torch.device | None = None) -> Any:
        """In place. `device`: one to quantize on."""
        towers = frozen_towers(model)  # first, as an adapter freezes all else too
        if not self.adapter:
            dequantize(model)
            for module in (each for part in self.trained_whole for each in vision_modules(model, part).values()):
                module.requires_grad_()
            freeze(model, self.frozen)
        else:
            formats = quantizable(model) if self.quantized is True else self.quantized or {}
            if formats and self.adapter.dora:  # its magnitudes start from the weights as they will be
                whole = matching(model, self.adapter.modules_to_save, "model.lora.modules_to_save")
                for name in (each for each in formats if f"{each}.weight" not in whole):
                    quantize(model.get_submodule(name).requires_grad_(False), {"": formats[name]}, device)
            wrapper = add_adapter(model, self.adapter, self.trained_tokens)
            if init_from:
                load_adapter(wrapper, init_from)
            if formats:
                quantize(model, formats, device)
        idle = towers.keys() & frozen_towers(model)
        park_towers(
            model, {name: e for name, e in towers.items() if name in idle and (not self.sees or "audio" in name)}
        )
        return model


def assemble(
    model: Any, settings: StepSettings, layout: ParallelLayout, dtype: torch.dtype, gpu: Capability
) -> PackedModel:
    """In place, and in this order: precision, the experts' products, float8, sharding."""
    set_precision(model, dtype)
    if settings.float8:
        use_float8(layers_of(model), dtype, gpu)
    packed = PackedModel(model)
    if settings.sharded:
        store_as(model, dtype)
        layout.shard(packed, dtype)
    return packed


def set_precision(model: Any, dtype: torch.dtype, lightest: bool = False) -> None:
    """Under an adapter, what is frozen is in the compute precision. All else is float32, and is saved as that."""
    frozen = dtype if hasattr(model, "peft_config") or lightest else torch.float32
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen)
    use_grouped_products(model, dtype)


@dataclass(frozen=True)
class Built:
    packed: PackedModel  # on its device; sharded under FSDP
    fresh_tokens: list[int]  # new and untrained ones. Under LoRA their rows train beside the adapter.


class WholeModel:
    """Loads the model on the CPU, once: for the check of its precision, and then for `build`."""

    def __init__(
        self, job: "Job", log: Callable[[str], Any], origin: "Checkpoint | None", device: torch.device
    ) -> None:
        self._load = lambda: load_whole(job, log, origin, device)
        self._loaded: tuple[Any, list[int]] | None = None

    def peek(self) -> Any:
        self._loaded = self._loaded or self._load()
        return self._loaded[0]

    def take(self) -> tuple[Any, list[int]]:
        """The model and its fresh tokens. They are not kept, so that a model is freed once it has been sharded."""
        loaded = self._loaded or self._load()
        self._loaded = None
        return loaded


def build(
    job: "Job",
    settings: StepSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
    whole_model: WholeModel,
    downloading: Callable[[], Any] = nullcontext,
) -> Built:
    """Under FSDP only the first rank loads weights. The others are sent their shards, a tensor at a time."""
    blueprint = Blueprint.of_job(job)
    with downloading():
        random = _random_weights(job) if settings.sharded else None
        loads = not settings.sharded or (dist.get_rank() == 0 and not random)
        whole, fresh = whole_model.take() if loads else (None, [])
    if random:
        return Built(
            _in_shards(job, blueprint.skeleton(), random, settings, layout, device, dtype), [*job.model.new_tokens]
        )
    if not settings.sharded:
        return Built(assemble(whole, settings, layout, dtype, capability(device)).to(device), fresh)
    shared: list[Any] = [fresh, whole and formats_of(whole)]
    dist.broadcast_object_list(shared)
    skeleton = replace(blueprint, trained_tokens=tuple(shared[0]), quantized=shared[1]).skeleton()
    if whole is not None:
        store_as(whole, dtype)
        skeleton.generation_config, skeleton.packing_parked = whole.generation_config, parked_tensors(whole)
    packed = assemble(skeleton, settings, layout, dtype, capability(device))
    fill_shards(named_tensors(skeleton.to_empty(device=device)), None if whole is None else named_tensors(whole))
    return Built(packed, shared[0])


def _random_weights(job: "Job") -> RandomWeights | None:
    """None unless the model starts from scratch, and can be made a layer at a time."""
    if not job.config.model.from_scratch:
        return None
    skeleton = Blueprint.of_job(job).skeleton()
    random = RandomWeights(skeleton, job.config.data.seed)
    return random if random.possible() else None


def _in_shards(
    job: "Job",
    skeleton: Any,
    random: RandomWeights,
    settings: StepSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
) -> PackedModel:
    """The ranks take turns at making a layer, so none holds more than one."""
    _set_stop_tokens(skeleton.generation_config, job.spec.stop_tokens, set(job.spec.tokenizer.added.values()))
    packed = assemble(skeleton, settings, layout, dtype, capability(device))
    shards, rank = named_tensors(skeleton.to_empty(device=device)), dist.get_rank()
    for first in range(0, len(random.parts), layout.ranks):
        parts = random.parts[first : first + layout.ranks]
        own = random.make(first + rank) if rank < len(parts) else None
        for sender, names in enumerate(parts):
            fill_shards({name: shards[name] for name in names}, own if sender == rank else None, sender)
        del own
    return packed


def load_whole(
    job: "Job", log: Callable[[str], Any], origin: "Checkpoint | None" = None, device: torch.device | None = None
) -> tuple[Any, list[int]]:
    """On the CPU, with its adapter; and its fresh tokens. A run that has begun, at `origin`, keeps its own."""
    settings, source = job.config.model, job.model.source
    config = source.load_config()
    torch.manual_seed(job.config.data.seed)
    new, added = list(job.model.new_tokens), job.spec.tokenizer.added
    if random := _random_weights(job):
        model = Blueprint.of_job(job).skeleton()
        tensors = named_tensors(model)
        for name, made in (each for part in range(len(random.parts)) for each in random.make(part).items()):
            own = tensors[name]
            torch.utils.swap_tensors(
                own, nn.Parameter(made, own.requires_grad) if isinstance(own, nn.Parameter) else made
            )
        _set_stop_tokens(model.generation_config, job.spec.stop_tokens, set(added.values()))
        return model, new
    if settings.from_scratch:
        model = new_model(config, "cpu", source.trust_remote_code, source.named_class)
    else:
        model = load_model(source.name, config, "auto", source.named_class, **source.options)
    if origin:
        untrained = [token for token in origin.record["model"]["fresh_tokens"] if token not in new]
    else:
        untrained = untrained_tokens(model, [token for token in job.spec.added_tokens if token not in new])
    if untrained and not origin and not settings.from_scratch:
        log(_about_untrained(", ".join(name for name, token in added.items() if token in untrained), settings))
    if untrained and settings.init_untrained_tokens:
        set_to_mean(model, untrained)
    grow_vocabulary(model, job.model.vocab_size, new)
    _set_stop_tokens(model.generation_config, job.spec.stop_tokens, set(added.values()))
    init_from = settings.lora.init_from if settings.lora and not origin else None
    fresh = list(
        dict.fromkeys(new + untrained + (earlier_tokens(init_from, job.model.vocab_size) if init_from else []))
    )
    blueprint = Blueprint.of_job(job, fresh)
    blueprint = replace(blueprint, quantized=formats_of(model)) if formats_of(model) else blueprint
    for line in _about_experts(blueprint) if stacked_experts(model) else ():
        log(line)
    torch.manual_seed(job.config.data.seed)
    model = blueprint.for_training(model, init_from, device)
    if blueprint.adapter and (idle := idle_targets(model, blueprint.adapter)):
        log(f"Warning: model.lora.targets names {', '.join(idle)}, and no such module gets an adapter.")
    return model, fresh


def _about_experts(blueprint: Blueprint) -> Iterator[str]:
    if (lora := blueprint.adapter) and not (lora.experts or lora.targets or lora.placement):
        yield "Warning: the experts get no adapter: peft has none for them with dropout, DoRA or train.expert_parallel."
    if blueprint.quantized:
        yield "Warning: stacked experts are not quantized, so this model takes nearly its full memory."


def _about_untrained(names: str, settings: Any) -> str:
    if settings.init_untrained_tokens:
        return f"The untrained tokens {names} start from the mean embedding."
    return (
        f"Warning: the data uses {names}, which this model seems never to have been trained on. "
        + "Their rows train beside the adapter. " * bool(settings.lora)
        + "Such tokens are a known cause of NaN: model.init_untrained_tokens=true starts them from the mean."
    )


def _set_stop_tokens(generation_config: Any, stops: Sequence[int], added: set[int]) -> None:
    """A config that came with another tokenizer may name an ordinary token, which would cut answers short."""
    eos = generation_config.eos_token_id
    before = eos if isinstance(eos, list) else [] if eos is None else [eos]
    after = list(dict.fromkeys([*(token for token in before if token in added), *stops]))
    if stops and after != before:
        generation_config.eos_token_id = after
