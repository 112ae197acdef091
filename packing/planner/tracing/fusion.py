"""A back end for `torch.compile` that builds nothing.

Calling a graph tells the meter of the kernels and buffers in inductor's schedule, at the sizes of that call.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from packing.compat.pytree import tree_map
from packing.compat.torch import operator_name, with_real_tensors
from packing.compat.torch_inductor import Expression, FusedGraph, Launch, scheduling_backend
from packing.compat.torch_tracing import is_operator
from packing.engine.distributed.expert_exchange import READ_SIZES, even_sizes
from packing.planner.host import GRAPH_CALL_S, host_work
from packing.planner.timeline import Kernel
from packing.planner.tracing.meter import Meter


@functools.cache  # torch caches graphs by their back end
def costing_backend() -> Callable[..., Any]:
    return scheduling_backend(_GraphRunner)


class _GraphRunner:
    """Allocates and frees fake buffers in the order in which the compiled graph would."""

    def __init__(self, graph: FusedGraph) -> None:
        self.graph = graph
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.last_use = {name: place for place, launch in enumerate(graph.launches) for name in launch.touched}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        graph = self.graph
        meter = Meter.active()
        input_sizes = self._symbol_values(arguments)
        _note_exchange_sizes(graph, _sizes_of(graph, input_sizes))
        sizes = _sizes_of(graph, (*_exchange_sizes(graph.shape_env).items(), *input_sizes))
        alive = {node.name: argument for node, argument in zip(self.inputs, arguments, strict=True)}
        arguments.clear()
        if meter:
            meter.record(host_work(GRAPH_CALL_S))
        for place, launch in enumerate(graph.launches):
            for name in launch.touched:
                if name in graph.buffers and name not in alive:
                    elements, dtype = graph.buffers[name]
                    alive[name] = torch.empty(sizes.evaluate(elements), dtype=dtype)
            if meter and launch.is_kernel:
                meter.record(*self._kernels(launch, sizes, meter))
            for name in launch.touched:
                if self.last_use[name] == place and name not in graph.output_buffers:
                    alive.pop(name, None)
        output_nodes: Any = graph.nodes[-1].args[0]
        return [
            _make_output(node, alive.get(name or ""), sizes)
            for node, name in zip(output_nodes, graph.output_buffers, strict=True)
        ]

    def _symbol_values(self, arguments: list[Any]) -> tuple[tuple[Expression, int], ...]:
        """Pair each symbolic size of the graph's inputs with its value in this call."""
        pairs: list[tuple[Any, Any]] = []
        for node, argument in zip(self.inputs, arguments, strict=True):
            traced = node.meta.get("val")
            if isinstance(traced, Tensor):
                pairs += zip(traced.shape, argument.shape, strict=True)
            else:
                pairs.append((traced, argument))
        return tuple((size.node.expr, value) for size, value in pairs if isinstance(size, torch.SymInt))

    def _kernels(self, launch: Launch, sizes: "_Sizes", meter: Meter) -> list[Kernel]:
        call = launch.library_call
        if call is None or not is_operator(call.target):
            moved = sum(map(sizes.evaluate, launch.touched.values()))
            return [Kernel("other_kernels", bytes=moved, launches=2 if launch.sums_over_tokens else 1, compiled=True)]
        if _reads_a_value(call) and call.meta["val"].node.expr in _exchange_sizes(self.graph.shape_env):
            return []  # it is on the host already
        if operator_name(call.target) == "wait_tensor" and call.args[0] in self.inputs:
            return []  # it was saved by the forward pass
        args, kwargs, output = sizes.operands(call)
        return [
            replace(kernel, compiled=True, order=None if kernel.order is None else self.graph.nodes.index(call))
            for kernel in meter.costs.kernels_of(call.target, args, kwargs, output)
        ]


class _Sizes:
    """The values of a graph's symbols in one call."""

    def __init__(self, shape_env: Any, symbols: dict[Any, int]) -> None:
        self.shape_env = shape_env
        self.symbols = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
        self.evaluate = functools.cache(self._evaluate)
        self.operands = functools.cache(self._operands)

    def concrete(self, value: Any) -> Any:
        """Turn a symbolic size into an int, and a tensor of symbolic shape into a meta tensor."""
        if isinstance(value, torch.SymInt):
            return self.evaluate(value.node.expr)
        if isinstance(value, Tensor):
            with with_real_tensors():
                return torch.empty([self.concrete(size) for size in value.shape], dtype=value.dtype, device="meta")
        return value

    def _evaluate(self, expression: Expression) -> int:
        return int(self.shape_env.replace(sympy.sympify(expression)).xreplace(self.symbols).doit())

    def _operands(self, call: fx.Node) -> Any:
        """Return a call's arguments, keyword arguments and output, with concrete shapes."""
        values = fx.node.map_arg((call.args, call.kwargs, call), lambda node: node.meta.get("val"))
        return tree_map(self.concrete, values)


@functools.cache
def _sizes_of(graph: FusedGraph, input_sizes: tuple[tuple[Expression, int], ...]) -> _Sizes:
    return _Sizes(graph.shape_env, {expression: value for expression, value in input_sizes if expression.is_Symbol})


@functools.cache
def _exchange_sizes(_shape_env: Any) -> dict[Expression, int]:
    """The sizes of the experts' exchange, by symbol, in a layer's last forward pass. Its backward graph needs them."""
    return {}


def _note_exchange_sizes(graph: FusedGraph, sizes: _Sizes) -> None:
    """Make up the sizes that a forward graph reads. They depend on the router, which is taken to be even."""
    for node in graph.nodes:
        if operator_name(node.target) != READ_SIZES:
            continue
        counts, top_k_index, held, _ = sizes.operands(node)[0]
        tokens, top_k = top_k_index.shape
        values = even_sizes(tokens, top_k, held, ranks=len(counts))
        selections: list[Any] = [user for output in node.users if output.args[1] == 0 for user in output.users]
        for selection in selections:
            for read in filter(_reads_a_value, selection.users):
                _exchange_sizes(graph.shape_env)[read.meta["val"].node.expr] = values[selection.args[2]]


def _reads_a_value(node: fx.Node) -> bool:
    return operator_name(node.target) == "_local_scalar_dense"


def _make_output(node: Any, buffer: Tensor | None, sizes: _Sizes) -> Any:
    """Return a graph's output in the memory of `buffer`. What is only saved for backward may have any strides."""
    wanted = sizes.concrete(node.meta.get("val") if isinstance(node, fx.Node) else node)
    if not isinstance(wanted, Tensor):
        return wanted
    if buffer is None:
        return torch.empty(wanted.shape, dtype=wanted.dtype)
    if buffer.shape == wanted.shape:
        return buffer
    strides = wanted.stride() if wanted.numel() <= buffer.numel() else [0] * wanted.ndim
    return buffer.as_strided(wanted.shape, strides, 0).detach()
