"""`packing plan`: the memory, speed and settings of a run, modelled with no GPU and no weights."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from packing.api.load_config import load_config
from packing.config.loading import ConfigLike
from packing.config.schema import Config
from packing.core.errors import PackingError
from packing.core.prefixes import distinct_tokens
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings, describe_choices
from packing.model.isolation.sharing import DROPOUT_REASON
from packing.model.packed import router_coefficient
from packing.planner.gpus import SPEED_RANGE, Gpu, named_gpu, usable_memory
from packing.planner.process import TraceError, planner
from packing.planner.search import Search, limit_for_model
from packing.planner.tracer import Tracer
from packing.reports.pages import Shown
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import GlobalStep, RankStep, split_step
from packing.stream.local import steps_from
from packing.stream.read.opening import open_sources
from packing.stream.remarks import loss_warnings
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.auto_values import resolve_auto
from packing.training.job.dropout import dropout_warning
from packing.training.job.initial_model import with_initial_model
from packing.training.job.lora import choose_adapter
from packing.training.job.reference import with_reference_of_rows
from packing.training.job.run_length import forecast_run
from packing.training.job.schedule import make_schedule
from packing.training.job.start import cost_of
from packing.training.job.teacher import find_teacher
from packing.training.worker.settings import engine_settings, make_blueprint, objective_of
from packing.training.worker.teacher import teacher_blueprint

# The sample from which the timed step is chosen has at most this many steps and tokens.
_SAMPLED_STEPS = 9
_SAMPLED_TOKENS = 1 << 23
_MOST_GPUS = 1 << 14


class Plan(Shown):
    page = "plan"


@dataclass(frozen=True)
class _PlanRequest:
    """What the planner's process needs to know of a run."""

    config: Config
    asked: EngineSettings
    blueprint: Blueprint
    teacher: Blueprint | None
    gpu: Gpu
    ranks: int
    sample: list[GlobalStep]  # the run's first steps
    steps: int  # of the whole run
    cost: Cost
    data_warnings: list[str]
    dropout_warning: str | None
    reference_in_rows: bool


def plan(config: ConfigLike, *overrides: str, gpu: str = "H100", gpus: int | None = None) -> Plan:
    """Model a run's VRAM, speed and hours, with no GPU and no weights.

    ```python
    packing.plan("my.yaml", gpu="H100", gpus=8)["fits"]
    ```

    It traces the run's own step on packs from its data, for `gpus` cards of the kind `gpu`. `gpus` defaults to
    `train.workers` if that is a number, and otherwise to 1. Every speed is modelled, and none is measured.

    It returns a page with [the fields of `plan --json`](planning.md).
    """
    loaded = with_initial_model(load_config(config, overrides).with_code_loaded())
    rates = named_gpu(gpu)
    ranks = _count_ranks(loaded, gpus)
    with planner() as call:  # its process starts while this one samples the data
        request = _make_request(loaded, rates, ranks)
        try:
            return Plan(call(f"{__name__}:_model_the_run", request))
        except TraceError as error:
            raise TraceError(f"{error.explain()} `packing train` does not need the estimate.") from error


def _count_ranks(config: Config, gpus: int | None) -> int:
    train = config.train
    if gpus is None:
        gpus = train.workers if isinstance(train.workers, int) else 1
    if type(gpus) is not int or not 1 <= gpus <= _MOST_GPUS:
        raise PackingError(f"--gpus should be a number from 1 to {_MOST_GPUS:,}, not {gpus}.")
    for key in ("sequence_parallel", "expert_parallel", "shard_group"):
        size = getattr(train, key)
        if size and gpus % size:
            raise PackingError(f"train.{key}={size} needs --gpus to divide by it, and {gpus} does not.")
    return gpus


def _make_request(config: Config, gpu: Gpu, ranks: int) -> _PlanRequest:
    pretrained = load_pretrained(config)
    spec = replace(make_spec(config.data, open_sources(config.data), pretrained), pixels=False)
    config = resolve_auto(config, spec)
    images = spec.processor.setup if spec.processor else None
    blueprint = make_blueprint(
        config.model,
        source=pretrained.source,
        vocab_size=pretrained.vocab_size,
        trained_tokens=pretrained.new_tokens,
        adapter=choose_adapter(config),
        has_images=bool(images),
    )
    return _PlanRequest(
        config=config,
        asked=engine_settings(config, spec.remarks.shared, images, spec.limits),
        blueprint=blueprint,
        teacher=teacher_blueprint(find_teacher(config, pretrained, spec.processor), has_images=bool(images)),
        gpu=gpu,
        ranks=ranks,
        sample=_sample_steps(config, spec),
        steps=_count_steps(config, spec),
        cost=cost_of(config, pretrained, spec),
        data_warnings=loss_warnings(spec),
        dropout_warning=dropout_warning(config, pretrained.config, spec),
        reference_in_rows=with_reference_of_rows(objective_of(config.train), spec).reference_in_rows,
    )


def _sample_steps(config: Config, spec: StreamSpec) -> list[GlobalStep]:
    """Return the first few steps, with the sizes of any images but not their files."""
    packs = config.train.most_packs
    count = min(max(_SAMPLED_TOKENS // (packs * config.data.seq_len), 1), _SAMPLED_STEPS)
    sample = []
    for step in islice(steps_from(spec, spec.start(), packs, epochs=1), count):
        images = {key: replace(image, file=None) for key, image in step.packs.images.items()}
        sample.append(replace(step, packs=replace(step.packs, images=images)))
    return sample


def _count_steps(config: Config, spec: StreamSpec) -> int:
    """Return the run's length. If the batch size changes as the run goes, count it in steps of the largest size."""
    train = config.train
    if isinstance(train.packs_per_step, int):
        return make_schedule(train, spec, spec.start()).steps
    return math.ceil(forecast_run(train, spec, spec.start()).packs / train.most_packs)


def _model_the_run(request: _PlanRequest) -> dict[str, Any]:
    """In the planner's process: make the plan. Memory is that of full packs, and speed that of the median step."""
    config = request.config
    gpu = request.gpu
    ranks = request.ranks
    tracer = Tracer(
        request.blueprint,
        request.asked,
        gpu,
        config.model.dtype,
        objective=replace(objective_of(config.train), reference_in_rows=request.reference_in_rows),
        teacher=request.teacher,
        assumes_flash4=True,
    )
    limit = limit_for_model(tracer, usable_memory(gpu.memory, ranks))
    search = Search(tracer, request.asked, limit)
    choice = search.fastest(ranks)
    fits = choice.peak_memory <= limit

    rank_steps = _median_step(request, choice.settings, tracer)
    slowest = max(rank_steps, key=lambda rank_step: _flops_of(rank_step, request.cost, tracer.sharing))
    estimate = tracer.estimate(tracer.trace(choice.settings, ranks, slowest.micro_batches))
    tokens = slowest.info.tokens  # of all ranks
    computed_tokens = sum(_computed_tokens(rank_step, tracer.sharing) for rank_step in rank_steps)
    text_flops = request.cost.step_flops(tokens, slowest.info.squared_lengths, frozen=bool(config.model.lora))
    flops = (text_flops + slowest.tower_flops) * computed_tokens / tokens
    speed = tokens / estimate.step_s / ranks
    hours = request.steps * estimate.step_s / 3600

    warnings = list(request.data_warnings)
    if request.dropout_warning and tracer.why_not_shared == DROPOUT_REASON:
        warnings.append(request.dropout_warning)

    fewest_gpus = _fewest_gpus(search, gpu)
    if fits:
        fewest_gpus = min(fewest_gpus or ranks, ranks)
    return {
        "modelled": True,
        "note": "Speeds and times are modelled from a trace of the step, not measured.",
        "model": config.model.name,
        "gpu": gpu.name,
        "gpus": ranks,
        "fits": fits,
        "peak_memory_bytes": round(choice.peak_memory),
        "usable_memory_bytes": round(limit),
        "gpu_memory_bytes": round(gpu.memory),
        "host_memory_bytes": choice.host_memory,
        "fewest_gpus": fewest_gpus,
        "tokens_per_s_per_gpu": speed,
        "tokens_per_s_per_gpu_range": [speed * factor for factor in SPEED_RANGE],
        "mfu": flops / estimate.step_s / ranks / (config.train.peak_flops or gpu.peak),
        "steps": request.steps,
        "seq_len": config.data.seq_len,
        "step_tokens": tokens,
        "computed_tokens": computed_tokens,
        "prefix_sharing": _describe_sharing(request.asked, tracer),
        "shared_keys_memory_bytes": estimate.shared_keys_memory,
        "step_s": estimate.step_s,
        "hours": hours,
        "hours_range": [hours / factor for factor in reversed(SPEED_RANGE)],
        "time_s": estimate.seconds,
        "host_s": estimate.host_s,
        "host_bound": estimate.is_host_bound,
        "counts": estimate.counts,
        "settings": choice.settings.choices(),
        "settings_summary": describe_choices(choice.settings.choices()),
        "dtype": str(tracer.dtype).removeprefix("torch."),
        "attention": str(tracer.backend),
        "isolated_by": tracer.isolated_by,
        "warnings": [
            *warnings,
            *(notice.removeprefix("Warning: ") for notice in choice.notices),
            *choice.settings.idle_notices(ranks),
        ],
    }


def _fewest_gpus(search: Search, gpu: Gpu) -> int | None:
    """Return the fewest GPUs that fit. One small card alone has more room, since it needs none for NCCL."""
    beside_nccl = limit_for_model(search.tracer, usable_memory(gpu.memory, ranks=2))
    search.limit = limit_for_model(search.tracer, usable_memory(gpu.memory, ranks=1))
    fewest = search.fewest_gpus()
    if fewest in (None, 1) or search.limit == beside_nccl:
        return fewest
    search.limit = beside_nccl
    return search.fewest_gpus()


def _median_step(request: _PlanRequest, settings: EngineSettings, tracer: Tracer) -> list[RankStep]:
    """Return each rank's part of the sample's median full step, going by the slowest rank's work for a token."""
    data_ranks = request.ranks // settings.sequence_parallel
    batching = settings.batching(tracer.sharing, routed=bool(router_coefficient(tracer.model.config)))
    full_steps = [step for step in request.sample if step.info.packs == request.sample[0].info.packs]
    split_steps = [split_step(step, data_ranks, request.cost, batching) for step in full_steps]

    def work_per_token(rank_steps: list[RankStep]) -> float:
        slowest = max(_flops_of(rank_step, request.cost, tracer.sharing) for rank_step in rank_steps)
        return slowest / rank_steps[0].info.tokens

    return sorted(split_steps, key=work_per_token)[len(split_steps) // 2]


def _flops_of(rank_step: RankStep, cost: Cost, sharing: bool) -> float:
    micro_batches = rank_step.micro_batches
    flops = sum((cost.segment_flops(packs.lengths) + cost.image_flops(packs)).sum() for packs in micro_batches)
    return flops * _computed_tokens(rank_step, sharing) / max(_computed_tokens(rank_step, sharing=False), 1)


def _computed_tokens(rank_step: RankStep, sharing: bool) -> int:
    if not sharing:
        return sum(len(packs.ids) for packs in rank_step.micro_batches)
    return sum(
        distinct_tokens(packs.prefix_ids, packs.offsets[:-1], packs.lengths) for packs in rank_step.micro_batches
    )


def _describe_sharing(asked: EngineSettings, tracer: Tracer) -> str:
    if tracer.sharing:
        return "on"
    if asked.wants_sharing:
        return f"off, since {tracer.why_not_shared}"
    return "off, since few prefixes repeat" if asked.share_prefixes else "off, since the config says so"
