"""`torch.compile` for any lengths, never silent about a graph break, a failure or a recompile."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from packing.compat import torch as torch_compat
from packing.compat.torch_collectives import OVERLAP_COLLECTIVES
from packing.core.errors import PackingError, brief
from packing.model.batch import Segments
from packing.model.failures import is_out_of_gpu_memory

logging.getLogger(torch_compat.CHECKPOINT_LOGGER).setLevel(logging.ERROR)

Function = Callable[..., Any]


class Compiler:
    error = PackingError  # raised if compilation fails and `may_run_eager` is false

    def __init__(self, may_run_eager: bool, log: Callable[[str], Any], **options: Any) -> None:
        """`options` go to `torch.compile`."""
        self.may_run_eager = may_run_eager
        self.log = log
        self.options = options
        self.enabled = True
        self.failure: str | None = None  # why something runs eagerly or in pieces
        self._graphs_at_start = torch_compat.compiled_graphs()
        self._reported_graphs = self._graphs_at_start
        self._reported_failure: str | None = None

    @property
    def graphs(self) -> int:
        """How many graphs have been compiled since this compiler was made."""
        return torch_compat.compiled_graphs() - self._graphs_at_start

    def compile(self, function: Function, in_pieces: Function | None = None, in_one_graph: bool = True) -> Function:
        """Compile one graph for any number of tokens, which is the first dimension after any batch of one.

        After a graph break, `in_pieces` runs in its place. A graph is compiled before any of it runs, so on a failure
        this rank can fall back by itself, without the others.
        """
        current = torch.compile(function, fullgraph=True, **self.options) if in_one_graph else self.in_pieces(function)

        def call(*args: Any) -> Any:
            nonlocal current
            if not self.enabled or current is function:
                return function(*args)
            _mark_dynamic(args)
            try:
                return current(*args)
            except Exception as error:
                # Tuning a kernel runs it, so running out of memory can arrive as the compiler's error.
                if not torch_compat.is_compiler_error(error) or is_out_of_gpu_memory(error):
                    raise
                current = self._fall_back(error, function, None if current is in_pieces else in_pieces)
            return call(*args)

        return call

    def in_pieces(self, function: Function) -> Function:
        """Compile a function that may have graph breaks."""
        return torch.compile(function, dynamic=True, **self.options)

    def recompiled(self) -> str | None:
        """Return the reason if a graph has been compiled, or has failed, since the last call."""
        graphs = torch_compat.compiled_graphs()
        has_new_graph = graphs != self._reported_graphs
        has_new_failure = self.failure != self._reported_failure
        self._reported_graphs = graphs
        self._reported_failure = self.failure
        guards = torch_compat.take_failed_guards()
        if has_new_failure:
            return self.failure
        if has_new_graph:
            return brief(Exception("; ".join(guards) or "a new function"))
        return None

    def configured(self, overlap_collectives: bool = False) -> AbstractContextManager[Any]:
        """Return the context for every pass. These are global settings, which a user's own process must get back."""
        return torch_compat.compiler_settings(
            dynamo={
                "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # transformers sets context variables in a layer
                "optimize_ddp": False,  # it would cut the graph at DDP's buckets, and a layer is small enough
                "specialize_float": True,  # a model's floats are constants
                "record_runtime_overhead": False,  # a profiler's range in every call, also with no profiler
                "recompile_limit": 64,  # all kinds of layer share one function
            },
            # inductor decides on these by the number of tokens, so a micro-batch of another size would compile anew.
            inductor={
                "triton.mix_order_reduction": False,  # a fusion in a norm's backward
                "shape_padding": False,  # of a matmul with an odd width, such as a router's
                **(OVERLAP_COLLECTIVES if overlap_collectives else {}),
            },
            # A failure then shows in the forward pass, where there is a way back.
            functorch={"force_non_lazy_backward_lowering": True},
            # Otherwise, sizes that happen to be equal in the first batch would have to be equal in all.
            fx={"use_duck_shape": False},
            dynamic=r".*\.longest",  # Segments.longest
        )

    def _fall_back(self, error: Exception, eager: Function, in_pieces: Function | None) -> Function:
        """Return what runs from now on, or raise if the config insists on compilation."""
        self.failure = brief(Exception(str(error).strip().partition("Developer debug")[0]))
        if self.may_run_eager:
            self.log(f"Warning: compilation failed, so that part of the step runs eagerly, and slower: {self.failure}")
            return eager
        if in_pieces is None or torch_compat.is_backend_error(error):
            raise self.error(f"train.compile=true, but compilation failed: {self.failure}") from error
        self.log(f"Warning: a graph break. The layers are compiled in pieces, and recomputed whole: {self.failure}")
        return in_pieces


def _mark_dynamic(arguments: Any) -> None:
    """Mark the dimensions that count tokens or segments.

    With `dynamic=True`, head sizes would be symbols too, and every kernel would divide by them as it runs.
    """
    tensors: list[torch.Tensor] = []
    boundaries: list[Segments] = []
    _collect(arguments, tensors, boundaries)
    shape = tensors[0].shape
    tokens = shape[shape.index(1) + 1] if len(shape) > 2 else shape[0]
    for tensor in tensors:
        shape = tensor.shape
        if tokens in shape:
            torch_compat.mark_dynamic(tensor, shape.index(tokens))
    for segments in boundaries:
        for tensor in _tensors_of(segments):
            torch_compat.mark_dynamic(tensor, 0)


def _collect(values: Iterable[Any], tensors: list[torch.Tensor], boundaries: list[Segments]) -> None:
    """Add what nested arguments hold to the two lists. It runs for every layer, where torch's pytree is too slow."""
    for value in values:
        if isinstance(value, (tuple, list)):
            _collect(value, tensors, boundaries)
        elif isinstance(value, dict):
            _collect(value.values(), tensors, boundaries)
        elif isinstance(value, Segments):
            boundaries.append(value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)


def _tensors_of(segments: Segments) -> list[Any]:
    tensors: list[Any] = [segments.cu_seqlens, segments.host_cu_seqlens]
    if segments.keys:
        tensors += [segments.key_places, *_tensors_of(segments.keys)]
    if segments.blocks:
        tensors += [segments.blocks.queries, segments.blocks.outputs, *_tensors_of(segments.blocks.segments)]
    return tensors
