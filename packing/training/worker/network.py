"""The ranks' nodes and the network between them: its speed, and what each node should do only once."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from packing.core.errors import PackingError, brief
from packing.engine.settings import EngineSettings
from packing.model.agreement import gather_from_ranks, own_rank
from packing.training.worker.context import COLLECTIVE_TIMEOUT

_REDUCED_BYTES = {"cuda": 512 << 20, "cpu": 16 << 20}
_REDUCTIONS = 5
_USUAL_MFU = 0.4


def host_group() -> Any:
    """Make a process group for collectives on the CPU, which may run beside those of training."""
    try:
        return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    except RuntimeError as error:
        raise PackingError(
            f"The workers cannot connect over gloo, which checkpoints need: {brief(error)}. Set GLOO_SOCKET_IFNAME on "
            "every node to the interface between them, and allow all TCP ports there."
        ) from error


@contextmanager
def first_on_each_node(nodes: list[str]) -> Iterator[None]:
    """Let each node's first rank run the block before the others, who then find what it has downloaded.

    `nodes` has each rank's node.
    """
    rank = own_rank()
    goes_first = nodes.index(nodes[rank]) == rank
    if not goes_first:
        gather_from_ranks(None)  # as a barrier
    yield
    if goes_first:
        gather_from_ranks(None)


def bus_bandwidth(device: torch.device, group: Any = None) -> float | None:
    """Measure bytes a second as NCCL's tests count them: those that each rank sends in a ring all-reduce."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return None
    values = torch.zeros(_REDUCED_BYTES[device.type] // 4, device=device)
    times = []
    for _ in range(_REDUCTIONS):
        began = time.perf_counter()
        dist.all_reduce(values, group=group)
        values[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return values.nbytes * 2 * (ranks - 1) / ranks / min(times)


def describe_network(
    model: Any, settings: EngineSettings, nodes: list[str], bandwidth: float, token_s: float | None
) -> list[str]:
    """Return lines for the user, with a warning if the network is the bottleneck.

    `token_s` is the time for one token at a device's peak, if that is known.
    """
    lines = [f"Network: an all-reduce over the {len(set(nodes))} nodes moves {bandwidth / 1e9:.3g} GB/s."]
    if token_s is None:
        return lines
    all_weights = sum(weight.numel() for weight in model.parameters())
    trained_weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    ranks_per_node = nodes.count(nodes[0])
    rank_tokens = settings.packs_per_rank(len(nodes)) * settings.seq_len
    shards_across_nodes = settings.sharded and (settings.shard_group or len(nodes)) > ranks_per_node
    if shards_across_nodes:
        # In each micro-batch, the weights are gathered twice at 2 bytes, and the gradients scattered once at 4.
        sent_bytes = math.ceil(rank_tokens / settings.micro_batch_tokens) * 4 * (all_weights + trained_weights)
    else:
        sent_bytes = 8 * trained_weights  # an all-reduce sends the gradients twice
    sending_s = sent_bytes / bandwidth
    computing_s = rank_tokens / settings.sequence_parallel * token_s / _USUAL_MFU
    if sending_s <= computing_s:
        return lines

    warning = (
        f"Warning: the network will dominate the step: about {sending_s:.3g} s, beside {computing_s:.3g} s of "
        "computing (modelled). Check that NCCL uses the fast interfaces. "
    )
    if shards_across_nodes:
        warning += (
            f"train.shard_group={ranks_per_node} keeps FSDP's gathering within a node, if the weights fit there. "
        )
    return [*lines, warning + "A higher train.packs_per_step makes fewer exchanges of gradients."]
