"""Reading inductor's schedule for a graph: which kernels it would launch on a GPU, and which buffers they touch.

Nothing is built. Sizes are sympy expressions in the graph's symbols. All of this is private to torch.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from packing.compat.lookup import PrivateName, require_all

_AOT_AUTOGRAD = PrivateName("torch._dynamo.backends.common:aot_autograd")
_PARTITION = PrivateName("torch._functorch.partitioners:min_cut_rematerialization_partition")
_DETECT_FAKE_MODE = PrivateName("torch._guards:detect_fake_mode")
_PATCH_CONFIG = PrivateName("torch._inductor.config:patch")
_DEBUG_CONTEXT = PrivateName("torch._inductor.debug:DebugContext")
_DECOMPOSITIONS = PrivateName("torch._inductor.decomposition:select_decomp_table")
_MEMORY_DEPENDENCY = PrivateName("torch._inductor.dependencies:MemoryDep")
_ORDER_DEPENDENCY = PrivateName("torch._inductor.dependencies:WeakDep")
_LOWERING = PrivateName("torch._inductor.graph:GraphLowering")
_INIT_WRAPPER = PrivateName("torch._inductor.graph:GraphLowering.init_wrapper_code")
_SCHEDULE = PrivateName("torch._inductor.graph:GraphLowering._update_scheduler")
_GLOBAL_STATE = PrivateName("torch._inductor.virtualized:V")
_BUFFER = PrivateName("torch._inductor.ir:Buffer")
_VIEW_LAYOUT = PrivateName("torch._inductor.ir:NonOwningLayout")
_LIBRARY_KERNEL = PrivateName("torch._inductor.ir:ExternKernel")
_MULTI_OUTPUT = PrivateName("torch._inductor.ir:MultiOutput")
_NO_OP = PrivateName("torch._inductor.ir:NopKernel")
_ASSERTION = PrivateName("torch._inductor.ir:AssertScalar")

_GPU_FUSION_RULES = {"cpu_backend": "triton", "force_pointwise_cat": True}

Expression = Any  # an int, or a sympy expression


@dataclass(frozen=True)
class Launch:
    """One node of a schedule."""

    touched: dict[str, Expression]  # by buffer, the bytes that are read or written
    library_call: fx.Node | None  # for a kernel that inductor does not write itself, such as a matmul
    is_kernel: bool  # if not, it only keeps its buffers alive
    sums_over_tokens: bool  # as a norm's weight gradient does. On a GPU, inductor splits that into two kernels.


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """A forward or backward graph, with inductor's schedule for it."""

    nodes: list[fx.Node]
    shape_env: Any
    launches: list[Launch]
    buffers: dict[str, tuple[Expression, torch.dtype]]  # those that the graph allocates: their elements and dtype
    output_buffers: list[str | None]  # for each output, the buffer that owns its memory


def scheduling_backend(make_runner: Callable[[FusedGraph], Callable[[list[Any]], list[Any]]]) -> Callable[..., Any]:
    """Return a `torch.compile` back end that partitions and fuses as inductor does, and runs `make_runner(graph)`.

    A runner is given its inputs as a list. It may empty the list, so as to free them early.
    """
    require_all(globals().values())  # later, the error would pass for a layer that does not compile

    def compile_graph(graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        runner: Any = make_runner(_fuse(graph, examples))
        runner._boxed_call = True
        return runner

    return _AOT_AUTOGRAD.get()(
        fw_compiler=compile_graph,
        decompositions=_DECOMPOSITIONS.get()(),
        partition_fn=functools.partial(_PARTITION.get(), compiler="inductor"),
    )


def _fuse(graph: fx.GraphModule, examples: list[Any]) -> FusedGraph:
    nodes = list(graph.graph.nodes)
    fake_mode = _DETECT_FAKE_MODE.get()(examples)
    state = _GLOBAL_STATE.get()
    with (
        state.set_fake_mode(fake_mode),
        state.set_debug_handler(_DEBUG_CONTEXT.get()()),
        _PATCH_CONFIG.get()(_GPU_FUSION_RULES),
    ):
        lowering = _LOWERING.get()(graph, examples, shape_env=fake_mode.shape_env)
        with state.set_graph_handler(lowering), state.set_extern_kernel_nodes([]):
            lowering.run(*examples)
            _INIT_WRAPPER.get()(lowering)
            _SCHEDULE.get()(lowering)
            reader = _ScheduleReader(lowering)
            launches = [reader.launch_of(node) for node in lowering.scheduler.nodes]
            return FusedGraph(
                nodes=nodes,
                shape_env=fake_mode.shape_env,
                launches=launches,
                buffers=reader.allocated_by(launches),
                output_buffers=reader.output_buffers(),
            )


class _ScheduleReader:
    def __init__(self, lowering: Any) -> None:
        self.lowering = lowering

    def launch_of(self, node: Any) -> Launch:
        is_library = isinstance(node.node, _LIBRARY_KERNEL.get())
        is_kernel = not isinstance(node.node, _MULTI_OUTPUT.get() | _NO_OP.get() | _ASSERTION.get())
        in_registers = set() if is_library else self._fused_away(node)
        touched: dict[str, Expression] = {}
        for accesses in (node.read_writes.reads, node.read_writes.writes):
            for name, elements in self._elements_accessed(accesses, in_registers).items():
                size = sympy.Min(elements, self._numel(name), evaluate=False) * self._itemsize(name)
                owner = self._owner(name)
                touched[owner] = touched.get(owner, 0) + size
        library_call = node.node.fx_node if is_library and is_kernel else None
        return Launch(touched, library_call, is_kernel, sums_over_tokens=self._sums_over_tokens(node))

    def allocated_by(self, launches: list[Launch]) -> dict[str, tuple[Expression, torch.dtype]]:
        return {
            name: (self._numel(name), self.lowering.get_dtype(name))
            for launch in launches
            for name in launch.touched
            if name in self.lowering.name_to_buffer and self._numel(name) != 0
        }

    def output_buffers(self) -> list[str | None]:
        names = [output.maybe_get_name() for output in self.lowering.graph_outputs]
        return [self._owner(name) if name else None for name in names]

    def _sums_over_tokens(self, node: Any) -> bool:
        """Return whether a node reduces a dimension of any size to results of a fixed number."""
        if not node.is_reduction():
            return False
        _device, (results, reduced) = node.group
        return bool(sympy.sympify(reduced).free_symbols) and not sympy.sympify(results).free_symbols

    def _fused_away(self, node: Any) -> set[str]:
        """Return the buffers that only this fused kernel uses, which never reach the GPU's memory."""
        fused_operations = node.get_operation_names()
        return {
            output.get_name()
            for output in node.get_outputs()
            if self._owner(output.get_name()) == output.get_name()
            and all(user.node.get_name() in fused_operations for user in output.users)
        }

    def _elements_accessed(self, accesses: Any, ignored: set[str]) -> dict[str, Expression]:
        elements: dict[str, Expression] = {}
        for access in accesses:
            if access.name in ignored or isinstance(access, _ORDER_DEPENDENCY.get()):
                continue
            count = access.get_numel() if isinstance(access, _MEMORY_DEPENDENCY.get()) else self._numel(access.name)
            elements[access.name] = elements.get(access.name, 0) + count
        return elements

    def _owner(self, name: str) -> str:
        """Follow views and in-place changes to the buffer that owns the memory."""
        buffer = self.lowering.name_to_buffer.get(name)
        if buffer is not None and isinstance(buffer.layout, _VIEW_LAYOUT.get()):
            return self._owner(buffer.layout.view.get_name())
        mutated = buffer.get_mutation_names() if isinstance(buffer, _BUFFER.get()) else ()
        return self._owner(mutated[0]) if mutated else name

    def _numel(self, name: str) -> Expression:
        buffer = self.lowering.try_get_buffer(name)
        return buffer.get_numel() if buffer is not None and buffer.has_tensor_output() else 0

    def _itemsize(self, name: str) -> int:
        return self.lowering.get_dtype(name).itemsize if self._numel(name) != 0 else 0
