"""The ranks' nodes and the network between them: its speed, and what each node should do only once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from packing.core.errors import PackingError, brief
from packing.engine.settings import StepSettings
from packing.training.context import COLLECTIVE_TIMEOUT

_REDUCED_BYTES = {"cuda": 512 << 20, "cpu": 16 << 20}
_REDUCTIONS = 5
_USUAL_MFU = 0.4


def from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def host_group() -> Any:
    """For collectives on the CPU, which may run beside those of training."""
    try:
        return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    except RuntimeError as error:
        raise PackingError(
            f"The workers cannot connect over gloo, which checkpoints need: {brief(error)}. Set GLOO_SOCKET_IFNAME on "
            "every node to the interface between them, and allow all TCP ports there."
        ) from error


@contextmanager
def first_on_each_node(nodes: list[str]) -> Iterator[None]:
    """The others follow, and find what it has downloaded. `nodes` has each rank's."""
    leads = nodes.index(nodes[dist.get_rank()]) == dist.get_rank()
    if not leads:
        from_all_ranks(None)
    yield
    if leads:
        from_all_ranks(None)


def bus_bandwidth(device: torch.device, group: Any = None) -> float | None:
    """As NCCL's tests count it: the bytes that each rank sends in a ring all-reduce, over the time."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return None
    values, times = torch.zeros(_REDUCED_BYTES[device.type] // 4, device=device), []
    for _ in range(_REDUCTIONS):
        began = time.perf_counter()
        dist.all_reduce(values, group=group)
        values[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return values.nbytes * 2 * (ranks - 1) / ranks / min(times)


def describe_network(
    model: Any, settings: StepSettings, nodes: list[str], bandwidth: float, token_s: float | None
) -> list[str]:
    """`token_s` is the time for one token at a device's peak, if that is known."""
    lines = [f"Network: an all-reduce over the {len(set(nodes))} nodes moves {bandwidth / 1e9:.3g} GB/s."]
    if token_s is None:
        return lines
    weights, trained = (sum(e.numel() for e in model.parameters() if e.requires_grad or every) for every in (1, 0))
    per_node, tokens = nodes.count(nodes[0]), settings.packs_per_rank(len(nodes)) * settings.seq_len
    across = settings.sharded and (settings.shard_group or len(nodes)) > per_node
    # Weights are gathered twice, in 2 bytes. Gradients have 4, and an all-reduce sends them twice.
    sent = -(-tokens // settings.micro_batch_tokens) * 4 * (weights + trained) if across else 8 * trained
    sending, computing = sent / bandwidth, tokens / settings.sequence_parallel * token_s / _USUAL_MFU
    if sending > computing:
        advice = f"train.shard_group={per_node} keeps FSDP's gathering within a node"
        lines.append(
            f"Warning: the network will dominate the step: about {sending:.3g} s, beside {computing:.3g} s of "
            f"computing (modelled). Check that NCCL uses the fast interfaces. {advice}"
            f"{', if the weights fit there' if across else ' already, or has none to do'}; "
            "a higher train.packs_per_step makes fewer exchanges of gradients."
        )
    return lines
