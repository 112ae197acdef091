"""`torch.compile`, for any lengths, and never silent about a graph break, a failure or a recompile."""

import functools
import itertools
import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.utils import counters, guard_failures
from torch._inductor.exc import InductorError
from torch.utils._pytree import tree_leaves

from packing.core.errors import PackingError, brief
from packing.model.failures import is_out_of_gpu_memory
from packing.model.packed import Segments

logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # it warns of every selective policy


class Compiler:
    error = PackingError

    def __init__(self, may_run_eager: bool, log: Callable[[str], Any], **options: Any) -> None:
        """`options` go to `torch.compile`."""
        self.may_run_eager, self.log, self.options = may_run_eager, log, options
        self.enabled = True
        self.failure: str | None = None  # why something runs eagerly or in pieces
        self._graphs_before = _all_graphs()
        self._seen: tuple[int, str | None] = (self._graphs_before, self.failure)

    @property
    def graphs(self) -> int:
        return _all_graphs() - self._graphs_before

    def compile(
        self, function: Callable[..., Any], in_pieces: Callable[..., Any] | None = None, in_one_graph: bool = True
    ) -> Callable[..., Any]:
        """One full graph for any number of tokens, which is the first dimension after any batch of one.

        A graph is compiled before any of it runs, so on a failure this rank alone can fall back.
        """
        current = torch.compile(function, fullgraph=True, **self.options) if in_one_graph else self.in_pieces(function)

        def call(*args: Any) -> Any:
            nonlocal current
            if not self.enabled or current is function:
                return function(*args)
            _mark_dynamic(args)
            try:
                return current(*args)
            except TorchDynamoException as error:
                current = self._fall_back(error, function, None if current is in_pieces else in_pieces)
            return call(*args)

        return call

    def in_pieces(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=True, **self.options)

    def _fall_back(self, error: Exception, eager: Callable[..., Any], in_pieces: Any) -> Callable[..., Any]:
        if is_out_of_gpu_memory(error):  # tuning a kernel runs it
            raise error
        self.failure = brief(Exception(str(error).strip().partition("Developer debug")[0]))
        if self.may_run_eager:
            self.log(f"Warning: compilation failed, so that part of the step runs eagerly, and slower: {self.failure}")
            return eager
        if in_pieces is None or isinstance(error, BackendCompilerFailed | InductorError):
            raise self.error(f"train.compile=true, but compilation failed: {self.failure}") from error
        self.log(f"Warning: a graph break. The layers are compiled in pieces, and recomputed whole: {self.failure}")
        return in_pieces

    def recompiled(self) -> str | None:
        """The reason, if a graph has been made or has failed since the last call."""
        before, self._seen = self._seen, (_all_graphs(), self.failure)
        guards = _take_failed_guards()
        if before[1] != self.failure:
            return self.failure
        return None if before == self._seen else brief(Exception("; ".join(guards) or "a new function"))

    def configured(self) -> AbstractContextManager[Any]:
        """To be around every pass. These are global settings, which a user's own process must get back."""
        stack = ExitStack()
        for patch in _patches():
            stack.enter_context(patch())
        return stack


def _mark_dynamic(arguments: Any) -> None:
    """With `dynamic=True`, head sizes would be symbols too, and every kernel would divide by them as it runs."""
    leaves = tree_leaves(arguments)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    tokens = tensors[0].shape[tensors[0].ndim > 2 and tensors[0].shape.index(1) + 1]
    for each in tensors:
        if tokens in each.shape:
            torch._dynamo.maybe_mark_dynamic(each, each.shape.index(tokens))
    every = [each for each in leaves if isinstance(each, Segments)]
    for blocks in [each.blocks for each in every if each.blocks]:
        every.append(blocks.segments)
        for each in (blocks.queries, blocks.outputs):
            torch._dynamo.maybe_mark_dynamic(each, 0)
    for segments in every:
        keys: Any = segments.keys
        keys = (segments.key_places, keys.cu_seqlens, keys.host_cu_seqlens) if keys else ()
        for each in (segments.cu_seqlens, segments.host_cu_seqlens, *keys):
            torch._dynamo.maybe_mark_dynamic(each, 0)


def _patches() -> list[Callable[[], Any]]:
    dynamo = {
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # transformers sets context variables in a layer
        "optimize_ddp": False,  # it would cut the graph at DDP's buckets, and a layer is small enough
        "specialize_float": True,  # a model's floats are constants
        "recompile_limit": 64,  # all kinds of layer share one function
    }
    # inductor decides on these by the number of tokens, so a micro-batch of another size would compile anew.
    inductor = {
        "triton.mix_order_reduction": False,  # a fusion in a norm's backward
        "shape_padding": False,  # of a matmul with an odd width, such as a router's
    }
    return [
        functools.partial(torch._dynamo.config.patch, dynamo),
        functools.partial(torch.compiler.config.patch, dynamic_sources=r".*\.longest"),  # type: ignore[attr-defined]
        # So that a failure shows in the forward pass, where there is a way back.
        functools.partial(torch._functorch.config.patch, force_non_lazy_backward_lowering=True),
        functools.partial(torch._inductor.config.patch, inductor),
        # Sizes that happen to be equal in the first batch would have to be equal in all.
        functools.partial(torch.fx.experimental._config.patch, use_duck_shape=False),  # type: ignore[attr-defined]
    ]


def _take_failed_guards() -> list[str]:
    """The guards that have failed since the last call, with the newest graph's first.

    A recompile notes one for every graph that the function has. An old graph's has usually been failing all along,
    and the newest one's is what has changed.
    """
    by_graph: dict[tuple[int, ...], str] = {}
    for failure in itertools.chain.from_iterable(guard_failures.values()):
        compile_id, _, guard = str(failure).partition(": ")  # such as "0/2", the function's third graph
        by_graph[tuple(map(int, re.findall(r"\d+", compile_id)))] = re.split(r"\s+#|\n", guard)[0]
    guard_failures.clear()
    return list(dict.fromkeys(by_graph[graph] for graph in sorted(by_graph, reverse=True)))


def _all_graphs() -> int:
    return counters["stats"]["unique_graphs"]
