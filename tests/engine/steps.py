"""An `Engine` on a tiny model, with no config and no Ray, for a CPU or a bare GPU host."""

import functools
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.generation.sampling import Prompt
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.engine.teacher import Teacher, teacher_layout, teacher_settings
from packing.engine.warm_up import warm_up
from packing.model.devices import capability
from packing.objectives.next_token import NextToken
from packing.stream.batching.steps import RankStep
from tests.model.tiny import CPU, VOCAB, tiny_config

# One segment and many, one token and a full pack, and sizes that are equal to each other or to the model's.
AWKWARD = ([5, 9, 3], [64], [1], [2], [1, 1, 1], [8, 8, 8, 8], [30, 2], [4] * 15)
SFT = NextToken()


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


def engine_of(
    model,
    device=CPU,
    dtype=torch.float32,
    adapter=None,
    log=print,
    before=None,
    objective=SFT,
    teacher=None,
    **settings,
):
    """`model` is a family's name or a config. `before` may change the model. It is warmed up for `objective`.

    `teacher` is a transformers model.
    """
    settings = EngineSettings(**{"seq_len": 64, "lr": 1e-3, **settings}).untuned()
    layout = ParallelLayout.of(settings, device)
    torch.manual_seed(0)
    model = Blueprint(tiny_config(model) if isinstance(model, str) else model, adapter=adapter).skeleton(str(device))
    if before:
        before(model)
    packed = assemble(model, settings, layout, dtype, capability(device)).to(device)
    if teacher:
        placement = (teacher_settings(settings), teacher_layout(layout), dtype)
        teacher = Teacher.start(assemble(teacher.to(device), *placement, capability(device)), *placement)
    engine = Engine.start(packed, settings, layout, device, dtype, teacher=teacher, log=log)
    if objective.needs_reference:
        engine.keep_reference()
    if settings.trains:
        warm_up(engine, objective, trial=False)
    return engine


def work_of(*micro_batches):
    return RankStep.made_up([random_packs(lengths, VOCAB) for lengths in micro_batches])


def random_prompts(lengths, vocab=VOCAB):
    rng = np.random.default_rng(0)
    return [Prompt(rng.integers(3, vocab, length).tolist()) for length in lengths]


def train_step(engine, work, lr, objective=SFT):
    result = engine.forward_backward(work, objective)
    engine.optim_step(lr)
    return result


def figures_of(engine, shapes=AWKWARD):
    """The loss and gradient norm of a step for each shape, all on the same weights."""
    results = [train_step(engine, work_of(lengths, [7, 4]), 0.0) for lengths in shapes]
    return [value for result in results for value in (result.loss, result.grad_norm)]


class Operators(TorchDispatchMode):
    """Notes each one's name and arguments, in compiled graphs too where those call torch."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator._opname, [getattr(arg, "dtype", None) for arg in args]))
        return operator(*args, **kwargs or {})

    def count(self, name):
        return sum(called == name for called, _ in self.calls)


def operators_of(engine, work):
    with Operators() as operators:
        engine.forward_backward(work, SFT)
    engine.zero_grad()
    return operators
