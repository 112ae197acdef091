"""Costing scans without running their Python loops at full length, which would take minutes on fake tensors.

Each kind is traced on two short rows. Its work, launches and memory are then taken as linear in the length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from packing.model.isolation.groups import DocumentGroups
from packing.model.isolation.groups import last_tokens
from packing.model.isolation.groups import token_dim
from packing.model.isolation.regroup import carrying, regrouped
from packing.model.batch import Segments
from packing.model.weights.subclassing import replace_forward
from packing.planner.meter import Meter
from packing.planner.timeline import Kernel

_SHORT, _LONG = 64, 128  # whole chunks, as most scans cut them
_KINDS = ("products", "other_kernels")


@dataclass(frozen=True)
class _Rates:
    work: np.ndarray  # [short or long, pass, kind, (bytes, FLOPs, launches)]
    memory: np.ndarray  # [short or long, (kept by forward, backward's peak)]
    output: Any  # with each tensor of tokens replaced by `...`

    def kernels(self, backward: bool, shapes: list[tuple[int, int]]) -> list[Kernel]:
        short, long = self.work[:, int(backward)]
        rows, widths = np.array(shapes).T
        each_token = np.maximum(long - short, 0) / (_LONG - _SHORT)
        tokens = np.array([rows @ widths, rows @ widths, widths.sum()])  # a launch serves all rows
        sums = np.maximum(short - _SHORT * each_token, 0) * len(shapes) + each_token * tokens
        return [
            Kernel(kind, moved, flops, launches=round(n))
            for kind, (moved, flops, n) in zip(_KINDS, sums.tolist(), strict=True)
        ]

    def bytes(self, backward: bool, tokens: int) -> int:
        short, long = self.memory[:, int(backward)]
        return round(max(long - short, 0) / (_LONG - _SHORT) * tokens)


class Scans:
    def __init__(self, mode: Any) -> None:
        self.mode, self.rates = mode, dict[Any, _Rates]()

    def stand_in(self, model: nn.Module, meter: Meter) -> None:
        for module, way in regrouped(model).items():
            if not way.attends and way.limit == np.inf:
                module.packing_costing = (self, meter)  # type: ignore[assignment]
                replace_forward(module, _costed)

    def of(self, module: Any, run: Callable[..., Any], arguments: Any, tokens: int) -> _Rates:
        key = (type(module), *((each.shape, each.dtype, each.requires_grad) for each in module.parameters()))
        if key not in self.rates:
            # Apart from the step's own modes, and from any recomputation around it.
            with _disable_current_modes(), self.mode, torch.autograd.graph.saved_tensors_hooks(_same, _same):
                traces = (_trace(module, run, arguments, tokens, each) for each in (_SHORT, _LONG))
                work, memory, outputs = zip(*traces, strict=True)
            self.rates[key] = _Rates(np.array(work), np.array(memory), outputs[0])
        return self.rates[key]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _trace(module: Any, run: Callable[..., Any], arguments: Any, tokens: int, length: int) -> tuple[Any, Any, Any]:
    def leaf(value: Any) -> Any:
        return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

    args, kwargs = tree_map(leaf, last_tokens(arguments, tokens, length))
    meter, row = Meter(module.packing_costing[1].gpu, ""), Segments.of(np.array([length]), torch.device("cpu"))
    with carrying(module.packing_regrouping.carrier, row), meter:
        output = run(module, *args, **kwargs)
        meter.begin("backward")
        states = tree_leaves(output)[0]
        torch.autograd.grad(states, _trained(module, (args, kwargs)), states, allow_unused=True)
    work = [
        [
            np.sum([(0, 0, 0), *((e.bytes, e.flops, e.launches) for e in span.kernels if e.kind == kind)], 0)
            for kind in _KINDS
        ]
        for span in meter.spans
    ]
    shape = tree_map(lambda each: None if token_dim(each, length) is None else ..., output)
    return work, (meter.spans[0].growth, meter.spans[1].peak), shape


def _trained(module: nn.Module, arguments: Any) -> list[Tensor]:
    return [each for each in (*tree_leaves(arguments), *module.parameters()) if getattr(each, "requires_grad", False)]


@torch.compiler.disable
def _costed(former: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    (scans, meter), segments = module.packing_costing, module.packing_regrouping.carrier.segments
    states, tokens = tree_leaves((args, kwargs))[0], sum(segments.lengths)
    if tokens <= _LONG:
        return former(module, *args, **kwargs)
    rates = scans.of(module, former, (args, kwargs), tokens)
    output = _StandIn.apply(rates, meter, DocumentGroups.of(segments).shapes, states, *_trained(module, ()))
    return tree_map(lambda each: output if each is ... else None, rates.output)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rates: _Rates, meter: Meter, shapes: list[tuple[int, int]], *inputs: Tensor) -> Tensor:
        ctx.tokens = sum(rows * width for rows, width in shapes)
        ctx.costing, ctx.inputs = (rates, meter, shapes), [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(torch.empty(rates.bytes(False, ctx.tokens), dtype=torch.uint8))
        meter.note(*rates.kernels(False, shapes))
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _outer: Tensor) -> Any:
        (rates, meter, shapes), _kept = ctx.costing, ctx.saved_tensors
        torch.empty(rates.bytes(True, ctx.tokens), dtype=torch.uint8)
        meter.note(*rates.kernels(True, shapes))
        return None, None, None, *(torch.empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)
