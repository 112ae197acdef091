"""Running the product's own `Engine` on fake tensors, as the first of any number of ranks.

Only the first layer, the last, and one of each kind between them run. The timeline repeats those for the others.
"""

import copy
import functools
import importlib.util
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers import masking_utils, modeling_utils
from transformers.integrations import moe

from packing.core.image_spans import Image
from packing.core.prefixes import PrefixTree
from packing.core.tokens import Packs
from packing.engine.loading.blueprint import Blueprint
from packing.engine.loading.build import assemble
from packing.engine.checks.model import CheckedModel
from packing.engine.layers.compiler import Compiler
from packing.engine.engine import Engine
from packing.engine.distributed.layout import ParallelLayout, local
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.model.attention.backends import PACKAGES
from packing.model.attention.backends import Backend
from packing.model.attention.backends import AttentionNeeds
from packing.model.attention.backends import first_backend
from packing.model.attention.backends import why_unsupported
from packing.model.heads import cross_entropy as head
from packing.model.isolation.check import IsolationResult
from packing.model.isolation.check import require_sliceable
from packing.model.isolation.prepare import PrepareResult
from packing.model.isolation.prepare import describe_way
from packing.model.isolation.search import install_isolation
from packing.model.isolation.probe import ProbeFindings
from packing.model.isolation.probe import probe
from packing.model.isolation.regroup import regrouped
from packing.model.isolation.sharing import DROPOUT_REASON
from packing.model.isolation.regroup import why_documents_stay_whole
from packing.model.isolation.sharing import inexact_sharing_error
from packing.model.packed import PackedModel
from packing.model.structure import layer_list
from packing.model.weights.towers import VISION_PARTS, vision_modules, vision_trains
from packing.objectives.base import Objective
from packing.objectives.next_token import NextToken
from packing.planner.fusion import costing_backend
from packing.planner.gpus import Gpu
from packing.planner.meter import Meter
from packing.planner.process import TraceError
from packing.planner.scans import Scans
from packing.planner.timeline import Estimate, Kernel, Span, Timeline, recomputing_tower
from packing.stream.batching.cost import Tower
from packing.stream.batching.steps import RankStep

_CPU = torch.device("cpu")  # fake "cuda" tensors do not get through a backward pass
_MOST_MICRO_BATCHES = 6


class Tracer:
    def __init__(
        self,
        blueprint: Blueprint,
        settings: EngineSettings,
        gpu: Gpu,
        dtype: str = "auto",
        adapt: Callable[[PackedModel], Any] = lambda _: None,
        objective: Objective | None = None,
    ) -> None:
        """`adapt` may change each model before it is traced, so that another trainer's step can be costed."""
        self.gpu, self.adapt, self.settings = gpu, adapt, settings
        self.dtype = getattr(torch, dtype if dtype != "auto" else "bfloat16" if gpu.capability[0] >= 8 else "float32")
        self.objective = objective or NextToken()
        self.model, self.frozen = blueprint.skeleton(), bool(blueprint.frozen)
        self.model.packing_parked = {}  # those towers are on no GPU
        self.trained_tower = any(
            e.requires_grad for m in vision_modules(self.model, "vision_tower").values() for e in m.parameters()
        )
        self.layers = list(layer_list(self.model))
        self.notices: list[str] = []
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.scans = Scans(self.mode)
        self._probed = functools.cache(self._probe)
        small, found = self._probed(self._stand_ins())
        self.way, self.regroups = describe_way(small.model, found, counted=False), bool(regrouped(small.model))
        self.whole = bool(found.opaque)
        if settings.sequence_parallel > 1:
            require_sliceable(small.model)
        drops = [each.dropout for each in found.needs.values()]
        drops += [each.p > 0 for each in self.model.modules() if isinstance(each, nn.Dropout)]
        self.unshared = why_documents_stay_whole(small.model) or (
            DROPOUT_REASON if any(drops) else settings.why_router_prevents_sharing(small.router_coefficient)
        )
        if self.unshared and settings.share_prefixes is True:
            raise inexact_sharing_error(self.unshared)
        self.sharing = settings.wants_sharing and not self.unshared
        self.backend = Backend("sdpa", {})
        if found.windows:
            needs = found.needs_of(list(found.windows))
            self.backend = first_backend(settings.attention, lambda name: self._obstacle(name, needs))

    def estimate(self, timeline: Timeline) -> Estimate:
        new = self.backend.name in ("flash4", "flash3")
        return timeline.estimate(self.gpu, self.gpu.new_attention if new else self.gpu.attention)

    def trace(self, settings: EngineSettings, ranks: int, micro_batches: Sequence[Packs]) -> Timeline:
        settings = settings.updated(share_prefixes=self.sharing)
        stand_ins = self._stand_ins(settings.whole_layers, settings.gathered_layers)
        places = np.linspace(0, len(micro_batches) - 1, min(len(micro_batches), _MOST_MICRO_BATCHES)).round()
        alike = all(each is micro_batches[0] for each in micro_batches)
        traced = micro_batches[:3] if alike else [micro_batches[int(each)] for each in places]
        images = [each.images_in_order() for each in micro_batches]
        traced = [_as_one_group(each) if self.whole else _as_text(each) for each in traced]
        small, layout = self._probed(stand_ins)[0], _layout(settings, ranks)
        meter = Meter(self.gpu, self.backend.name)
        with self.mode, _as_on_a_gpu(meter, settings):
            model = _copied(small.model, lambda each: torch.empty(each.shape, dtype=each.dtype))
            packed = assemble(model, settings, layout, self.dtype, self.gpu.capability)
            packed.logit_map, packed.router_coefficient = small.logit_map, small.router_coefficient
            self.scans.stand_in(model, meter)
            self.adapt(packed)
            step = _unchecked_engine(packed, settings, layout, self.dtype, self.notices.append)
            if self.objective.needs_reference:
                step.keep_reference()
            step.optimizer.gathers = False  # one rank's state is then its even share
            if self.frozen:  # a timeline has a backward pass for every layer
                model.get_input_embeddings().register_forward_hook(lambda *call: call[-1].requires_grad_())
            if vision_trains(model):
                model.get_input_embeddings().register_forward_hook(functools.partial(_with_tower_gradients, model))
            objective = self.objective.for_random_tokens()
            step.forward_backward(RankStep.made_up(traced[:1]), objective)
            step.optim_step(0.0)  # compiles, and makes the optimizer's state
            meter.spans = [Span("root")]
            state = _state(step, packed)
            meter.track(*state, *packed.buffers())
            layers = layer_list(model)
            resident = meter.level + sum(
                sum(each.untyped_storage().nbytes() for each in _state(step, layers[other]))
                for index, other in enumerate(stand_ins)
                if other != index
            )
            micro_batch_spans = _run(step, objective, meter, traced)
        *middle, last = [_at_full_depth(each, stand_ins) for each in micro_batch_spans]
        more = [middle[1 + index % (len(middle) - 1)] for index in range(len(micro_batches) - len(traced))]
        scale = _trained(self.model) / _trained(small.model)
        optimizer = [
            each if each.ranks else replace(each, bytes=each.bytes * scale) for each in meter.spans[-1].kernels
        ]
        finish = replace(meter.spans[-1], kernels=optimizer)
        passes = [self._with_tower(*each, settings) for each in zip([*middle, *more, last], images, strict=True)]
        return Timeline(resident, passes, finish, reference=bool(step.reference))

    def _with_tower(self, spans: list[Span], images: list[Image], settings: EngineSettings) -> list[Span]:
        """Its shapes follow values, so it cannot be traced. It is reckoned as one product, from its config."""
        if not images or not (tower := Tower.of(self.model.config, self.trained_tower)):
            return spans
        size, part = self.dtype.itemsize, 1 / settings.sequence_parallel
        held, least = (part * size * sum(tower.activations(each, again) for each in images) for again in (False, True))
        work = Kernel("products", held, part * sum(map(tower.flops, images)), size, launches=20 * tower.depth)
        forward = Span("tower", None, [work], held * tower.trains, held, activations=held - least)
        passes = [forward, *spans, Span("tower", growth=-forward.growth)]
        return recomputing_tower(passes) if settings.activation_checkpointing else passes

    def _obstacle(self, name: str, needs: AttentionNeeds) -> str | None:
        """A back end that the config names is taken to be installed where the run will be."""
        reason = why_unsupported(name, needs, self.gpu.capability, self.dtype)
        if reason or self.settings.attention != "auto" or name not in PACKAGES:
            return reason
        with suppress(ImportError):
            spec = importlib.util.find_spec(PACKAGES[name])
            if spec and spec.origin:
                return None
        return "is not installed"

    def _stand_ins(self, whole_layers: int = 0, gathered_layers: int = 0) -> tuple[int, ...]:
        """For each layer, the one that runs for it. FSDP prefetches for a layer's neighbours, so those count too."""
        depth = len(self.layers)
        types = getattr(self.model.config.get_text_config(), "layer_types", None) or [None] * depth
        weights = [
            (index >= depth - gathered_layers, *((e.shape, e.requires_grad) for e in layer.parameters()))
            for index, layer in enumerate(self.layers)
        ]
        first: dict[Any, int] = {}
        return tuple(
            first.setdefault((types[index], index < whole_layers, *weights[index - 1 : index + 2]), index)
            if 0 < index < depth - 1
            else index
            for index in range(depth)
        )

    def _probe(self, stand_ins: tuple[int, ...]) -> tuple[PackedModel, ProbeFindings]:
        """The model with only the layers that run, and with packed attention."""
        skipped = {id(layer): _skipped(layer) for index, layer in enumerate(self.layers) if stand_ins[index] != index}
        packed = PackedModel(_copied(self.model, lambda each: each.detach().clone(), skipped))
        for each in packed.parameters():  # the meta device has no autocast
            each.data = each.data.bfloat16() if each.is_floating_point() else each.data

        def imitate(_layer: nn.Module, _args: Any, output: Any) -> None:
            for each in skipped.values():
                each.more_outputs = len(output) - 1 if isinstance(output, tuple) else None

        with (
            # These two would read values.
            mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None),
            mock.patch.object(modeling_utils, "is_tracing", lambda *_: True),
            layer_list(packed.model)[0].register_forward_hook(imitate),
        ):
            found = probe(
                packed,
                self.settings.seq_len,
                self.dtype,
                given if isinstance(given := self.settings.forward_tokens, int) else 0,
            )
        install_isolation(packed.model, found, Backend("flash4", {}))  # every back end has its shapes, and the meter has its cost
        return packed.train(), found


def _as_text(packs: Packs) -> Packs:
    """With as many distinct prefixes."""
    return replace(packs, ids=np.abs(packs.prefix_ids) % (1 << 30), images={}) if packs.images else packs


def _with_tower_gradients(model: Any, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    weights = (
        each for part in VISION_PARTS for own in vision_modules(model, part).values() for each in own.parameters()
    )
    return output + sum(each.flatten()[:0].sum() for each in weights if each.requires_grad).to(output.dtype)  # type: ignore[union-attr]


def _as_one_group(packs: Packs) -> Packs:
    """A timeline has each layer once in a pass. These rows have about the same tokens, and the same attention."""
    width = int(packs.lengths @ packs.lengths) // len(packs.ids)
    return random_packs([width] * round(len(packs.ids) / width), 2)


class _CostingCompiler(Compiler):
    error = TraceError  # the real compiler may yet succeed


def _unchecked_engine(
    packed: PackedModel, settings: EngineSettings, layout: ParallelLayout, dtype: torch.dtype, log: Callable[[str], Any]
) -> Engine:
    """Less what needs values or a compiler."""
    checked = CheckedModel(PrepareResult(Backend("", {}), IsolationResult(0, 0, unused_parameters=False)), settings.wants_sharing)
    compiler = _CostingCompiler(settings.may_run_eager, log, backend=costing_backend()) if settings.compile else None
    return Engine(
        packed,
        settings,
        layout,
        _CPU,
        dtype,
        checked=checked,
        compiler=compiler,
        replicate=lambda model, _: _Replicas(model),
    )


@dataclass
class _Replicas:
    """Stands for DDP, whose reducer reads values: each gradient is all-reduced once it is whole."""

    packed: PackedModel
    syncing: bool = True

    def __post_init__(self) -> None:
        for each in self.packed.parameters():
            if each.requires_grad:
                each.register_post_accumulate_grad_hook(self._reduce)

    def __call__(self, *inputs: Any) -> Any:
        return self.packed(*inputs)

    def _reduce(self, weight: Any) -> None:
        if self.syncing:
            dist.all_reduce(weight.grad)

    def no_sync(self) -> Any:
        return mock.patch.object(self, "syncing", False)


def _run(step: Engine, objective: Objective, meter: Meter, micro_batches: Sequence[Packs]) -> list[list[Span]]:
    """Each micro-batch's spans. The optimizer's is then the meter's last."""
    starts: list[int] = []

    def advance() -> None:
        more = len(starts) < len(micro_batches)
        if more and step.sharing:
            tree = PrefixTree.of(micro_batches[len(starts)].ids, micro_batches[len(starts)].lengths)
            meter.lengths, meter.prefixes = tree.key_lengths, tree.key_lengths - tree.lengths
        elif more:
            meter.lengths = micro_batches[len(starts)].lengths
        starts.append(len(meter.spans))
        meter.begin("root" if more else "optimizer")

    for index, layer in enumerate(layer_list(step.packed.model)):
        if next(layer.parameters(), None) is not None:
            _mark_spans(meter, layer, index)
    step.heartbeat = advance
    advance()
    with meter.watching_storages(), meter:
        step.forward_backward(RankStep.made_up(micro_batches), objective)
        step.optim_step(0.0)
    return [meter.spans[a:b] for a, b in zip(starts, starts[1:], strict=False)]


def _mark_spans(meter: Meter, layer: nn.Module, index: int) -> None:
    """A span takes in FSDP's hooks. The layer's own part lies between those."""
    forward = layer.forward

    def measured(*args: Any, **kwargs: Any) -> Any:
        span, level = meter.spans[-1], meter.level
        before = len(span.kernels)
        output = forward(*args, **kwargs)
        hidden = output[0] if isinstance(output, tuple) else output
        span.own_kernels, span.activations, span.layer_input = span.kernels[before:], meter.level - level, hidden.nbytes
        given = weakref.ref((args[0] if args else hidden).untyped_storage())

        def enter_backward(_gradient: Tensor) -> None:
            span.activations -= span.layer_input * (given() is None)  # recomputation would have had to keep it
            meter.begin("backward", index)

        hidden.register_hook(enter_backward)
        return output

    layer.forward = measured
    layer.register_forward_pre_hook(lambda *_: meter.begin("forward", index), prepend=True)
    layer.register_forward_hook(lambda *_: meter.begin("root"))


def _at_full_depth(spans: list[Span], stand_ins: tuple[int, ...]) -> list[Span]:
    """What lies between two forwards, such as the freeing of a layer's input, counts for the first."""
    last = len(stand_ins) - 1
    forwards: dict[int | None, list[Span]] = {}
    for place, span in enumerate(spans):
        if span.phase == "forward":
            forwards[span.layer] = spans[place : place + 2]
    backwards = {span.layer: span for span in spans if span.phase == "backward"}
    assert len(spans) == 1 + 3 * len(forwards) and last in backwards
    return [
        spans[0],
        *(span for each in stand_ins for span in forwards[each]),
        *(backwards[e] for e in stand_ins[::-1]),
    ]


@functools.cache
def _fake_group(ranks: int) -> Any:
    """Only one exists at a time."""
    _fake_group.cache_clear()
    _meshes.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


@functools.cache  # a compiled graph names its process groups
def _meshes(settings: EngineSettings) -> ParallelLayout:
    return ParallelLayout.of(settings, _CPU)


def _layout(settings: EngineSettings, ranks: int) -> ParallelLayout:
    _fake_group(ranks)
    keys = ("sharding", "shard_group", "sequence_parallel", "expert_parallel")
    return _meshes(EngineSettings(0, **{key: getattr(settings, key) for key in keys}))


@contextmanager
def _as_on_a_gpu(meter: Meter, settings: EngineSettings) -> Iterator[None]:
    def tolist(tensor: Tensor) -> Any:
        """The step reads its sums, and under expert parallelism a layer reads how many tokens go to each rank."""
        meter.note(Kernel("wait"))
        return np.full(tensor.shape, 4.0 if tensor.is_floating_point() else routed[0] // tensor.shape[-1]).tolist()

    def argsort(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        routed[0] = len(tensor)
        return tensor.argsort(*args, **kwargs)

    def bincount(tensor: Tensor, minlength: int) -> Tensor:
        """Some router losses count so. Its size depends on the values."""
        meter.note(Kernel("wait"))
        return tensor.new_zeros(minlength)

    routed = [0]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(head._CHUNK_LOGITS, cpu=head._CHUNK_LOGITS["cuda"]))
        stack.enter_context(mock.patch.object(moe, "_can_use_grouped_mm", _is_bfloat16))  # its fake kernel's rule
        stack.enter_context(mock.patch.object(FakeTensor, "tolist", tolist))
        stack.enter_context(mock.patch.object(torch, "bincount", bincount))
        # A mesh reads its own tensor of ranks, and DTensor tries operators at their whole size. Neither is the step's.
        for owner, name in ((DeviceMesh, "__getitem__"), (ShardingPropagator, "_propagate_tensor_meta_non_cached")):
            stack.enter_context(mock.patch.object(owner, name, _unmetered(getattr(owner, name))))
        stack.enter_context(mock.patch.object(DeviceMesh, "_concatenate", _unmetered(DeviceMesh._concatenate)))
        if settings.expert_parallel > 1 and not settings.compile:
            stack.enter_context(mock.patch.object(torch, "argsort", argsort))
        yield


def _unmetered(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _disable_current_modes():
            return function(*args)

    return call


def _is_bfloat16(_states: Tensor, weight: Tensor, _offsets: Tensor) -> bool:
    return weight.dtype == torch.bfloat16


def _copied(model: Any, convert: Callable[[Tensor], Tensor], replaced: dict[int, Any] | None = None) -> Any:
    """With other tensors. The configs are shared, so that compiled graphs serve every copy."""
    memo: dict[int, Any] = dict(replaced or {})
    pending = [model]
    while pending:
        module = pending.pop()
        pending += [each for each in module.children() if id(each) not in memo]
        for each in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            if isinstance(each, nn.Parameter):
                memo.setdefault(id(each), nn.Parameter(convert(each), each.requires_grad))
            elif isinstance(each, Tensor) or hasattr(each, "_attn_implementation"):
                memo.setdefault(id(each), convert(each) if isinstance(each, Tensor) else each)
    return copy.deepcopy(model, memo)


def _skipped(layer: nn.Module) -> Any:
    """It keeps its attributes, which the model may read."""
    empty = _Skipped()
    vars(empty).update({name: value for name, value in vars(layer).items() if name not in vars(empty)})
    return empty


class _Skipped(nn.Module):
    more_outputs: int | None = None  # if the real layers return a tuple

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states if self.more_outputs is None else (hidden_states, *[None] * self.more_outputs)


def _state(step: Engine, module: nn.Module) -> list[Tensor]:
    """What stays between steps: weights, the optimizer's moments, a reference, and DDP's gradients."""
    tensors: list[Any] = []
    reference = step.reference
    copies = {id(each): reference.copies[name] for name, each in reference.weights.items()} if reference else {}
    for each in module.parameters():
        tensors += [each, each.grad, copies.get(id(each)), *step.optimizer.state.get(each, {}).values()]
    return [local(each) for each in tensors if each is not None]


def _trained(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)
