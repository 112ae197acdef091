"""Making one CPU process pass for the first of many GPUs."""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from packing.compat import torch_tracing
from packing.compat.lookup import replaced_attribute
from packing.engine.distributed import expert_exchange
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.layers.offload import HostPages
from packing.engine.settings import EngineSettings
from packing.model.heads.base import CHUNK_LOGITS
from packing.planner.timeline import Kernel
from packing.planner.tracing.meter import Meter

DEVICE = torch.device("cpu")  # fake "cuda" tensors do not get through a backward pass
_ANY_SUM = 4.0  # what the engine reads for its loss and its gradient norm


def fake_layout(settings: EngineSettings, ranks: int) -> ParallelLayout:
    """Return the first rank's layout in a fake process group, which replaces any other group."""
    if not dist.is_initialized() or dist.get_backend() != "fake" or dist.get_world_size() != ranks:
        if dist.is_initialized():
            dist.destroy_process_group()
        _cached_layout.cache_clear()
        torch_tracing.init_fake_process_group(ranks)
    mesh_settings = EngineSettings(
        seq_len=0,
        sharding=settings.sharding,
        shard_group=settings.shard_group,
        sequence_parallel=settings.sequence_parallel,
        expert_parallel=settings.expert_parallel,
    )
    return _cached_layout(mesh_settings)


@functools.cache  # a compiled graph names its process groups, so they must be the same in the next trace
def _cached_layout(settings: EngineSettings) -> ParallelLayout:
    return ParallelLayout.of(settings, DEVICE)


@contextmanager
def behaving_as_a_gpu(meter: Meter, settings: EngineSettings) -> Iterator[None]:
    """Take the code paths that a GPU takes, and make up the few values that a step reads back from it."""

    def read_sizes(counts: Tensor, top_k_index: Tensor, held: int, group: str) -> tuple[list[int], Tensor]:
        """Make up how many tokens an expert-parallel layer exchanges."""
        _, top_k_index = expert_exchange.read_exchange_sizes(counts, top_k_index, held, group)
        tokens, top_k = top_k_index.shape
        return expert_exchange.even_sizes(tokens, top_k, held, ranks=len(counts)), top_k_index

    def tolist(tensor: Tensor) -> Any:
        """Make up the step's sums."""
        meter.record(Kernel("wait"))
        return np.full(tensor.shape, _ANY_SUM if tensor.is_floating_point() else 0).tolist()

    def bincount(tensor: Tensor, minlength: int) -> Tensor:
        """Make up a router loss's counts. The real size depends on the values."""
        meter.record(Kernel("wait"))
        return tensor.new_zeros(minlength)

    def read(host: HostPages, _pages: list[Tensor], tensor: Tensor) -> None:
        """Only note the copy, since the meter would take the host's pages for the GPU's memory."""
        meter.record(Kernel("offload", bytes=tensor.nbytes, launches=math.ceil(tensor.nbytes / host.page_bytes)))

    def write(host: HostPages, tensor: Tensor) -> list[Tensor]:
        read(host, [], tensor)
        return host.free[:1]

    meter.costs.counts_attention_workspace = settings.offload
    with ExitStack() as stack:
        stack.enter_context(replaced_attribute(HostPages, "write", write))
        stack.enter_context(replaced_attribute(HostPages, "read", read))
        stack.callback(CHUNK_LOGITS.update, cpu=CHUNK_LOGITS["cpu"])
        CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["cuda"]
        stack.enter_context(torch_tracing.FAKE_TOLIST.replaced_by(tolist))
        stack.enter_context(torch_tracing.hiding_mesh_bookkeeping())
        stack.enter_context(replaced_attribute(torch, "bincount", bincount))
        if settings.expert_parallel > 1 and not settings.compile:
            stack.enter_context(replaced_attribute(expert_exchange, "read_sizes", read_sizes))
        yield
