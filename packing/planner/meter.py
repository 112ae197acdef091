"""Noting every kernel and every allocation of a step that runs on fake tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packing.engine.layers.selective import is_numbered
from packing.engine.layers.selective import matmul_shape
from packing.model.attention.custom_op import RUN_TWICE
from packing.planner.gpus import Gpu
from packing.planner.timeline import Kernel, Span

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "wait_tensor", "_wrap_tensor", "_record_function")
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_")  # the first argument is not read
_PICKS = ("embedding", "index_select", "gather", "index", "nll_loss_forward")  # nor is most of it
_COLLECTIVES = {
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
}


class Meter(TorchDispatchMode):
    def __init__(self, gpu: Gpu, backend: str) -> None:
        super().__init__()
        self.gpu, self.backend = gpu, backend
        # Of the micro-batch's segments, and of what each shares with one before it. Fake tensors cannot hold them.
        self.lengths = self.prefixes = np.zeros(0)
        self.spans = [Span("root")]
        self.level = self._start = 0.0  # bytes in use now, and at the start of the span
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it unwraps itself, and this is called again with the rank's shard
        output = operator(*args, **kwargs or {})
        if operator.namespace != "prim" and not operator.is_view:
            self.note(*self.kernels_of(operator, args, kwargs or {}, output))
            self.track(*_tensors(output))
        return output

    def begin(self, phase: str, layer: int | None = None) -> None:
        self.spans.append(Span(phase, layer))
        self._start = self.level

    def note(self, *kernels: Kernel) -> None:
        self.spans[-1].kernels += kernels

    def track(self, *tensors: Tensor) -> None:
        for each in tensors:
            self._resized(each.untyped_storage())

    @contextmanager
    def watching_storages(self) -> Iterator[None]:
        """FSDP frees and remakes its gathered weights by resizing their storage, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def watched(storage: torch.UntypedStorage, size: int) -> Any:
            resize(storage, size)
            self._resized(storage)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", watched):
            yield

    def _resized(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, lambda: self._grow(-self._sizes.pop(key)))
        self._grow(size - self._sizes.get(key, 0))
        self._sizes[key] = size

    def _grow(self, size: int) -> None:
        self.level += size
        span = self.spans[-1]
        span.growth = self.level - self._start
        span.peak = max(span.peak, span.growth)

    def kernels_of(self, operator: Any, args: Any, kwargs: Any, output: Any) -> list[Kernel]:
        """What one operator launches on a GPU."""
        name, inputs, outputs = operator._opname, _tensors((args, kwargs)), _tensors(output)
        if name.startswith(_NO_KERNEL) or not inputs + outputs:
            return []
        if name == "_local_scalar_dense":
            return [Kernel("wait")]
        if "c10d" in operator.namespace:
            kind, ranks = next(kind for part, kind in _COLLECTIVES.items() if part in name), _ranks(args)
            return [Kernel(kind, max(map(_size, inputs + outputs)), ranks=ranks)] if len(ranks) > 1 else []
        moved = _moved(name, args, inputs, outputs)
        if operator.namespace == "packing":
            return [self._attention(name, args, moved, sum(map(_size, outputs)))]
        if name in ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm") or "grouped_mm" in name:
            return self._product(operator, args, moved, outputs[0])
        return [Kernel("other_kernels", moved)]

    def _product(self, operator: Any, args: Any, moved: int, output: Tensor) -> list[Kernel]:
        name, shape = operator._opname, matmul_shape(operator, args)
        left, right = args[1:3] if name in ("addmm", "baddbmm") else args[:2]
        flops = 2 * left.numel() * right.shape[-1] * (2 if name.endswith("backward") else 1)
        order = 0 if shape and is_numbered(*shape) else None
        kernel = Kernel("products", moved, flops, left.itemsize, _size(output), order)
        if "grouped_mm" in name and (self.gpu.capability[0] not in (9, 10) or left.itemsize != 2):
            groups = len(args[2] if len(args) > 2 and args[2] is not None else right)
            return [Kernel("wait"), replace(kernel, launches=groups)]  # there, torch loops over the experts
        return [kernel]

    def _attention(self, name: str, args: Any, moved: int, output: int) -> Kernel:
        """Two products for each pair of a query and a key that it sees, and five in backward."""
        backward, window = name.endswith("backward"), args[-3]
        query = args[3 * backward]
        pairs = _pairs(self.lengths, window) - _pairs(self.prefixes, window)
        products = 5 + 2 * (self.backend in RUN_TWICE) if backward else 2
        launches = (3 if backward else 1) * (len(self.lengths) if self.backend == "sdpa" else 1)
        flops = 2 * products * pairs * query.shape[1] * query.shape[2]
        return Kernel("attention", moved, flops, query.itemsize, output, launches=launches)


def _pairs(lengths: np.ndarray, window: int | None) -> float:
    seen = np.minimum(lengths.astype(float), window or np.inf)
    return float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())


def _moved(name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        touched = _tensors(args[1:]) + (outputs or _tensors(args[0]))
    elif name in _PICKS:
        touched = inputs[1:] + 2 * outputs
    elif name == "scatter_":
        touched = 2 * inputs[1:]
    elif name == "_fused_adamw_":  # it writes the weights and both moments
        touched = inputs + _tensors([args[0], args[2], args[3]])
    elif name.startswith("_foreach") and name.endswith("_"):
        touched = inputs + _tensors(args[0])
    else:  # a tensor given as `out` is among the inputs too
        touched = inputs + [each for each in outputs if name.endswith("_") or not any(each is x for x in inputs)]
    return sum(map(_size, touched))


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _size(tensor: Tensor) -> int:
    """An expanded tensor is read only once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return int(np.prod(sizes)) * tensor.itemsize


def _ranks(args: Any) -> tuple[int, ...]:
    group = next(each for each in args if isinstance(each, str | torch.ScriptObject | dist.ProcessGroup))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return tuple(dist.get_process_group_ranks(group))
