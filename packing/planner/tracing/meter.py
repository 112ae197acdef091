"""Recording every kernel and every allocation of a step that runs on fake tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from packing.compat import torch_tracing
from packing.compat.lookup import replaced_attribute
from packing.planner.gpus import Gpu
from packing.planner.timeline import Kernel, Phase, Span
from packing.planner.tracing.operators import OperatorCosts, tensors_in


class Meter:
    """Adds kernels and changes of memory to its last span."""

    def __init__(self, gpu: Gpu, backend: str) -> None:
        """`backend` is the name of the attention back end."""
        self.costs = OperatorCosts(gpu, backend)
        self.spans = [Span("root")]
        self.bytes_in_use = 0.0
        self._bytes_at_span_start = 0.0
        self._storage_sizes: dict[int, int] = {}

    @staticmethod
    def active() -> "Meter | None":
        """Return the meter that is recording, if any."""
        return next((observer for observer in torch_tracing.active_observers() if isinstance(observer, Meter)), None)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record every operator."""
        with torch_tracing.observing_operators(self):
            yield

    @contextmanager
    def watching_resizes(self) -> Iterator[None]:
        """Record resized storages too. That is how FSDP frees and remakes gathered weights, and it is no operator."""
        resize = torch.UntypedStorage.resize_

        def resize_and_track(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            resize(storage, size)
            self._track_storage(storage)
            return storage

        with replaced_attribute(torch.UntypedStorage, "resize_", resize_and_track):
            yield

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Record an operator that has just run."""
        if operator.namespace != "prim" and not operator.is_view:
            self.track(*tensors_in(output))
            self.record(*self.costs.kernels_of(operator, args, kwargs, output))

    def begin_span(self, phase: Phase, layer: int | None = None) -> None:
        self.spans.append(Span(phase, layer))
        self._bytes_at_span_start = self.bytes_in_use

    def record(self, *kernels: Kernel) -> None:
        """Add kernels whose outputs are tracked already."""
        span = self.spans[-1]
        span.kernels += kernels
        for kernel in kernels:
            span.peak = max(span.peak, span.growth + kernel.workspace)

    def track(self, *tensors: Tensor) -> None:
        """Count these tensors' memory until it is freed."""
        for tensor in tensors:
            self._track_storage(tensor.untyped_storage())

    def _track_storage(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()
        if key not in self._storage_sizes:
            weakref.finalize(storage, lambda: self._grow(-self._storage_sizes.pop(key)))
        self._grow(size - self._storage_sizes.get(key, 0))
        self._storage_sizes[key] = size

    def _grow(self, size: int) -> None:
        self.bytes_in_use += size
        span = self.spans[-1]
        span.growth = self.bytes_in_use - self._bytes_at_span_start
        span.peak = max(span.peak, span.growth)
