"""An engine for measuring memory. It reads no value, so it runs at any size on a stand-in with none."""

import torch

from packing.engine.checks.model import CheckedModel
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.layers.compiler import Compiler
from packing.engine.loading.build import assemble
from packing.engine.teacher import Teacher, teacher_layout, teacher_settings
from packing.model.attention.backends import Backend
from packing.model.attention.varlen import VARLEN_ATTENTION, LayerSetting
from packing.model.devices import capability
from packing.model.heads.base import LogitMap
from packing.model.isolation.check import IsolationResult
from packing.model.isolation.prepare import PrepareResult
from packing.model.structure import layers_of, set_attention
from packing.model.weights.experts import grouped
from packing.stream.batching.steps import RankStep

GPU = torch.device("cuda", 0)


def unchecked_model(blueprint, settings, layout):
    """Return a bfloat16 model with uninitialized weights, and what its checks would find. It must be like Llama."""
    grouped.why_triton_fails = lambda _device, _dtype: None
    packed = assemble(blueprint.skeleton(), settings, layout, torch.bfloat16, capability(GPU)).to_empty(device=GPU)
    if not settings.sharded:
        packed.model.tie_weights()  # `to_empty` has untied them

    backend = Backend("torch_varlen", {})
    for layer in layers_of(packed.model):
        layer.self_attn.packing_setting = LayerSetting(backend.name, window=None)
    set_attention(packed.model, VARLEN_ATTENTION)
    packed.logit_map = LogitMap()
    packed.train()

    prepared = PrepareResult(backend, IsolationResult(0, 0, unused_parameters=False))
    return packed, CheckedModel(prepared, settings.wants_sharing)


def unchecked_engine(blueprint, settings, teacher=None):
    """Make an engine of such a model. `teacher` is a blueprint too."""
    layout = ParallelLayout.of(settings, GPU)
    packed, checked = unchecked_model(blueprint, settings, layout)
    if teacher:
        frozen = unchecked_model(teacher, teacher_settings(settings), teacher_layout(layout))
        teacher = Teacher(*frozen, teacher_settings(settings), torch.bfloat16)
    compiler = Compiler(settings.may_run_eager, print) if settings.compile else None
    return Engine(packed, settings, layout, GPU, torch.bfloat16, checked=checked, compiler=compiler, teacher=teacher)


def take_step(engine, objective, micro_batches):
    """Take a step with no clipping, since the gradient's norm has no value either."""
    engine.forward_backward(RankStep.made_up(micro_batches), objective.for_random_tokens())
    engine.optimizer.step()
    engine.zero_grad()
