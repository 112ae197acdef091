"""How long a traced step takes at a GPU's rates. Plain arithmetic."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from packing.planner import gpus
from packing.planner.gpus import Gpu
from packing.planner.host import checkpoint_seconds, host_seconds
from packing.planner.timeline import Kernel, Span, Timeline

_PARTS = ("products", "attention", "shared_keys", "other_kernels", "communication", "offload", "host")
_HOST_BOUND_SHARE = 0.2
_COUNTS = ("collective_bytes", "flops", "bytes", "launches", "host_waits")


@dataclass(frozen=True)
class StepEstimate:
    """What one rank's step is modelled to take."""

    peak_memory: int
    seconds: dict[str, float]  # by part, adding up to the step's time
    host_s: float  # how long the host is busy. Most of that may hide behind the GPU's work.
    counts: dict[str, int]  # these depend on no rate
    shared_keys_memory: int  # the most that gathered keys take at once, which `peak_memory` includes

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def is_host_bound(self) -> bool:
        """Whether the GPU spends a large part of the step waiting for the host."""
        return self.seconds["host"] > _HOST_BOUND_SHARE * self.step_s


def estimate_step(timeline: Timeline, gpu: Gpu, attention_efficiency: float) -> StepEstimate:
    """`attention_efficiency` is the share of the GPU's peak that the attention back end reaches."""
    spans = timeline.spans()
    shared_keys = [kernel for span in set(spans) for kernel in span.kernels if kernel.kind == "shared_keys"]
    return StepEstimate(
        peak_memory=timeline.peak_memory(),
        seconds=_simulate(spans, gpu, attention_efficiency),
        host_s=_host_seconds(spans),
        counts=_count_work(spans),
        shared_keys_memory=round(max((kernel.workspace for kernel in shared_keys), default=0)),
    )


def _host_seconds(spans: Sequence[Span]) -> float:
    return sum(
        repeats * (checkpoint_seconds(span) + sum(map(host_seconds, span.kernels)))
        for span, repeats in collections.Counter(spans).items()
    )


def _count_work(spans: Sequence[Span]) -> dict[str, int]:
    counts = dict.fromkeys(_COUNTS, 0)
    for span, repeats in collections.Counter(spans).items():
        for kernel in span.kernels:
            if kernel.kind == "wait":
                counts["host_waits"] += repeats
            else:
                counts["launches"] += repeats * kernel.launches
            counts["flops"] += round(repeats * kernel.flops)
            counts["collective_bytes" if kernel.ranks else "bytes"] += round(repeats * kernel.bytes)
    return counts


@dataclass
class _Burst:
    """The kernels that the host launches in a row, with no wait for the GPU and no other work between."""

    host_s: float = 0
    link_s: float = 0  # of collectives that run beside the other kernels
    copy_s: float = 0  # of copies to the host and back, which do too
    device_s: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))  # by part
    ends_in_a_wait: bool = False
    exchange_s: float = 0  # of an all-to-all that starts at its end, and runs beside the next bursts
    ends_in_a_join: bool = False  # the GPU then waits for the earliest such all-to-all


def _simulate(spans: Sequence[Span], gpu: Gpu, attention_efficiency: float) -> dict[str, float]:
    """Advance three clocks, of the host, the GPU and its link, and return where the GPU's time went.

    The GPU cannot be ahead of the host, and a collective must finish by the end of the span after its own.
    """
    bursts = {span: list(_bursts(span, gpu, attention_efficiency)) for span in set(spans)}
    seconds = dict.fromkeys(_PARTS, 0.0)
    host_clock = 0.0
    device_clock = 0.0
    link_clock = 0.0
    exchange_ends: collections.deque[float] = collections.deque()

    def stall_device(part: str, until: float) -> None:
        nonlocal device_clock
        seconds[part] += max(0, until - device_clock)
        device_clock = max(device_clock, until)

    for span in spans:
        earlier_collectives_end = link_clock
        if span.phase == "optimizer":
            stall_device("communication", earlier_collectives_end)
        copies_end = device_clock + sum(burst.copy_s for burst in bursts[span])  # the next layer waits for them
        for burst in bursts[span]:
            host_clock += burst.host_s
            if burst.link_s:
                link_clock = max(link_clock, device_clock) + burst.link_s
            for part, duration in burst.device_s.items():
                seconds[part] += duration
                device_clock += duration
            stall_device("host", host_clock)
            if burst.ends_in_a_wait:
                host_clock = device_clock
            if burst.exchange_s:
                link_clock = max(link_clock, device_clock) + burst.exchange_s
                exchange_ends.append(link_clock)
            if burst.ends_in_a_join and exchange_ends:
                stall_device("communication", exchange_ends.popleft())
        stall_device("offload", copies_end)
        stall_device("communication", earlier_collectives_end)
    return seconds


def _bursts(span: Span, gpu: Gpu, attention_efficiency: float) -> Iterator[_Burst]:
    burst = _Burst(host_s=checkpoint_seconds(span))
    for kernel in span.kernels:
        burst.host_s += host_seconds(kernel)
        if kernel.kind in ("wait", "host"):
            burst.ends_in_a_wait = kernel.kind == "wait"
            yield burst
            burst = _Burst()
        elif kernel.kind == "offload":
            burst.copy_s += kernel.bytes / (gpus.BANDWIDTH_EFFICIENCY * gpu.host_link)
        elif kernel.kind == "join" or kernel.awaits_join:
            burst.ends_in_a_join = kernel.kind == "join"
            burst.exchange_s = _collective_seconds(kernel, gpu) if kernel.awaits_join else 0
            yield burst
            burst = _Burst()
        elif not kernel.ranks:
            burst.device_s[kernel.kind] += _kernel_seconds(kernel, gpu, attention_efficiency)
        elif kernel.kind == "all_to_all" or span.phase == "optimizer":  # the next kernel needs its result
            burst.device_s["communication"] += _collective_seconds(kernel, gpu)
        else:
            burst.link_s += _collective_seconds(kernel, gpu)
    yield burst


def _kernel_seconds(kernel: Kernel, gpu: Gpu, attention_efficiency: float) -> float:
    peak = {1: 2 * gpu.peak, 2: gpu.peak}.get(kernel.itemsize, gpu.peak_float32)
    efficiency = attention_efficiency if kernel.kind == "attention" else gpus.MATMUL_EFFICIENCY
    computing = kernel.flops / (peak * efficiency)
    moving = kernel.bytes / (gpus.BANDWIDTH_EFFICIENCY * gpu.bandwidth)
    return max(computing, moving, gpus.SHORTEST_KERNEL_S * kernel.launches)


def _collective_seconds(kernel: Kernel, gpu: Gpu) -> float:
    """Time a collective by the slower of the link within a node and the network between nodes."""
    ranks = len(kernel.ranks)
    ranks_in_node = sum(rank < gpu.per_node for rank in kernel.ranks)
    sent = kernel.bytes * (ranks - 1) / ranks
    if kernel.kind == "all_reduce":
        sent *= 2
    if kernel.kind == "all_to_all":  # each rank has only its own network card
        sent_over_network = kernel.bytes * (ranks - ranks_in_node) / ranks
    elif ranks_in_node < ranks:  # a ring leaves the node through the cards of all its ranks there
        sent_over_network = sent / ranks_in_node
    else:
        sent_over_network = 0
    at_full_rate = max(sent / gpu.link, sent_over_network / gpu.network)
    return gpus.SHORTEST_COLLECTIVE_S + at_full_rate / gpus.BANDWIDTH_EFFICIENCY
