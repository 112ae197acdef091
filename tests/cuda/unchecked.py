"""A training step for measuring memory. It reads no value, so it runs at any size on a stand-in with none."""

import torch

from packing.engine.build import assemble
from packing.engine.engine import TrainStep
from packing.engine.parallel import ParallelLayout
from packing.model.attention.backends import Backend, capability
from packing.model.attention.varlen import NAME, LayerSetting
from packing.model.heads.cross_entropy import LogitMap
from packing.model.isolation.check import Isolation
from packing.model.isolation.prepare import Prepared
from packing.model.structure import layers_of, set_attention
from packing.objectives.base import stand_in_for

GPU = torch.device("cuda", 0)


class UncheckedStep(TrainStep):
    """It leaves out the checks of isolation and sharing, and takes the model to be like Llama."""

    def _prepare(self):
        backend = Backend("torch_varlen", {})
        for layer in layers_of(self.packed.model):
            layer.self_attn.packing_setting = LayerSetting(backend.name, window=None)
        set_attention(self.packed.model, NAME)
        self.packed.logit_map = LogitMap()
        self.packed.train()
        return Prepared(backend, Isolation(0, 0, unused_parameters=False))

    def _why_not_shared(self):
        return None


def unchecked_step(blueprint, settings):
    """In bfloat16, on weights that are never initialized."""
    layout = ParallelLayout.of(settings, GPU)
    packed = assemble(blueprint.skeleton(), settings, layout, torch.bfloat16, capability(GPU)).to_empty(device=GPU)
    if not settings.sharded:
        packed.model.tie_weights()  # `to_empty` has untied them
    step = UncheckedStep(settings, packed, layout, GPU, torch.bfloat16)
    step.objective = stand_in_for(step.objective)  # made-up packs have no pairs
    return step
