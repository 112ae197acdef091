"""STANDIN_NO_VALUES=1 python -m tests.cuda.standin python -m tests.cuda.host_time SHAPE [--layers N] [key=value ...]

The CPU time that the host takes to launch a training step, on the stand-in GPU with no values. SHAPE is a name in
benchmarks/shapes.py, and the keys are those of `EngineSettings`. With no values the stand-in runs no Python, and a
launch only adds one to a counter. So the time is that of torch and `packing`, without the driver's.
"""

import argparse
import json
import time
from unittest import mock

import torch.distributed as dist
import yaml
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step
from packing.engine.settings import EngineSettings
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.next_token import NextToken
from packing.planner.gpus import GPUS
from packing.planner.host import DRIVER_LAUNCH_S
from packing.planner.process import planner
from packing.planner.tracer import Tracer
from tests.cuda import standin
from tests.cuda.unchecked import take_step, unchecked_engine

DEFAULTS = {
    "seq_len": 2048,
    "packs_per_step": 8,
    "forward_tokens": 16384,
    "attention": "torch_varlen",
    "sharding": "ddp",
    "activation_checkpointing": False,
    "compile": True,
    "share_prefixes": False,
}
_TIMED_STEPS = 15


def count_launches(step):
    """Run `step`, and count its launches. The fake process group gathers by a copy for each rank, and NCCL by one."""
    all_gather = DefaultAllGather.__call__
    extra_copies = 0

    def counted_all_gather(*args, **kwargs):
        nonlocal extra_copies
        before = standin.launches()
        work = all_gather(*args, **kwargs)
        extra_copies += standin.launches() - before - 1
        return work

    launches_before = standin.launches()
    with mock.patch.object(DefaultAllGather, "__call__", counted_all_gather):
        step()
    return standin.launches() - launches_before - extra_copies


def time_steps(engine, objective, micro_batches):
    """Return the launches of a step, and its CPU time in all threads. Other work only adds to that: take the least."""
    for _ in range(2):  # these compile, and make the optimizer's state
        take_step(engine, objective, micro_batches)
    launches = count_launches(lambda: take_step(engine, objective, micro_batches))
    seconds = []
    for _ in range(_TIMED_STEPS):
        began = time.process_time()
        take_step(engine, objective, micro_batches)
        seconds.append(time.process_time() - began)
    return {"host_ms": 1000 * min(seconds), "launches": launches}


def model_step(blueprint, settings, ranks):
    """In the planner's process: return its figures for the same step. The stand-in has no driver's time."""
    tracer = Tracer(blueprint, settings, GPUS["H100"])
    estimate = tracer.estimate(tracer.trace(settings, ranks, fullest_step(settings, ranks)))
    launches = estimate.counts["launches"]
    return {"modelled_host_ms": 1000 * (estimate.host_s - launches * DRIVER_LAUNCH_S), "modelled_launches": launches}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shape")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quicker look")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_intermixed_args()

    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    blueprint = Blueprint(shape(options.shape, **changes), adapter=Adapter() if options.lora else None)
    given = {key: yaml.safe_load(value) for key, value in (setting.split("=") for setting in options.settings)}
    settings = EngineSettings(**DEFAULTS | given)
    with planner() as call:
        modelled = call("tests.cuda.host_time:model_step", blueprint, settings, options.ranks)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=options.ranks)
    engine = unchecked_engine(blueprint, settings)
    measured = time_steps(engine, NextToken(), fullest_step(settings, options.ranks))
    print(json.dumps(measured | modelled))


if __name__ == "__main__":
    main()
