"""The product's own `Engine` for fake tensors: without its checks, DDP's reducer or a real compiler."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from packing.compat.lookup import replaced_attribute
from packing.engine.checks.model import CheckedModel
from packing.engine.distributed.layout import ParallelLayout, local
from packing.engine.engine import Engine
from packing.engine.layers.compiler import Compiler
from packing.engine.settings import EngineSettings
from packing.engine.teacher import Teacher
from packing.model.attention.backends import Backend
from packing.model.isolation.check import IsolationResult
from packing.model.isolation.prepare import PrepareResult
from packing.model.packed import PackedModel
from packing.model.weights.towers import VISION_PARTS, vision_modules, vision_trains
from packing.planner.process import TraceError
from packing.planner.tracing.fake_gpu import DEVICE
from packing.planner.tracing.fusion import costing_backend


def assumed_checks(settings: EngineSettings) -> CheckedModel:
    """Return what a run's checks would find if they passed."""
    isolation = IsolationResult(difference=0, tolerance=0, unused_parameters=False)
    return CheckedModel(PrepareResult(Backend("", {}), isolation), shares_prefixes=settings.wants_sharing)


def make_fake_engine(
    packed: PackedModel,
    settings: EngineSettings,
    layout: ParallelLayout,
    dtype: torch.dtype,
    log: Callable[[str], Any],
    teacher: Teacher | None = None,
) -> Engine:
    compiler = _CostingCompiler(settings.may_run_eager, log, backend=costing_backend()) if settings.compile else None
    engine = Engine(
        packed,
        settings,
        layout,
        DEVICE,
        dtype,
        checked=assumed_checks(settings),
        compiler=compiler,
        teacher=teacher,
        replicate=lambda model, _unused_parameters: _FakeDdp(model),
    )
    engine.optimizer.gathers = False  # one rank's state is then its even share
    return engine


def give_all_weights_a_backward(model: Any, has_frozen_layers: bool) -> None:
    """Make backward reach every layer, as a timeline needs, and any vision weights that train, though no image runs."""
    embedding = model.get_input_embeddings()
    if has_frozen_layers:
        embedding.register_forward_hook(lambda _module, _args, output: output.requires_grad_())
    if vision_trains(model):
        embedding.register_forward_hook(functools.partial(_depend_on_vision_weights, model))


def resident_tensors(engine: Engine, module: nn.Module) -> list[Tensor]:
    """Return what stays between steps for `module`: weights, optimizer state, a reference, and DDP's gradients."""
    reference_copies = {}
    if engine.reference:
        copies = engine.reference.copies
        reference_copies = {id(weight): copies[name] for name, weight in engine.reference.weights.items()}
    tensors: list[Any] = []
    for weight in module.parameters():
        tensors += [weight, weight.grad, reference_copies.get(id(weight))]
        tensors += engine.optimizer.state.get(weight, {}).values()
    return [local(tensor) for tensor in tensors if tensor is not None]


def _depend_on_vision_weights(model: Any, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    modules = [module for part in VISION_PARTS for module in vision_modules(model, part).values()]
    weights = [weight for module in modules for weight in module.parameters() if weight.requires_grad]
    zero: Any = sum(weight.flatten()[:0].sum() for weight in weights)
    return output + zero.to(output.dtype)


class _CostingCompiler(Compiler):
    error = TraceError  # the real compiler may yet succeed


class _FakeDdp:
    """All-reduces each gradient once it is whole. The real DDP's reducer reads values."""

    def __init__(self, packed: PackedModel) -> None:
        self.packed = packed
        self.syncing = True
        for weight in packed.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._reduce)

    def __call__(self, *inputs: Any) -> Any:
        return self.packed(*inputs)

    def no_sync(self) -> AbstractContextManager[None]:
        return replaced_attribute(self, "syncing", False)

    def _reduce(self, weight: Any) -> None:
        if self.syncing:
            dist.all_reduce(weight.grad)
