"""`packing plan`: the memory, speed and settings of a run, modelled with no GPU and no weights."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

from packing.config.loading import ConfigLike, load_config
from packing.config.schema import Config
from packing.core.errors import PackingError
from packing.core.prefixes import distinct_tokens
from packing.engine.settings import EngineSettings
from packing.engine.settings import describe_choices
from packing.model.packed import router_coefficient
from packing.planner.gpus import SPEED_RANGE, USABLE_MEMORY, Gpu, named_gpu
from packing.planner.process import planner
from packing.reports.pages import Shown
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import GlobalStep
from packing.stream.batching.steps import split_step
from packing.stream.pack.block_packer import steps_from
from packing.stream.read.opening import open_sources
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.lora import choose_adapter
from packing.training.job.run_length import forecast_run
from packing.training.job.schedule import make_schedule
from packing.training.worker.settings import engine_settings, make_blueprint, objective_of
from packing.training.job.start import cost_of

_SAMPLED_STEPS, _SAMPLED_TOKENS = 9, 1 << 23


class Plan(Shown):
    page = "plan"


def plan(config: ConfigLike, *overrides: str, gpu: str = "H100", gpus: int | None = None) -> Plan:
    """Trace the run's own step on packs from its data, for `gpus` of the GPU named. Every speed is modelled.

    `gpus` defaults to `train.workers` where that is a number, and else to 1.
    """
    settings, card = load_config(config, overrides).with_code_loaded(), named_gpu(gpu)
    ranks = _ranks(settings, gpus)
    with planner() as call:
        pretrained, per_step = load_pretrained(settings), settings.train.most_packs
        spec = replace(make_spec(settings.data, open_sources(settings.data), pretrained), pixels=False)
        images, cost = spec.processor.setup if spec.processor else None, cost_of(settings, pretrained, spec)
        count = min(max(_SAMPLED_TOKENS // (per_step * settings.data.seq_len), 1), _SAMPLED_STEPS)
        sample = list(map(_without_files, islice(steps_from(spec, spec.start(), per_step, 1), count)))
        model = (
            pretrained.source,
            pretrained.vocab_size,
            pretrained.new_tokens,
            choose_adapter(settings),
            bool(images),
        )
        steps = make_schedule(settings.train, spec, spec.start(), True).steps
        if not isinstance(
            settings.train.packs_per_step, int
        ):  # the time goes by the tokens, in steps of the most packs
            steps = math.ceil(forecast_run(settings.train, spec, spec.start()).packs / per_step)
        asked = engine_settings(settings, spec.remarks.shared, images)
        return Plan(call(f"{__name__}:_model_the_run", settings, asked, model, card, ranks, sample, steps, cost))


def _without_files(step: GlobalStep) -> GlobalStep:
    images = {key: replace(each, file=None) for key, each in step.packs.images.items()}
    return replace(step, packs=replace(step.packs, images=images))


def _ranks(config: Config, gpus: int | None) -> int:
    train = config.train
    ranks = gpus if gpus is not None else train.workers if isinstance(train.workers, int) else 1
    if type(ranks) is not int or not 1 <= ranks <= 1 << 14:
        raise PackingError(f"--gpus should be a number from 1 to 16,384, not {ranks}.")
    for key in ("sequence_parallel", "expert_parallel", "shard_group"):
        if ranks % (getattr(train, key) or 1):
            raise PackingError(f"train.{key}={getattr(train, key)} needs --gpus to divide by it, and {ranks} does not.")
    return ranks


def _model_the_run(
    config: Config, asked: EngineSettings, model: Any, gpu: Gpu, ranks: int, sample: list[Any], steps: int, cost: Cost
) -> dict[str, Any]:
    """In the planner's process. Memory is that of full packs, and speed that of the sample's median step."""
    from packing.planner.search import Search
    from packing.planner.tracer import Tracer

    limit = USABLE_MEMORY * gpu.memory
    tracer = Tracer(
        make_blueprint(config.model, *model), asked, gpu, config.model.dtype, objective=objective_of(config.train)
    )
    search = Search(tracer, asked, limit)
    choice = search.fastest(ranks)

    data_ranks = ranks // choice.settings.sequence_parallel

    batching = choice.settings.batching(tracer.sharing, bool(router_coefficient(tracer.model.config)))

    def computed(part: Any) -> int:
        counts = (
            distinct_tokens(e.prefix_ids, e.offsets[:-1], e.lengths) if tracer.sharing else len(e.ids)
            for e in part.micro_batches
        )
        return sum(counts)

    def work(part: Any) -> float:
        tokens = sum(len(each.ids) for each in part.micro_batches)
        return (
            sum((cost.of(e.lengths) + cost.of_images(e)).sum() for e in part.micro_batches)
            * computed(part)
            / max(tokens, 1)
        )

    full = [split_step(step, data_ranks, cost, batching) for step in sample if step.info.packs == sample[0].info.packs]
    parts = sorted(full, key=lambda each: max(map(work, each)) / each[0].info.tokens)[len(full) // 2]
    part, computed_tokens = max(parts, key=work), sum(map(computed, parts))
    estimate = tracer.estimate(tracer.trace(choice.settings, ranks, part.micro_batches))
    speed = part.info.tokens / estimate.step_s / ranks
    flops = cost.of_step(part.info.tokens, part.info.squared_lengths, frozen=bool(config.model.lora))
    flops = (flops + part.tower_flops) * computed_tokens / part.info.tokens
    fits, fewest = choice.peak_memory <= limit, search.fewest_gpus()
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
        "fewest_gpus": min(fewest or ranks, ranks) if fits else fewest,
        "tokens_per_s_per_gpu": speed,
        "tokens_per_s_per_gpu_range": [speed * each for each in SPEED_RANGE],
        "mfu": flops / estimate.step_s / ranks / (config.train.peak_flops or gpu.peak),
        "steps": steps,
        "step_tokens": part.info.tokens,
        "computed_tokens": computed_tokens,
        "prefix_sharing": "on" if tracer.sharing else f"off, since {_why_off(asked, tracer.unshared)}",
        "step_s": estimate.step_s,
        "hours": (hours := steps * estimate.step_s / 3600),
        "hours_range": [hours / each for each in reversed(SPEED_RANGE)],
        "time_s": estimate.seconds,
        "counts": estimate.counts,
        "settings": choice.settings.choices(),
        "settings_summary": describe_choices(choice.settings.choices()),
        "dtype": str(tracer.dtype).removeprefix("torch."),
        "attention": str(tracer.backend),
        "isolated_by": tracer.way,
        "warnings": [
            *(each.removeprefix("Warning: ") for each in choice.notices),
            *choice.settings.idle_notices(ranks),
        ],
    }


def _why_off(asked: EngineSettings, unshared: str | None) -> str | None:
    return unshared if asked.wants_sharing else "few prefixes repeat" if asked.share_prefixes else "the config says so"
