"""A back end for `torch.compile` that builds nothing.

Inductor lowers and fuses each graph by its rules for Triton. Calling the result tells the meter of the kernels and
buffers of that schedule, at the sizes of the call. This file leans on inductor's private names.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._inductor import config, ir
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map

from packing.planner.meter import Meter
from packing.planner.timeline import Kernel

_AS_ON_A_GPU = {"cpu_backend": "triton", "force_pointwise_cat": True}


@functools.cache  # graphs are cached by their back end
def costing_backend() -> Callable[..., Any]:
    partition = functools.partial(min_cut_rematerialization_partition, compiler="inductor")
    return aot_autograd(fw_compiler=_Schedule, decompositions=select_decomp_table(), partition_fn=partition)


@dataclass(frozen=True)
class _Launch:
    touched: dict[str, Any]  # buffers, and the bytes of each that are read or written, as expressions
    call: fx.Node | None  # for a library's kernel, such as a product
    is_kernel: bool


class _Schedule:
    def __init__(self, graph: fx.GraphModule, examples: list[Any]) -> None:
        self._boxed_call = True  # it is given its inputs as a list that it may empty, so as to free them early
        self.nodes = list(graph.graph.nodes)
        self.inputs = [each for each in self.nodes if each.op == "placeholder"]
        mode: Any = detect_fake_mode(examples)
        self.shape_env = mode.shape_env
        with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), config.patch(_AS_ON_A_GPU):
            lowering = GraphLowering(graph, examples, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*examples)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                self._read(lowering)

    def _read(self, lowering: Any) -> None:
        scheduler = lowering.scheduler

        def base(name: str) -> str:
            """The buffer that owns the memory."""
            buffer = lowering.name_to_buffer.get(name)
            if buffer is not None and isinstance(buffer.layout, ir.NonOwningLayout):
                return base(buffer.layout.view.get_name())
            changed = buffer.get_mutation_names() if isinstance(buffer, ir.Buffer) else ()
            return base(changed[0]) if changed else name

        def numel(name: str) -> Any:
            buffer = lowering.try_get_buffer(name)
            return buffer.get_numel() if buffer is not None and buffer.has_tensor_output() else 0

        def itemsize(name: str) -> int:
            return lowering.get_dtype(name).itemsize if numel(name) != 0 else 0

        self.results = [base(name) if (name := each.maybe_get_name()) else None for each in lowering.graph_outputs]
        self.buffers: dict[str, tuple[Any, torch.dtype]] = {}
        self.launches: list[_Launch] = []
        for node in scheduler.nodes:
            inside = node.get_operation_names()
            library = isinstance(node.node, ir.ExternKernel)
            registers = {
                each.get_name()
                for each in node.get_outputs()
                if not library
                and base(each.get_name()) == each.get_name()
                and all(user.node.get_name() in inside for user in each.users)
            }
            touched: dict[str, Any] = {}
            for accesses in (node.read_writes.reads, node.read_writes.writes):
                counts: dict[str, Any] = {}
                for each in accesses:
                    if each.name not in registers and not isinstance(each, WeakDep):
                        whole = numel(each.name)
                        counts[each.name] = counts.get(each.name, 0) + (
                            each.get_numel() if isinstance(each, MemoryDep) else whole
                        )
                for name, count in counts.items():
                    size = sympy.Min(count, numel(name), evaluate=False) * itemsize(name)
                    touched[base(name)] = touched.get(base(name), 0) + size
            for name in touched:
                if name in lowering.name_to_buffer and numel(name) != 0:
                    self.buffers[name] = (numel(name), lowering.get_dtype(name))
            is_kernel = not isinstance(node.node, ir.MultiOutput | ir.NopKernel | ir.AssertScalar)
            self.launches.append(_Launch(touched, node.node.fx_node if library and is_kernel else None, is_kernel))
        self.last_use = {name: place for place, launch in enumerate(self.launches) for name in launch.touched}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        meter = next((each for each in _get_current_dispatch_mode_stack() if isinstance(each, Meter)), None)
        sizes = _Sizes.of(self, arguments)
        held = {node.name: each for node, each in zip(self.inputs, arguments, strict=True)}
        arguments.clear()
        for place, launch in enumerate(self.launches):
            for name in launch.touched.keys() & self.buffers.keys() - held.keys():
                count, dtype = self.buffers[name]
                held[name] = torch.empty(sizes.value(count), dtype=dtype)
            if meter and launch.is_kernel:
                meter.note(*self._kernels(launch, sizes, meter))
            for name in launch.touched:
                if self.last_use[name] == place and name not in self.results:
                    held.pop(name, None)
        outputs = self.nodes[-1].args[0]
        return [_output(node, held.get(name or ""), sizes) for node, name in zip(outputs, self.results, strict=True)]

    def _kernels(self, launch: _Launch, sizes: "_Sizes", meter: Meter) -> list[Kernel]:
        call = launch.call
        if call is None or not isinstance(call.target, torch._ops.OpOverload):
            return [Kernel("other_kernels", sum(map(sizes.value, launch.touched.values())))]
        args, kwargs, output = sizes.shapes(call)
        kernels = meter.kernels_of(call.target, args, kwargs, output)
        return [each if each.order is None else replace(each, order=self.nodes.index(call)) for each in kernels]


class _Sizes:
    """The values of a graph's symbols in one call."""

    def __init__(self, shape_env: Any, symbols: dict[Any, int]) -> None:
        self.shape_env = shape_env
        self.symbols = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
        self.value, self.shapes = functools.cache(self._value), functools.cache(self._shapes)

    @classmethod
    def of(cls, schedule: _Schedule, arguments: list[Any]) -> "_Sizes":
        pairs: list[tuple[Any, Any]] = []
        for node, given in zip(schedule.inputs, arguments, strict=True):
            known = node.meta.get("val")
            pairs += zip(known.shape, given.shape, strict=True) if isinstance(known, Tensor) else [(known, given)]
        return _sizes(schedule, tuple((each.node.expr, n) for each, n in pairs if isinstance(each, torch.SymInt)))

    def _value(self, expression: Any) -> int:
        return int(self.shape_env.replace(sympy.sympify(expression)).xreplace(self.symbols).doit())

    def concrete(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self.value(value.node.expr)
        if isinstance(value, Tensor):
            with _disable_current_modes():
                return torch.empty([self.concrete(each) for each in value.shape], dtype=value.dtype, device="meta")
        return value

    def _shapes(self, call: fx.Node) -> Any:
        values = fx.node.map_arg((call.args, call.kwargs, call), lambda each: each.meta.get("val"))
        return tree_map(self.concrete, values)


@functools.cache
def _sizes(schedule: _Schedule, known: tuple[tuple[Any, int], ...]) -> _Sizes:
    """How many tokens go to each expert's rank depends on the weights. Here all ranks get the same."""
    symbols = {expression: value for expression, value in known if expression.is_Symbol}
    for node in schedule.nodes:
        if "all_to_all_single" in str(node.target):
            splits = [each.meta["val"] for each in (*node.args[1], *node.args[2]) if isinstance(each, fx.Node)]
            if unknown := {each.node.expr for each in splits if each.node.expr.is_Symbol} - symbols.keys():
                rows = _Sizes(schedule.shape_env, symbols).concrete(node.args[0].meta["val"].shape[0])
                symbols |= dict.fromkeys(unknown, rows // len(node.args[1]))
    return _Sizes(schedule.shape_env, symbols)


def _output(node: Any, memory: Any, sizes: _Sizes) -> Any:
    """A tensor of the right shape in the buffer's memory. What is only saved for backward may have any strides."""
    wanted = sizes.concrete(node.meta.get("val") if isinstance(node, fx.Node) else node)
    if not isinstance(wanted, Tensor):
        return wanted
    if memory is None:
        return torch.empty(wanted.shape, dtype=wanted.dtype)
    if memory.shape == wanted.shape:
        return memory
    strides = wanted.stride() if wanted.numel() <= memory.numel() else [0] * wanted.ndim
    return memory.as_strided(wanted.shape, strides, 0).detach()
