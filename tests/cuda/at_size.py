"""STANDIN_NO_VALUES=1 python -m tests.cuda.standin python -m tests.cuda.at_size RECIPE [options] [key=value ...]

A recipe's training step at the true size of its model, on torch's real allocator and with no values. It is the first
rank of as many as the recipe's comment names. It prints what `plan` expects, what the steps took, and the graphs.
"""

import argparse
import json
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import yaml
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.shapes import SHAPE_OF_HUB_MODEL, shape
from packing.api.load_config import load_config
from packing.core.pack_limits import PackLimits
from packing.engine.allocator import trial_ballast, use_expandable_segments, with_memory_to_spare
from packing.engine.distributed.expert_exchange import even_sizes, read_exchange_sizes
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step, random_packs
from packing.engine.settings import describe_choices
from packing.engine.warm_up import try_and_compile
from packing.model.devices import capability
from packing.model.isolation.check import IsolationCheck
from packing.planner.gpus import gpu_like, usable_memory
from packing.planner.process import planner
from packing.training.job.lora import choose_adapter
from packing.training.worker.settings import engine_settings, objective_of
from tests.cuda import standin
from tests.cuda.host_time import count_launches
from tests.cuda.unchecked import GPU, take_step, unchecked_engine


@dataclass(frozen=True)
class Measurement:
    settings: str
    planned_peak: float  # bytes, as are the next three
    peak: int  # of tensors, in a step of full packs
    worst_peak: int  # in the trial or any step
    reserved: int  # the most that the allocator held in a step
    launches: int  # in a step of full packs
    host_s: float  # the CPU time of that step
    waits: list[int]  # in each step
    graphs: int  # before step 1
    recompiles: list[str]  # the reason for each that came later


def hardware_of(recipe):
    """Read the card and the number of them from the recipe's comment."""
    card, count = re.search(r"packing plan \S+ --gpu (\S+) --gpus (\d+)", recipe.read_text()).groups()
    return card, int(count)


def read_recipe(recipe, overrides, layers, shape_name=None):
    """Return the recipe's model, the engine's settings that it asks for, and its objective."""
    config = load_config(recipe, [*overrides, f"model.name={recipe.parent}"])  # any folder: the hub is not asked
    changes = {"num_hidden_layers": layers} if layers else {}
    hub_name = yaml.safe_load(recipe.read_text())["model"]["name"]
    model = shape(shape_name or SHAPE_OF_HUB_MODEL[hub_name], **changes)
    blueprint = Blueprint(model, adapter=choose_adapter(config, None), quantized=bool(config.model.quantize))
    has_pairs = config.train.objective == "dpo"
    shared = 0.5 if has_pairs else 0  # a pair's sides have the same prompt
    return blueprint, engine_settings(config, shared, limits=PackLimits(has_pairs)), objective_of(config.train)


def teacher_of(objective):
    return Blueprint(shape(SHAPE_OF_HUB_MODEL[objective.teacher_name])) if objective.teacher_name else None


def plan(blueprint, asked, objective, ranks):
    """Let the planner choose the `auto` settings for the stand-in's card."""
    memory = torch.cuda.mem_get_info()[1]
    gpu = gpu_like(torch.cuda.get_device_name(), capability(GPU), memory, per_node=min(ranks, 8))
    with planner() as call:
        arguments = (blueprint, asked, gpu, "auto", ranks, usable_memory(memory, ranks), objective)
        return call("packing.planner.search:choose", *arguments, teacher_of(objective))


def run_the_isolation_checks_passes(engine):
    """Check that these passes fit in memory, though their values mean nothing. Eager attention makes every score."""
    check = IsolationCheck(
        engine.packed.eval(), engine.dtype, engine.settings.seq_len, engine.settings.micro_batch_tokens
    )
    check.reference_logits()
    check.packed_logits()
    engine.packed.train()
    engine.parallel.reshard()
    torch.cuda.reset_peak_memory_stats()


def uneven_micro_batches(settings):
    """Yield documents of many lengths, in micro-batches from two tokens to nearly the most."""
    rng = np.random.default_rng(0)
    most = settings.micro_batch_tokens
    for tokens in sorted({2, 64, 1000, 4500, most // 2 + 1, most - 22}):
        if tokens > most:
            continue
        for longest in (40, settings.seq_len):
            ends = rng.integers(1, longest + 1, tokens).cumsum()
            offsets = [0, *ends[ends < tokens], tokens]  # the last document is cut short
            yield random_packs(np.diff(offsets), vocab_size=99)


def route_evenly(counts, top_k_index, held, _group):
    """Stand in for reading the sizes of the experts' exchange, which have no values here. It waits as that does."""
    counts.cpu()
    return torch.tensor(even_sizes(*top_k_index.shape, held, ranks=len(counts))), top_k_index.clone()


def measure(blueprint, asked, objective, ranks):
    """Plan, warm up as a run does, and then measure two steps of full packs and a dozen uneven ones."""
    use_expandable_segments(GPU)
    read_exchange_sizes.register_kernel("cuda")(route_evenly)
    choice = plan(blueprint, asked, objective, ranks)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    engine = unchecked_engine(blueprint, choice.settings, teacher_of(objective))
    if objective.needs_reference:
        engine.keep_reference()
    run_the_isolation_checks_passes(engine)
    with with_memory_to_spare(GPU):
        try_and_compile(engine, objective, trial=choice.has_lighter)
        peaks = [torch.cuda.max_memory_allocated() - trial_ballast(GPU)]
    engine.compiler.recompiled()  # from here on, it reports only later graphs
    graphs = engine.compiler.graphs
    waits = []
    recompiles = []
    reserved = []

    def measure_step(micro_batches):
        torch.cuda.reset_peak_memory_stats()
        waits_before = standin.waits()
        take_step(engine, objective, micro_batches)
        waits.append(standin.waits() - waits_before)
        peaks.append(torch.cuda.max_memory_allocated())
        reserved.append(torch.cuda.max_memory_reserved())
        if reason := engine.compiler.recompiled():
            recompiles.append(f"{sum(len(packs.ids) for packs in micro_batches)} tokens: {reason}")

    fullest = fullest_step(choice.settings, ranks, blueprint.source.vocab_size)[:3]
    measure_step(fullest)  # the optimizer makes its state
    began = time.process_time()
    launches = count_launches(lambda: measure_step(fullest))
    host_s = time.process_time() - began
    peak = peaks[-1]
    for packs in uneven_micro_batches(choice.settings):
        measure_step([packs])
    return Measurement(
        settings=describe_choices(choice.settings.choices()),
        planned_peak=choice.tensor_memory,
        peak=peak,
        worst_peak=max(peaks),
        reserved=max(reserved),
        launches=launches,
        host_s=host_s,
        waits=waits,
        graphs=graphs,
        recompiles=recompiles,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quicker look")
    parser.add_argument("--shape", help="a name in benchmarks/shapes.py, in place of the recipe's model")
    options = parser.parse_intermixed_args()
    blueprint, asked, objective = read_recipe(options.recipe, options.overrides, options.layers, options.shape)
    _, ranks = hardware_of(options.recipe)
    print(json.dumps(asdict(measure(blueprint, asked, objective, ranks))))
