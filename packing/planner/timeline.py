"""From the kernels and allocations of a traced step to its peak memory and its time. Plain arithmetic."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from packing.engine.settings import EngineSettings
from packing.planner import gpus
from packing.planner.gpus import Gpu

PARTS = ("products", "attention", "other_kernels", "communication", "host")


@dataclass(frozen=True)
class Kernel:
    kind: str  # "products", "attention", "other_kernels", "wait", or a collective's name
    bytes: float = 0  # read and written; for a collective, the size of the whole tensor
    flops: float = 0
    itemsize: int = 2  # of its operands, which decides its rate
    output: float = 0  # bytes that it takes to keep its result
    order: int | None = None  # for a product that selective recomputation numbers: its place in the layer's code
    ranks: tuple[int, ...] = ()  # a collective's
    launches: int = 1


@dataclass(eq=False)
class Span:
    """A stretch of a step: one layer's forward or backward, or what lies between."""

    phase: str  # "forward", "backward", "root", "tower" or "optimizer"
    layer: int | None = None
    kernels: list[Kernel] = field(default_factory=list)
    growth: float = 0  # of memory, from its start to its end
    peak: float = 0  # above its start
    # Of a forward: the layer's own kernels, without FSDP's, and the memory that they leave for backward.
    own_kernels: list[Kernel] = field(default_factory=list)
    activations: float = 0
    layer_input: float = 0


@dataclass(frozen=True)
class Estimate:
    peak_memory: int
    seconds: dict[str, float]  # by part, adding up to the step's time
    counts: dict[str, int]

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True)
class Timeline:
    """One rank's whole step. Layers of one kind share their spans, and so do repeated micro-batches."""

    resident: float  # bytes between steps
    micro_batches: list[list[Span]]
    optimizer: Span
    reference: bool = False  # a forward pass with the reference's weights comes first

    def estimate(self, gpu: Gpu, attention: float) -> Estimate:
        """`attention` is the share of the GPU's peak that the back end reaches."""
        first = [_forward_only(each) for each in self.micro_batches] if self.reference else []
        spans = [*(span for each in first + self.micro_batches for span in each), self.optimizer]
        level = peak = self.resident
        for span in spans:
            level, peak = level + span.growth, max(peak, level + span.peak)
        counts: collections.Counter[str] = collections.Counter(dict.fromkeys(("flops", "bytes", "launches"), 0))
        for span, times in collections.Counter(spans).items():
            for kernel in span.kernels:
                counts["host_waits"] += times * (kernel.kind == "wait")
                counts["launches"] += times * kernel.launches * (kernel.kind != "wait")
                counts["flops"] += round(times * kernel.flops)
                counts["collective_bytes" if kernel.ranks else "bytes"] += round(times * kernel.bytes)
        return Estimate(round(peak), _simulate(spans, gpu, attention), {"collective_bytes": 0, **counts})

    def products(self) -> list[Kernel]:
        """Those that a layer may keep, in their order, from the commonest kind of layer."""
        forwards = collections.Counter(each for each in self.micro_batches[0] if each.phase == "forward")
        return _numbered(forwards.most_common(1)[0][0]) if forwards else []

    def recomputing(self, settings: EngineSettings) -> "Timeline":
        """A forecast from a step that recomputes nothing. It spares compiling each choice only to reject it."""

        @cache
        def changed(forward: Span, backward: Span, whole: bool) -> tuple[Span, Span]:
            numbered = _numbered(forward)
            kept = [] if whole else [each for number, each in enumerate(numbered) if number in choice]
            kept += [] if whole else [each for each in forward.own_kernels if each.kind == "attention"]
            freed = max(0, forward.activations - forward.layer_input - sum(each.output for each in kept))
            again = [each for each in forward.own_kernels if not any(each is other for other in kept)]
            return replace(forward, growth=forward.growth - freed), replace(
                backward, kernels=again + backward.kernels, growth=backward.growth + freed, peak=backward.peak + freed
            )

        @cache
        def micro_batch(spans: tuple[Span, ...]) -> list[Span]:
            forwards, backwards = ([i for i, each in enumerate(spans) if each.phase == p] for p in _PASSES)
            changed_spans = list(spans)
            for depth, (a, b) in enumerate(zip(forwards, reversed(backwards), strict=True)):
                whole = settings.activation_checkpointing is True or depth < settings.whole_layers
                changed_spans[a], changed_spans[b] = changed(spans[a], spans[b], whole)
            return recomputing_tower(changed_spans)

        if not settings.activation_checkpointing:
            return self
        choice = settings.kept_products or ()
        return replace(self, micro_batches=[micro_batch(tuple(each)) for each in self.micro_batches])


_PASSES = ("forward", "backward")


def recomputing_tower(spans: list[Span]) -> list[Span]:
    """A pass with images begins and ends with a span of the tower. Its `activations` are what recomputation frees."""
    first, freed = spans[0], spans[0].activations
    if first.phase != "tower" or not freed:
        return spans
    kernels = [replace(each, flops=each.flops * 4 / 3) for each in first.kernels]
    first = replace(first, kernels=kernels, growth=first.growth - freed, peak=first.peak - freed, activations=0)
    return [first, *spans[1:-1], replace(spans[-1], growth=-first.growth)]


def _forward_only(spans: list[Span]) -> list[Span]:
    """It keeps nothing. Of the head's four products, it takes one."""
    at_head = spans[[each.phase for each in spans].index("backward") - 1]
    products = [each for each in at_head.kernels if each.kind == "products"]
    layers = [Span("forward", kernels=each.kernels) for each in spans if each.phase in ("forward", "tower")]
    return [*layers, Span("root", kernels=products[: len(products) // 4])]


def _numbered(forward: Span) -> list[Kernel]:
    return sorted((each for each in forward.own_kernels if each.order is not None), key=lambda each: each.order or 0)


@dataclass
class _Burst:
    """What the host launches without waiting."""

    host: float = 0
    link: float = 0  # collectives that run beside the kernels
    device: collections.Counter[str] = field(default_factory=collections.Counter)
    waits: bool = False


def _simulate(spans: Sequence[Span], gpu: Gpu, attention: float) -> dict[str, float]:
    """Three clocks. The GPU cannot be ahead of the host, and a collective has until the end of the next span."""
    bursts = {span: list(_bursts(span, gpu, attention)) for span in set(spans)}
    seconds = dict.fromkeys(PARTS, 0.0)
    host = device = link = 0.0

    def stall(part: str, until: float) -> float:
        seconds[part] += max(0, until - device)
        return max(device, until)

    for span in spans:
        due = link
        if span.phase == "optimizer":
            device = stall("communication", due)
        for burst in bursts[span]:
            host, link = host + burst.host, max(link, device) + burst.link if burst.link else link
            for part, each in burst.device.items():
                seconds[part], device = seconds[part] + each, device + each
            device = stall("host", host)
            host = device if burst.waits else host
        device = stall("communication", due)
    return seconds


def _bursts(span: Span, gpu: Gpu, attention: float) -> Iterator[_Burst]:
    burst = _Burst()
    for kernel in span.kernels:
        burst.host += gpus.LAUNCH_S * kernel.launches
        if kernel.kind == "wait":
            yield replace(burst, waits=True)
            burst = _Burst()
        elif not kernel.ranks:
            burst.device[kernel.kind] += _kernel_time(kernel, gpu, attention)  # type: ignore[assignment]
        elif kernel.kind == "all_to_all" or span.phase == "optimizer":  # the next kernel needs its result
            burst.device["communication"] += _collective_time(kernel, gpu)  # type: ignore[assignment]
        else:
            burst.link += _collective_time(kernel, gpu)
    yield burst


def _kernel_time(kernel: Kernel, gpu: Gpu, attention: float) -> float:
    peak = {1: 2 * gpu.peak, 2: gpu.peak}.get(kernel.itemsize, gpu.peak_float32)
    rate = peak * (attention if kernel.kind == "attention" else gpus.PRODUCTS)
    moving = kernel.bytes / (gpus.BANDWIDTH * gpu.bandwidth)
    return max(kernel.flops / rate, moving, gpus.SHORTEST_KERNEL_S * kernel.launches)


def _collective_time(kernel: Kernel, gpu: Gpu) -> float:
    """Rings leave a node through the network cards of all their ranks there. An all-to-all has only its own."""
    ranks, near = len(kernel.ranks), sum(rank < gpu.per_node for rank in kernel.ranks)
    sent = kernel.bytes * (ranks - 1) / ranks * (2 if kernel.kind == "all_reduce" else 1)
    leaving = kernel.bytes * (ranks - near) / ranks if kernel.kind == "all_to_all" else sent / near * (near < ranks)
    return gpus.SHORTEST_COLLECTIVE_S + max(sent / gpu.link, leaving / gpu.network) / gpus.BANDWIDTH
