"""The kernels and allocations of a traced step, and how activation checkpointing would change them."""

import collections
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from packing.engine.distributed.expert_exchange import OUTWARD_EXCHANGES
from packing.engine.settings import EngineSettings

Phase = Literal["forward", "backward", "root", "tower", "optimizer"]  # "root" is all that lies outside the layers


@dataclass(frozen=True)
class Kernel:
    # "products" (matmuls), "attention", "shared_keys" (gathering and merging for attention over a prefix tree),
    # "other_kernels", "wait" (the host's), "join" (the GPU's, for a collective), "offload" (a copy to the host or
    # back), "host" (its work between launches), or a collective's name
    kind: str
    bytes: float = 0  # read and written; for a collective, the size of the whole tensor
    flops: float = 0
    itemsize: int = 2  # of its operands, which decides its rate
    output_bytes: float = 0  # what it takes to save its result
    order: int | None = None  # for a matmul that selective checkpointing may save: its place in the layer's code
    ranks: tuple[int, ...] = ()  # of a collective
    launches: int = 1
    compiled: bool = False  # a compiled graph launches it
    host_s: float = 0  # beyond the time of its launches
    workspace: float = 0  # the memory that it takes only while it runs
    awaits_join: bool = False  # for an all-to-all: whether other kernels run beside it, until the next "join"
    reads_sizes: bool = False  # whether it is a part of reading the sizes of the experts' exchange


@dataclass(eq=False)
class Span:
    """A stretch of a step: one layer's forward or backward pass, or what lies between. Memory is in bytes."""

    phase: Phase
    layer: int | None = None
    kernels: list[Kernel] = field(default_factory=list)
    growth: float = 0  # of memory, from the span's start to its end
    peak: float = 0  # above the memory at its start

    # Only for a layer's forward pass.
    layer_kernels: list[Kernel] = field(default_factory=list)  # `kernels` without FSDP's
    activations: float = 0  # what those save for backward
    input_bytes: float = 0
    checkpoint: Literal["whole", "selective"] | None = None

    def savable_matmuls(self) -> list[Kernel]:
        """Return the matmuls that `EngineSettings.kept_products` numbers, in their order."""
        matmuls = [kernel for kernel in self.layer_kernels if kernel.order is not None]
        return sorted(matmuls, key=lambda kernel: kernel.order or 0)


@dataclass(frozen=True)
class Timeline:
    """One rank's whole step. Layers of one kind share their spans, and so do repeated micro-batches."""

    resident_bytes: float  # between steps
    micro_batches: list[list[Span]]
    optimizer: Span
    forward_passes: int = 0  # with no gradient, which come first: the reference's, and the objective's own

    def spans(self) -> list[Span]:
        """Return all spans in the order in which they run."""
        first_passes = [_forward_only(spans) for _ in range(self.forward_passes) for spans in self.micro_batches]
        return [*(span for spans in first_passes + self.micro_batches for span in spans), self.optimizer]

    def peak_memory(self) -> int:
        in_use = self.resident_bytes
        peak = in_use
        for span in self.spans():
            peak = max(peak, in_use + span.peak)
            in_use += span.growth
        return round(peak)

    def peak_beside_gradients(self) -> int:
        """Return the peak if the gradients' memory serves nothing else, even while there are no gradients.

        That holds under FSDP, which allocates them on a stream of its own. Only a step of one micro-batch differs from
        `peak_memory`, since a second one runs beside the gradients anyway.
        """
        if len(self.micro_batches) > 1:
            return self.peak_memory()
        (spans,) = self.micro_batches
        gradient_bytes = sum(span.growth for span in spans)
        before_gradients = spans[: [span.phase for span in spans].index("backward") + 1]
        start = Timeline(self.resident_bytes + gradient_bytes, [before_gradients], optimizer=Span("optimizer"))
        return max(self.peak_memory(), start.peak_memory())

    def savable_matmuls(self) -> list[Kernel]:
        """Return those of the commonest kind of layer."""
        forwards = collections.Counter(span for span in self.micro_batches[0] if span.phase == "forward")
        if not forwards:
            return []
        commonest, _ = forwards.most_common(1)[0]
        return commonest.savable_matmuls()

    def with_checkpointing(self, settings: EngineSettings) -> "Timeline":
        """Forecast the step under these settings, from a trace that recomputes nothing.

        That spares compiling each choice only to reject it.
        """
        if not settings.activation_checkpointing:
            return self
        checkpoint_layer = cache(_checkpoint_layer)  # layers that shared their spans still do

        @cache
        def checkpoint_micro_batch(spans: tuple[Span, ...]) -> list[Span]:
            forwards = [place for place, span in enumerate(spans) if span.phase == "forward"]
            backwards = [place for place, span in enumerate(spans) if span.phase == "backward"]
            changed = list(spans)
            for layer, (forward, backward) in enumerate(zip(forwards, reversed(backwards), strict=True)):
                is_whole = settings.activation_checkpointing is True or layer < settings.whole_layers
                saved_matmuls = None if is_whole else settings.kept_products or ()
                changed[forward], changed[backward] = checkpoint_layer(spans[forward], spans[backward], saved_matmuls)
            return recomputing_tower(changed)

        return replace(self, micro_batches=[checkpoint_micro_batch(tuple(spans)) for spans in self.micro_batches])


def recomputing_tower(spans: list[Span]) -> list[Span]:
    """Apply activation checkpointing to a micro-batch's vision tower, if it has one.

    The tower has the first span and the last. The first one's `activations` are what recomputation frees.
    """
    tower = spans[0]
    freed = tower.activations
    if tower.phase != "tower" or not freed:
        return spans
    kernels = [replace(kernel, flops=kernel.flops * 4 / 3) for kernel in tower.kernels]  # one more forward pass
    tower = replace(tower, kernels=kernels, growth=tower.growth - freed, peak=tower.peak - freed, activations=0)
    return [tower, *spans[1:-1], replace(spans[-1], growth=-tower.growth)]


def _checkpoint_layer(forward: Span, backward: Span, saved_matmuls: tuple[int, ...] | None) -> tuple[Span, Span]:
    """Change a layer's spans so that it saves its input, attention and these matmuls. None: only its input."""
    needed, outward_exchanges = _needed_in_backward(forward.layer_kernels)
    saved = [kernel for kernel in needed if kernel.reads_sizes]
    if saved_matmuls is not None:
        saved += outward_exchanges
        saved += [kernel for number, kernel in enumerate(forward.savable_matmuls()) if number in saved_matmuls]
        saved += [kernel for kernel in forward.layer_kernels if kernel.kind in ("attention", "shared_keys")]
    freed = max(0, forward.activations - forward.input_bytes - sum(kernel.output_bytes for kernel in saved))
    saved_ids = set(map(id, saved))  # two matmuls of one shape are equal
    # The backward graph recomputes them, so the forward graph's call is not repeated.
    recomputed = [kernel for kernel in needed if id(kernel) not in saved_ids and kernel.kind != "host"]
    return (
        replace(forward, growth=forward.growth - freed, checkpoint="whole" if saved_matmuls is None else "selective"),
        replace(
            backward, kernels=recomputed + backward.kernels, growth=backward.growth + freed, peak=backward.peak + freed
        ),
    )


def _needed_in_backward(kernels: list[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Return a layer's kernels up to its split experts' last matmul, and the all-to-alls that bring them their tokens.

    A layer with no split experts gives all of its kernels, and no all-to-all.
    """
    after_sizes = max((place for place, kernel in enumerate(kernels) if kernel.reads_sizes), default=len(kernels))
    exchanges = [place for place in range(after_sizes, len(kernels)) if kernels[place].awaits_join]
    if not exchanges:
        return kernels, []
    last_matmul = max(place for place in range(exchanges[-1]) if kernels[place].kind == "products")
    return kernels[:last_matmul], [kernels[place] for place in exchanges[:OUTWARD_EXCHANGES]]


def _forward_only(spans: list[Span]) -> list[Span]:
    """Return a micro-batch's pass without gradients. It saves nothing, and runs one in four of the head's matmuls."""
    first_backward = [span.phase for span in spans].index("backward")
    head_matmuls = [kernel for kernel in spans[first_backward - 1].kernels if kernel.kind == "products"]
    layers = [
        Span("forward", kernels=[kernel for kernel in span.kernels if kernel.kind != "offload"])
        for span in spans
        if span.phase in ("forward", "tower")
    ]
    return [*layers, Span("root", kernels=head_matmuls[: len(head_matmuls) // 4])]
