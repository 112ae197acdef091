"""Costing scans without running their Python loops at full length, which would take minutes on fake tensors.

Each kind is traced on two short rows. Its work, launches and memory are then taken as linear in the length.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from packing.compat.pytree import tree_leaves, tree_map
from packing.compat.torch import with_real_tensors
from packing.model.batch import Segments
from packing.model.isolation.groups import DocumentGroups, last_tokens, token_dim
from packing.model.isolation.regroup import carrying, regrouped
from packing.model.isolation.trees.branches import has_shared_tokens
from packing.model.isolation.trees.paths import PathPieces
from packing.model.isolation.trees.scan_plan import MOST_KEPT, USUAL_CHUNK, ScanPlan
from packing.model.weights.subclassing import replace_forward
from packing.planner.gpus import Gpu
from packing.planner.timeline import Kernel, Span
from packing.planner.tracing.meter import Meter

# Both are whole chunks, as most scans cut them.
_SHORT_ROW = 64
_LONG_ROW = 128
_KINDS = ("products", "other_kernels")

GroupShapes = list[tuple[int, int]]  # the rows and the width of each group of documents


@dataclass(frozen=True)
class _Workload:
    """What a scan runs on in one pass."""

    shapes: GroupShapes
    recomputed: GroupShapes  # those of them that run again in backward
    kept_tokens: float  # how many tokens' activations it keeps for backward

    @classmethod
    def of(cls, module: Any, segments: Segments) -> "_Workload":
        """A module that passes its state on is costed whole on what its scan sees, which errs on the safe side."""
        passes_state = module.packing_regrouping.passes_state
        if not has_shared_tokens(segments):
            parts = [DocumentGroups.of(segments).shapes]
        elif passes_state:
            plan = ScanPlan.of(segments, getattr(module, "chunk_size", USUAL_CHUNK))
            parts = [[call.shape for call in stage.calls] for stage in plan.stages]
        else:
            pieces = sorted(PathPieces.of(segments).pieces, key=lambda piece: len(piece.sources))
            parts = [piece.shapes for piece in pieces]
        kept_tokens: float = max(sum(rows * width for rows, width in part) for part in parts)
        if passes_state and segments.keys:  # the settings must fit any tree of this size
            kept_tokens = MOST_KEPT * sum(segments.lengths)
        recomputed = [shape for part in parts[:-1] for shape in part]
        return cls([*recomputed, *parts[-1]], recomputed, kept_tokens)


@dataclass(frozen=True)
class _PassCost:
    """A scan's forward or backward pass on one row."""

    work: np.ndarray  # [kind, (bytes, FLOPs, launches)]
    memory: float  # what forward saves for backward, or backward's peak

    @classmethod
    def from_span(cls, span: Span, memory: float) -> "_PassCost":
        work = np.zeros((len(_KINDS), 3))
        for kernel in span.kernels:
            if kernel.kind in _KINDS:
                work[_KINDS.index(kernel.kind)] += (kernel.bytes, kernel.flops, kernel.launches)
        return cls(work, memory)


@dataclass(frozen=True)
class _LinearCost:
    """A pass's cost at any length, from the line through its costs on the two rows."""

    short: _PassCost
    long: _PassCost

    def kernels(self, shapes: GroupShapes) -> list[Kernel]:
        rows, widths = np.array(shapes).T
        per_token = np.maximum(self.long.work - self.short.work, 0) / (_LONG_ROW - _SHORT_ROW)
        per_group = np.maximum(self.short.work - _SHORT_ROW * per_token, 0)
        tokens = np.array([rows @ widths, rows @ widths, widths.sum()])  # a launch serves all rows of a group
        work = per_group * len(shapes) + per_token * tokens
        return [
            Kernel(kind, bytes=moved, flops=flops, launches=round(launches))
            for kind, (moved, flops, launches) in zip(_KINDS, work.tolist(), strict=True)
        ]

    def allocate(self, tokens: float) -> Tensor:
        """Return a tensor as large as the pass's memory."""
        per_token = max(self.long.memory - self.short.memory, 0) / (_LONG_ROW - _SHORT_ROW)
        return torch.empty(round(per_token * tokens), dtype=torch.uint8)


@dataclass(frozen=True)
class _RowTrace:
    forward: _PassCost
    backward: _PassCost
    output_template: Any  # the output, with `...` for each tensor of tokens and None for the rest


@dataclass(frozen=True)
class _ScanCost:
    forward: _LinearCost
    backward: _LinearCost
    output_template: Any


class Scans:
    """Replaces a model's scans by their costs, and remembers the cost of each kind."""

    def __init__(self, fake_mode: AbstractContextManager[Any], gpu: Gpu) -> None:
        self.fake_mode = fake_mode
        self.gpu = gpu
        self._costs: dict[Any, _ScanCost] = {}

    def replace_in(self, model: nn.Module, meter: Meter) -> None:
        for module, regrouping in regrouped(model).items():
            if not regrouping.attends and regrouping.limit == np.inf:
                module.packing_costing = (self, meter)  # type: ignore[assignment]
                replace_forward(module, _costed_forward)

    def cost_of(self, module: Any, forward: Callable[..., Any], arguments: Any, tokens: int) -> _ScanCost:
        """`arguments` are those of a call with `tokens` tokens."""
        kind = (type(module), *((weight.shape, weight.dtype, weight.requires_grad) for weight in module.parameters()))
        if kind not in self._costs:
            # Hide these traces from the step's own meter, and from any activation checkpointing around the scan.
            with with_real_tensors(), self.fake_mode, torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged):
                short = self._trace_row(module, forward, arguments, tokens, _SHORT_ROW)
                long = self._trace_row(module, forward, arguments, tokens, _LONG_ROW)
            self._costs[kind] = _ScanCost(
                forward=_LinearCost(short.forward, long.forward),
                backward=_LinearCost(short.backward, long.backward),
                output_template=short.output_template,
            )
        return self._costs[kind]

    def _trace_row(
        self, module: Any, forward: Callable[..., Any], arguments: Any, tokens: int, length: int
    ) -> _RowTrace:
        args, kwargs = tree_map(_as_leaf, last_tokens(arguments, tokens, length))
        meter = Meter(self.gpu, backend="")
        row = Segments.of(np.array([length]), torch.device("cpu"))
        with carrying(module.packing_regrouping.carrier, row), meter.recording():
            output = forward(module, *args, **kwargs)
            meter.begin_span("backward")
            states = tree_leaves(output)[0]
            torch.autograd.grad(states, _needing_gradients(module, (args, kwargs)), states, allow_unused=True)
        forward_span, backward_span = meter.spans
        return _RowTrace(
            forward=_PassCost.from_span(forward_span, memory=forward_span.growth),
            backward=_PassCost.from_span(backward_span, memory=backward_span.peak),
            output_template=tree_map(lambda value: None if token_dim(value, length) is None else ..., output),
        )


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _as_leaf(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _needing_gradients(module: nn.Module, arguments: Any) -> list[Tensor]:
    values = (*tree_leaves(arguments), *module.parameters())
    return [value for value in values if getattr(value, "requires_grad", False)]


@torch.compiler.disable
def _costed_forward(forward: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    scans, meter = module.packing_costing
    segments = module.packing_regrouping.carrier.segments
    tokens = sum(segments.lengths)
    if tokens <= _LONG_ROW:
        return forward(module, *args, **kwargs)
    cost = scans.cost_of(module, forward, (args, kwargs), tokens)
    states = tree_leaves((args, kwargs))[0]
    workload = _Workload.of(module, segments)
    output = _CostedScan.apply(cost, meter, workload, states, *_needing_gradients(module, ()))
    return tree_map(lambda slot: output if slot is ... else None, cost.output_template)


class _CostedScan(torch.autograd.Function):
    """Records a scan's kernels and takes its memory, without running it."""

    @staticmethod
    def forward(ctx: Any, cost: _ScanCost, meter: Meter, workload: _Workload, *inputs: Tensor) -> Tensor:
        ctx.cost = cost
        ctx.meter = meter
        ctx.workload = workload
        ctx.input_types = [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(cost.forward.allocate(workload.kept_tokens))
        meter.record(*cost.forward.kernels(workload.shapes))
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> Any:
        _saved = ctx.saved_tensors  # under activation checkpointing, reading them recomputes the layer
        ctx.cost.backward.allocate(ctx.workload.kept_tokens)
        if ctx.workload.recomputed:
            ctx.meter.record(*ctx.cost.forward.kernels(ctx.workload.recomputed))
        ctx.meter.record(*ctx.cost.backward.kernels(ctx.workload.shapes))
        return None, None, None, *(torch.empty(shape, dtype=dtype) for shape, dtype in ctx.input_types)
