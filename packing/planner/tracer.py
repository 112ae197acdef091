"""Tracing a step of the product's own `Engine` on fake tensors, as the first of any number of ranks.

Only a few layers and a few micro-batches run. The timeline repeats those for the others.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from packing.compat import torch_tracing
from packing.core.image_spans import Image
from packing.core.tokens import Packs
from packing.engine.distributed.expert_parallel import room_for_uneven_routing
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.random_packs import random_packs
from packing.engine.settings import AUTO, EngineSettings
from packing.model.attention.backends import PACKAGES, AttentionNeeds, Backend, first_backend, why_unsupported
from packing.model.isolation.check import require_sliceable
from packing.model.isolation.prepare import describe_way
from packing.model.isolation.regroup import regrouped, why_prefixes_stay_apart
from packing.model.isolation.sharing import DROPOUT_REASON, inexact_sharing_error, why_sharing_saves_nothing
from packing.model.packed import PackedModel
from packing.model.structure import layer_list
from packing.model.weights.towers import vision_modules
from packing.objectives.base import Objective
from packing.objectives.next_token import NextToken
from packing.planner.gpus import Gpu
from packing.planner.host import TRAINED_WEIGHT_S, host_work
from packing.planner.timeline import Kernel, Span, Timeline, recomputing_tower
from packing.planner.timing import StepEstimate, estimate_step
from packing.planner.tracing.fake_engine import give_all_weights_a_backward, make_fake_engine, resident_tensors
from packing.planner.tracing.fake_gpu import behaving_as_a_gpu, fake_layout
from packing.planner.tracing.meter import Meter
from packing.planner.tracing.scans import Scans
from packing.planner.tracing.small_model import SmallModel, StandIns, choose_stand_ins, copy_model, make_small_model
from packing.planner.tracing.spans import at_full_depth, record_step
from packing.planner.tracing.teacher import TracedTeacher
from packing.stream.batching.cost import Tower
from packing.stream.batching.steps import RankStep

_MOST_MICRO_BATCHES = 6
_LAUNCHES_PER_TOWER_LAYER = 20


class Tracer:
    def __init__(
        self,
        blueprint: Blueprint,
        settings: EngineSettings,
        gpu: Gpu,
        dtype: str = AUTO,
        adapt: Callable[[PackedModel], Any] = lambda _: None,
        objective: Objective | None = None,
        teacher: Blueprint | None = None,
        assumes_flash4: bool = False,
    ) -> None:
        """Decide what a run's checks would: how documents are kept apart, prefix sharing and the attention back end.

        `adapt` may change each model before it is traced, so that another trainer's step can be costed. `teacher` is
        the model that the objective names, if it names one.
        `assumes_flash4` is for another machine's GPUs: flash-attn 4 counts as installed there, even if it is not here.
        """
        torch_tracing.require_names()
        if dtype == AUTO:
            dtype = "bfloat16" if gpu.capability[0] >= 8 else "float32"
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.gpu = gpu
        self.objective = objective or NextToken()
        self.notices: list[str] = []  # the compiler's warnings
        self.model = blueprint.guess_untied().skeleton()
        self.model.packing_parked = {}  # the towers that a run parks are on no GPU
        self.depth = len(layer_list(self.model))
        self.teacher = TracedTeacher(teacher, settings, self.dtype) if teacher else None
        self.models = [self.model, self.teacher.model] if self.teacher else [self.model]

        self._adapt = adapt
        self._assumes_flash4 = assumes_flash4
        self._has_frozen_layers = bool(blueprint.frozen)
        self._fake_mode = torch_tracing.fake_tensor_mode()
        self._scans = Scans(self._fake_mode, gpu)
        self._small_model = functools.cache(
            functools.partial(
                make_small_model, self.model, settings, self.dtype, dropout=not self.objective.trains_without_dropout
            )
        )

        small = self._small_model(choose_stand_ins(self.model))
        self.isolated_by = describe_way(small.packed.model, small.findings, counted=False)
        small_models = [small, self.teacher.small] if self.teacher else [small]
        self.regroups_documents = any(regrouped(model.packed.model) for model in small_models)
        self._regroups_whole_decoder = any(model.findings.opaque for model in small_models)
        if settings.sequence_parallel > 1:
            for model in small_models:
                require_sliceable(model.packed.model)
        self.why_not_shared = self._why_sharing_is_inexact(small, settings)
        if self.teacher and not self.why_not_shared:
            self.why_not_shared = self.teacher.why_not_shared(settings)
        if self.why_not_shared and settings.share_prefixes is True:
            raise inexact_sharing_error(self.why_not_shared)
        self.sharing = settings.wants_sharing and not self.why_not_shared
        self.backend = self._choose_backend(small, settings.attention)

    def trace(self, settings: EngineSettings, ranks: int, micro_batches: Sequence[Packs]) -> Timeline:
        """Trace one rank's step on these micro-batches. No setting may be `auto`.

        If the objective may take other ways, the step is timed by its usual one, and has the memory of the largest.
        """
        ways = [self.objective.for_random_tokens(), *self.objective.others_for_random_tokens()]
        timelines = [self._trace_way(way, settings, ranks, micro_batches) for way in ways]
        usual = timelines[0]
        room_for_others = max(timeline.peak_memory() for timeline in timelines) - usual.peak_memory()
        return replace(usual, resident_bytes=usual.resident_bytes + room_for_others)

    def _trace_way(
        self, objective: Objective, settings: EngineSettings, ranks: int, micro_batches: Sequence[Packs]
    ) -> Timeline:
        settings = settings.updated(share_prefixes=self.sharing)
        stand_ins = choose_stand_ins(self.model, settings.whole_layers, settings.gathered_layers)
        small = self._small_model(stand_ins)
        layout = fake_layout(settings, ranks)
        simplify = _as_one_group if self._regroups_whole_decoder else _as_text
        sample = [simplify(packs) for packs in _sample_of(micro_batches)]
        meter = Meter(self.gpu, self.backend.name)

        with self._fake_mode, behaving_as_a_gpu(meter, settings):
            engine = self._make_engine(small, settings, layout, meter)
            # A first step compiles, and makes the optimizer's state.
            engine.forward_backward(RankStep.made_up(sample[:1]), objective)
            engine.optim_step(0.0)
            meter.spans = [Span("root")]
            meter.track(*resident_tensors(engine, engine.packed), *engine.packed.buffers())
            skipped_bytes = _resident_bytes_of_skipped_layers(engine, stand_ins)
            if self.teacher and engine.teacher:
                skipped_bytes += self.teacher.track_weights(engine.teacher, meter)
            resident_bytes = meter.bytes_in_use + skipped_bytes
            if settings.expert_parallel > 1:
                tokens = max(len(packs.ids) for packs in sample) // settings.sequence_parallel
                resident_bytes += room_for_uneven_routing(self.model, tokens, self.dtype)
            sample_spans, optimizer_span = record_step(engine, objective, meter, sample)

        optimizer_span = _with_host_work(optimizer_span, self.model)
        passes = _repeat_middle([at_full_depth(spans, stand_ins) for spans in sample_spans], len(micro_batches))
        return Timeline(
            resident_bytes=resident_bytes,
            micro_batches=[
                self._add_tower(spans, packs.images_in_order(), settings)
                for spans, packs in zip(passes, micro_batches, strict=True)
            ],
            optimizer=_scale_bytes(optimizer_span, _trained_weights(self.model) / _trained_weights(small.packed.model)),
            forward_passes=bool(engine.reference) + self.objective.own_passes,
        )

    def estimate(self, timeline: Timeline) -> StepEstimate:
        """Cost a traced step on this tracer's GPU, with its attention back end."""
        is_new = self.backend.name in ("flash4", "flash3")
        return estimate_step(timeline, self.gpu, self.gpu.new_attention if is_new else self.gpu.attention)

    def _make_engine(self, small: SmallModel, settings: EngineSettings, layout: ParallelLayout, meter: Meter) -> Engine:
        model = copy_model(small.packed.model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        packed = assemble(model, settings, layout, self.dtype, self.gpu.capability)
        packed.logit_map = small.packed.logit_map
        packed.router_coefficient = small.packed.router_coefficient
        self._scans.replace_in(model, meter)
        self._adapt(packed)
        teacher = self.teacher.make(settings, layout, self.gpu.capability, self._scans, meter) if self.teacher else None
        engine = make_fake_engine(packed, settings, layout, self.dtype, log=self.notices.append, teacher=teacher)
        if self.objective.holds_reference:
            engine.keep_reference()
        give_all_weights_a_backward(model, self._has_frozen_layers)
        return engine

    def _add_tower(self, spans: list[Span], images: list[Image], settings: EngineSettings) -> list[Span]:
        """Add the vision tower to a micro-batch, as one matmul sized from its config.

        The tower's shapes depend on values, so it cannot be traced.
        """
        if not images:
            return spans
        trains = any(_trained_weights(module) for module in vision_modules(self.model, "vision_tower").values())
        tower = Tower.from_model_config(self.model.config, trains)
        if tower is None:
            return spans
        share = 1 / settings.sequence_parallel
        itemsize = self.dtype.itemsize
        peak = share * itemsize * sum(tower.activations(image, recomputed=False) for image in images)
        peak_if_recomputed = share * itemsize * sum(tower.activations(image, recomputed=True) for image in images)
        kernel = Kernel(
            "products",
            bytes=peak,
            flops=share * sum(map(tower.flops, images)),
            itemsize=itemsize,
            launches=_LAUNCHES_PER_TOWER_LAYER * tower.depth,
        )
        saved = peak if trains else 0
        forward = Span("tower", kernels=[kernel], growth=saved, peak=peak, activations=peak - peak_if_recomputed)
        spans = [forward, *spans, Span("tower", growth=-saved)]
        return recomputing_tower(spans) if settings.activation_checkpointing else spans

    def _why_sharing_is_inexact(self, small: SmallModel, settings: EngineSettings) -> str | None:
        if reason := why_prefixes_stay_apart(small.packed.model):
            return reason
        if settings.share_prefixes == AUTO and (reason := why_sharing_saves_nothing(small.packed.model)):
            return reason
        in_attention = any(needs.dropout for needs in small.findings.needs.values())
        in_layers = any(isinstance(module, nn.Dropout) and module.p > 0 for module in self.model.modules())
        if (in_attention or in_layers) and not self.objective.trains_without_dropout:
            return DROPOUT_REASON
        return settings.why_router_prevents_sharing(small.packed.router_coefficient)

    def _choose_backend(self, small: SmallModel, asked: str) -> Backend:
        if not small.findings.windows:
            return Backend("sdpa", {})
        needs = small.findings.needs_of(list(small.findings.windows))
        return first_backend(asked, lambda name: self._why_unusable(name, needs, is_named=asked != AUTO))

    def _why_unusable(self, backend: str, needs: AttentionNeeds, is_named: bool) -> str | None:
        """Say why a back end would not run. One that the config names counts as installed."""
        reason = why_unsupported(backend, needs, self.gpu.capability, self.dtype)
        if reason or is_named or backend not in PACKAGES:
            return reason
        if backend == "flash4" and self._assumes_flash4:
            return None
        with suppress(ImportError):
            spec = importlib.util.find_spec(PACKAGES[backend])
            if spec and spec.origin:
                return None
        return "is not installed"


def _sample_of(micro_batches: Sequence[Packs]) -> Sequence[Packs]:
    """Choose the micro-batches to trace. The first and the last are among them, as they differ in their collectives."""
    if all(packs is micro_batches[0] for packs in micro_batches):
        return micro_batches[:3]
    places = np.linspace(0, len(micro_batches) - 1, min(len(micro_batches), _MOST_MICRO_BATCHES)).round()
    return [micro_batches[int(place)] for place in places]


def _repeat_middle(passes: list[list[Span]], count: int) -> list[list[Span]]:
    """Repeat the micro-batches between the first and the last, until there are `count` in all."""
    middle = passes[1:-1]
    repeats = [middle[index % len(middle)] for index in range(count - len(passes))]
    return [*passes[:-1], *repeats, passes[-1]]


def _as_text(packs: Packs) -> Packs:
    """Replace images by text tokens, so that the same prefixes are distinct."""
    if not packs.images:
        return packs
    return replace(packs, ids=np.abs(packs.prefix_ids) % (1 << 30), images={})


def _as_one_group(packs: Packs) -> Packs:
    """Make documents of one length, with about the same tokens and attention work, so that each layer runs once."""
    length = int(packs.lengths @ packs.lengths) // len(packs.ids)
    return random_packs([length] * round(len(packs.ids) / length), vocab_size=2)


def _resident_bytes_of_skipped_layers(engine: Engine, stand_ins: StandIns) -> int:
    layers = layer_list(engine.model)
    return sum(
        tensor.untyped_storage().nbytes()
        for index, stand_in in enumerate(stand_ins)
        if stand_in != index
        for tensor in resident_tensors(engine, layers[stand_in])
    )


def _with_host_work(optimizer: Span, model: nn.Module) -> Span:
    """Add the Python that runs for each trained weight. Most of it follows the step's wait, when the GPU is idle."""
    work = host_work(TRAINED_WEIGHT_S * sum(weight.requires_grad for weight in model.parameters()))
    kernels = list(optimizer.kernels)
    after_the_wait = [kernel.kind for kernel in kernels].index("wait") + 1
    kernels.insert(after_the_wait, work)
    return replace(optimizer, kernels=kernels)


def _scale_bytes(span: Span, factor: float) -> Span:
    """Multiply the bytes of a span's kernels, apart from its collectives."""
    kernels = [kernel if kernel.ranks else replace(kernel, bytes=kernel.bytes * factor) for kernel in span.kernels]
    return replace(span, kernels=kernels)


def _trained_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
