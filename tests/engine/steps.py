"""A `TrainStep` on a tiny model, with no config and no Ray, for a CPU or a bare GPU host."""

import functools
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from packing.engine.build import Blueprint, assemble
from packing.engine.engine import TrainStep
from packing.engine.parallel import ParallelLayout
from packing.engine.settings import StepSettings
from packing.engine.warm_up import random_packs, warm_up
from packing.model.attention.backends import capability
from packing.stream.batching.steps import RankStep
from tests.model.tiny import CPU, VOCAB, tiny_config

# One segment and many, one token and a full pack, and sizes that are equal to each other or to the model's.
AWKWARD = ([5, 9, 3], [64], [1], [2], [1, 1, 1], [8, 8, 8, 8], [30, 2], [4] * 15)


@contextmanager
def one_rank(folder, monkeypatch, device=CPU):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("gloo" if device == CPU else "nccl", f"file://{folder}/store", world_size=1, rank=0)
    try:
        yield
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


def without_cpp(set_attribute=setattr):
    """The same tracing and partitioning, with nothing to build."""
    set_attribute(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def step_of(model, device=CPU, dtype=torch.float32, adapter=None, log=print, before=None, **settings):
    """`model` is a family's name or a config. `before` may change the model."""
    settings = StepSettings(**{"seq_len": 64, "lr": 1e-3, **settings}).untuned()
    layout = ParallelLayout.of(settings, device)
    torch.manual_seed(0)
    model = Blueprint(tiny_config(model) if isinstance(model, str) else model, adapter=adapter).skeleton(str(device))
    if before:
        before(model)
    packed = assemble(model, settings, layout, dtype, capability(device)).to(device)
    step = TrainStep(settings, packed, layout, device, dtype, log=log)
    warm_up(step, trial=False)
    return step


def work_of(*micro_batches):
    return RankStep.made_up([random_packs(lengths, VOCAB) for lengths in micro_batches])


def figures_of(step, shapes=AWKWARD):
    """The loss and gradient norm of a step for each shape, all on the same weights."""
    results = [step(work_of(lengths, [7, 4]), 0.0) for lengths in shapes]
    return [value for each in results for value in (each.loss, each.grad_norm)]


class Operators(TorchDispatchMode):
    """Notes each one's name and arguments, in compiled graphs too where those call torch."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator._opname, [getattr(each, "dtype", None) for each in args]))
        return operator(*args, **kwargs or {})

    def count(self, name):
        return sum(each == name for each, _ in self.calls)


def operators_of(step, work):
    with Operators() as operators:
        step.backward(work)
    step.zero_grad()
    return operators
