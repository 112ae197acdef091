"""The teacher of distillation in a traced step.

Its pass saves nothing, so a few layers take the memory that all would. Their kernels are repeated for the others.
"""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from packing.engine.distributed.layout import ParallelLayout, local
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.settings import AUTO, EngineSettings
from packing.engine.teacher import Teacher, teacher_layout, teacher_settings
from packing.model.devices import Capability
from packing.model.isolation.regroup import why_prefixes_stay_apart
from packing.model.isolation.sharing import why_sharing_saves_nothing
from packing.model.structure import frozen_bytes, layer_list
from packing.planner.tracing.fake_engine import assumed_checks
from packing.planner.tracing.meter import Meter
from packing.planner.tracing.scans import Scans
from packing.planner.tracing.small_model import choose_stand_ins, copy_model, make_small_model


class TracedTeacher:
    def __init__(self, blueprint: Blueprint, settings: EngineSettings, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model = blueprint.guess_untied().skeleton()
        self.model.packing_parked = {}
        self._stand_ins = choose_stand_ins(self.model)
        self.small = make_small_model(self.model, settings, dtype, self._stand_ins, dropout=False)

    @property
    def weight_bytes(self) -> int:
        """Of the whole model, by arithmetic."""
        return frozen_bytes(self.model, self.dtype)

    def why_not_shared(self, settings: EngineSettings) -> str | None:
        model = self.small.packed.model
        reason = why_prefixes_stay_apart(model)
        if not reason and settings.share_prefixes == AUTO:
            reason = why_sharing_saves_nothing(model)
        return f"the teacher cannot share: {reason}" if reason else None

    def make(
        self, settings: EngineSettings, layout: ParallelLayout, gpu: Capability, scans: Scans, meter: Meter
    ) -> Teacher:
        """Make the engine's teacher, of fake tensors. `settings` and `layout` are the student's."""
        model = copy_model(self.small.packed.model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        packed = assemble(model, teacher_settings(settings), teacher_layout(layout), self.dtype, gpu)
        packed.logit_map = self.small.packed.logit_map
        packed.router_coefficient = 0
        scans.replace_in(model, meter)
        layers = layer_list(model)
        for index, count in collections.Counter(self._stand_ins).items():
            _repeat_kernels(layers[index], count, meter)
        return Teacher(packed, assumed_checks(settings), teacher_settings(settings), self.dtype)

    def track_weights(self, teacher: Teacher, meter: Meter) -> int:
        """Have the meter count the weights of what `make` gave. Return the bytes of the layers that it lacks."""
        meter.track(*_shards_of(teacher.packed), *teacher.packed.buffers())
        layers = layer_list(teacher.packed.model)
        skipped = [layers[stand_in] for index, stand_in in enumerate(self._stand_ins) if stand_in != index]
        return sum(shard.untyped_storage().nbytes() for layer in skipped for shard in _shards_of(layer))


def _shards_of(module: nn.Module) -> list[Tensor]:
    return [local(weight) for weight in module.parameters()]


def _repeat_kernels(layer: nn.Module, count: int, meter: Meter) -> None:
    """Record each of the layer's passes `count` times, with FSDP's collectives."""
    first_kernel = 0

    def begin(*_: Any) -> None:
        nonlocal first_kernel
        first_kernel = len(meter.spans[-1].kernels)

    def end(*_: Any) -> None:
        kernels = meter.spans[-1].kernels
        kernels += kernels[first_kernel:] * (count - 1)

    layer.register_forward_pre_hook(begin, prepend=True)
    layer.register_forward_hook(end)
