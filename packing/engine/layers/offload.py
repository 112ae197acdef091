"""Offloading: between its forward and its backward pass, a layer's input waits in host memory.

The copies run on a stream of their own, beside the layer's kernels. Streams wait for each other, and the host for
neither. Three rules make that safe:

- Only the copy stream touches the host's pages, so a page can be used again as soon as its last copy is queued.
- Before a copy, the copy stream waits for the main one, which may still be writing or using that GPU memory.
- A GPU tensor stays referenced until the main stream has waited for its copy. `record_stream` would do too, but the
  allocator would then hold a tensor for every layer that the host is ahead of the GPU.

On a CPU the same code runs, with streams that do nothing.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packing.core.errors import PackingError
from packing.engine.settings import EngineSettings
from packing.model.structure import layers_of

_LEAST_PAGES_PER_INPUT = 32  # only an input's last page is partly empty


@dataclass(frozen=True)
class OffloadSize:
    """The host memory that one rank's offloading takes."""

    layers: int
    input_bytes: int  # of one layer, in the largest pass

    @classmethod
    def of(cls, model: Any, settings: EngineSettings, dtype: torch.dtype) -> "OffloadSize":
        """The model may have no weights. `dtype` is the compute precision."""
        # Under autocast, the hidden states stay in the precision of the embedding's weight: see `set_precision`.
        is_cast = settings.sharded or hasattr(model, "peft_config")
        itemsize = dtype.itemsize if is_cast else torch.float32.itemsize
        width = model.config.get_text_config().hidden_size
        layers = len(layers_of(model)) if settings.trains else 0
        return cls(layers, settings.most_rank_tokens * width * itemsize)

    @property
    def page_bytes(self) -> int:
        """A power of two, since torch rounds every pinned allocation up to one."""
        return 1 << (max(self.input_bytes // _LEAST_PAGES_PER_INPUT, 1).bit_length() - 1)

    @property
    def pages(self) -> int:
        return self.layers * math.ceil(self.input_bytes / self.page_bytes)

    @property
    def total_bytes(self) -> int:
        return self.pages * self.page_bytes


class HostPages:
    """Host memory in pages of one size, which serve tensors of any size and are never given back."""

    def __init__(self, size: OffloadSize, pinned: bool) -> None:
        """Allocate all that `size` needs now, since pinning is slow and makes the host wait for the GPU."""
        self.page_bytes = size.page_bytes
        self.total_bytes = size.total_bytes
        self.pinned = pinned
        self.free = [self._new_page() for _ in range(size.pages)]

    def write(self, tensor: Tensor) -> list[Tensor]:
        """Queue the copy of a contiguous tensor to free pages, and return those."""
        pages = []
        for part in self._parts_of(tensor):
            page = self.free.pop() if self.free else self._new_page()  # a few models pad or widen their hidden states
            page[: len(part)].copy_(part, non_blocking=True)
            pages.append(page)
        return pages

    def read(self, pages: list[Tensor], tensor: Tensor) -> None:
        """Queue the copy of what `write` has put in these pages to a contiguous tensor."""
        for page, part in zip(pages, self._parts_of(tensor), strict=True):
            part.copy_(page[: len(part)], non_blocking=True)

    def release(self, pages: list[Tensor]) -> None:
        """Make these pages free, and empty their list."""
        self.free += pages
        pages.clear()

    def _parts_of(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.detach().view(-1).view(torch.uint8).split(self.page_bytes)

    def _new_page(self) -> Tensor:
        with suppress(RuntimeError):  # CUDA words it as a lack of GPU memory, so it must not be the next error's cause
            return torch.empty(self.page_bytes, dtype=torch.uint8, device="cpu", pin_memory=self.pinned)
        raise PackingError(
            f"train.offload could not pin {self.total_bytes / 1e9:.3g} GB of host memory. The system may allow less "
            "than is free, as WSL does. Lower data.seq_len, or raise train.sequence_parallel."
        )


@dataclass(eq=False)
class _SavedInput:
    pages: list[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    earlier: "weakref.ref[_SavedInput] | None"  # what was saved before it, which backward needs after it


class Offloader:
    """Moves the inputs of one model's layers to the host and back."""

    def __init__(self, size: OffloadSize, device: torch.device) -> None:
        self.device = device
        self.host = HostPages(size, pinned=device.type == "cuda")
        self._streams: Any = torch.get_device_module(device)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self._latest: weakref.ref[_SavedInput] | None = None
        self._in_flight: Tensor | None = None  # the GPU's side of the last copy, until the main stream has waited
        self._fetched: weakref.ref[_SavedInput] | None = None  # whose tensor that is, if it is on its way back

    @contextmanager
    def saving_to_host(self) -> Iterator[None]:
        """Offload what autograd saves in this block. Around a checkpoint, that is its contiguous tensor arguments."""
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._finish_copy()  # the layer's kernels are queued before this wait, so they run beside the copy

    def _pack(self, tensor: Tensor) -> Tensor | _SavedInput:
        if not tensor.numel():  # older versions of torch's checkpoint save an empty tensor too
            return tensor
        with self._copying(tensor):
            pages = self.host.write(tensor)
        saved = _SavedInput(pages, tensor.shape, tensor.dtype, earlier=self._latest)
        weakref.finalize(saved, self.host.release, pages)  # in case no backward pass comes
        self._latest = weakref.ref(saved)
        return saved

    def _unpack(self, saved: Tensor | _SavedInput) -> Tensor:
        """Return a layer's input, and begin to fetch that of the layer before it."""
        if isinstance(saved, Tensor):
            return saved
        if self._fetched is None or self._fetched() is not saved:
            self._fetch(saved)
        tensor = self._finish_copy()
        assert tensor is not None
        self.host.release(saved.pages)
        earlier = saved.earlier() if saved.earlier else None
        if earlier and earlier.pages:
            self._fetch(earlier)
        return tensor

    def _fetch(self, saved: _SavedInput) -> None:
        tensor = torch.empty(saved.shape, dtype=saved.dtype, device=self.device)  # from the main stream's memory
        with self._copying(tensor):
            self.host.read(saved.pages, tensor)
        self._fetched = weakref.ref(saved)

    @contextmanager
    def _copying(self, tensor: Tensor) -> Iterator[None]:
        """Run a block on the copy stream, after all that the main stream has queued. It reads or writes `tensor`."""
        self._finish_copy()
        self._in_flight = tensor
        self._copy_stream.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._copy_stream):
            yield

    def _finish_copy(self) -> Tensor | None:
        """Make the main stream wait for the last copy, and return its tensor. None if there is no such copy."""
        tensor = self._in_flight
        if tensor is not None:
            self._streams.current_stream(self.device).wait_stream(self._copy_stream)
        self._in_flight = None
        self._fetched = None
        return tensor
