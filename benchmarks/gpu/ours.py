"""The product's own step: planned, and then measured."""

import statistics
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.gpu.data import count_tokens
from benchmarks.gpu.timing import measure
from packing.core.tokens import Packs
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.build import assemble
from packing.engine.settings import describe_choices
from packing.engine.warm_up import warm_up
from packing.model.devices import capability, compute_dtype
from packing.model.packed import router_coefficient
from packing.objectives.next_token import NextToken
from packing.planner.gpus import usable_memory
from packing.planner.process import planner
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import assign_micro_batches
from packing.stream.batching.steps import RankStep


def make_micro_batches(config, settings, step):
    """Cut a step into micro-batches, as the feeder would for one rank."""
    packs = Packs.join(step)
    batching = settings.batching(settings.wants_sharing, routed=bool(router_coefficient(config)))
    assignment = assign_micro_batches(packs, ranks=1, cost=Cost.from_model_config(config), batching=batching)
    units = replace(packs, bounds=assignment.bounds)
    return [units.take(np.array(chosen)) for chosen in assignment.units[0]]


def plan_steps(blueprint, asked, gpu, dtype, steps):
    """Choose the settings, and estimate these steps' peak memory and median speed. It runs in the planner's process."""
    from packing.planner.search import Search
    from packing.planner.tracer import Tracer

    tracer = Tracer(blueprint, asked, gpu, dtype)
    settings = Search(tracer, asked, usable_memory(gpu.memory, ranks=1)).fastest(1).settings
    speeds = []
    peaks = []
    for step in steps:
        estimate = tracer.estimate(tracer.trace(settings, 1, make_micro_batches(blueprint.source, settings, step)))
        speeds.append(count_tokens(step) / estimate.step_s)
        peaks.append(estimate.peak_memory)
    return settings, {
        "planned_tokens_per_s": statistics.median(speeds),
        "planned_gb": max(peaks) / 1e9,
        "planned_ms": {part: round(1e3 * seconds, 1) for part, seconds in estimate.seconds.items()},  # the last step's
    }


def plan_in_planner_process(*arguments):
    with planner() as call:
        return call("benchmarks.gpu.ours:plan_steps", *arguments)


def make_engine(blueprint, settings, device):
    """Start the product's own engine, on seeded random weights."""
    torch.manual_seed(0)
    dtype = compute_dtype("auto", device)
    layout = ParallelLayout.of(settings, device)
    packed = assemble(blueprint.skeleton(str(device)), settings, layout, dtype, capability(device)).to(device)
    return Engine.start(packed, settings, layout, device, dtype)


def measure_ours(device, blueprint, plan, steps):
    """Measure the product's step. `plan` is the result of `plan_steps`."""
    settings, planned = plan
    began = time.perf_counter()
    engine = make_engine(blueprint, settings, device)
    checked = time.perf_counter()
    objective = NextToken()
    warm_up(engine, objective, trial=True)
    start_up = {"check_s": checked - began, "warm_up_s": time.perf_counter() - checked}

    def train(work):
        result = engine.forward_backward(work, objective)
        engine.optim_step(lr=0.0)
        return result

    def take_step(work):
        return train(work).loss

    works = [RankStep.made_up(make_micro_batches(blueprint.source, settings, step)) for step in steps]
    measured = measure([partial(take_step, work) for work in works], steps, device)

    notes = [describe_choices(settings.choices()), engine.checked.prepared.backend.name]
    if settings.wants_sharing:
        notes.append(f"computes {train(works[0]).computed_tokens:,} of {count_tokens(steps[0]):,} tokens")
    if engine.compiler:
        notes += [f"{engine.compiler.graphs} graphs", f"recompiled: {engine.compiler.recompiled()}"]
    return measured | planned | start_up | {"notes": "; ".join(notes)}
