"""Values for compiled graphs.

inductor really generates, builds and launches its Triton kernels. The values come from running eagerly the graph
that those kernels were made from.
"""

import copy
import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from standin_values.host import map_leaves, on_host, without_values, write_values

# As `sizes`: what the thread's last eager graph has read from tensors, by the compiler's name for each, such as "u0".
last_graph = threading.local()


def give_values_to_compiled_graphs():
    from torch._inductor import compile_fx

    # FlexAttention's eager backward maps this over every score, and would do so one score at a time.
    torch.library.register_vmap("prims::convert_element_type", lambda _, dims, x, dtype: (x.to(dtype), dims[0]))
    _take_sizes_from_the_eager_graph()
    compile_graph = compile_fx.fx_codegen_and_compile

    def compile_with_values(graph, inputs, *args, **kwargs):
        eager_graph = _copy_that_notes_sizes(graph)  # inductor changes the one that it gets
        compiled = compile_graph(graph, inputs, *args, **kwargs)
        if any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs):
            compiled.current_callable = _with_values(compiled.current_callable, eager_graph)
        return compiled

    compile_fx.fx_codegen_and_compile = compile_with_values


def _with_values(launch_kernels, eager_graph):
    def copy_to_host(value):
        return on_host(value).clone() if isinstance(value, torch.Tensor) else value

    def call(arguments):
        last_graph.sizes = {}
        # The eager graph runs first, since the kernels free and reuse their inputs. No test should see that it ran.
        with _disable_current_modes(), torch.autocast("cuda", enabled=False), _waits_unreported():
            values = map_leaves(copy_to_host, eager_graph(*arguments))
        with without_values():
            results = launch_kernels(arguments)
        for result, value in zip(results, values, strict=True):
            if isinstance(result, torch.Tensor) and result.is_cuda:
                write_values(result, value)
        return results

    return call


def _copy_that_notes_sizes(module):
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default):
        with graph.inserting_after(node):
            graph.call_function(note_size, (str(node.meta["val"]), node))
    return torch.fx.GraphModule(module, graph)


def note_size(name, value):
    last_graph.sizes[name] = value


def _take_sizes_from_the_eager_graph():
    """Compiled code may read a size that a kernel has computed, as for a mixture's all-to-all. It still reads it, so
    that the wait is counted, and then takes the real value."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    write_the_read = PythonWrapperCodegen._codegen_dynamic_scalar

    def write_the_read_and_its_correction(wrapper, node):
        write_the_read(wrapper, node)
        wrapper.writeline(f"from {__name__} import last_graph; {node.sym} = last_graph.sizes['{node.sym}']")

    PythonWrapperCodegen._codegen_dynamic_scalar = write_the_read_and_its_correction


@contextmanager
def _waits_unreported():
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
