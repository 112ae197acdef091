"""Cutting a step of the small model into spans, and repeating those to the whole model's depth."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from packing.core.prefixes import PrefixTree
from packing.core.tokens import Packs
from packing.engine.engine import Engine
from packing.engine.settings import EngineSettings
from packing.model.structure import layer_list
from packing.objectives.base import Objective
from packing.planner.host import FSDP_PASS_S, FSDP_WEIGHT_S, MICRO_BATCH_S, host_work
from packing.planner.timeline import Phase, Span
from packing.planner.tracing.meter import Meter
from packing.planner.tracing.small_model import StandIns
from packing.stream.batching.steps import RankStep


def record_step(
    engine: Engine, objective: Objective, meter: Meter, micro_batches: Sequence[Packs]
) -> tuple[list[list[Span]], Span]:
    """Run one step. Return the spans of each micro-batch, and the optimizer's span."""
    first_spans: list[int] = []  # of each micro-batch that has begun, and at last of the optimizer

    def begin_next() -> None:
        number = len(first_spans)
        first_spans.append(len(meter.spans))
        if number < len(micro_batches):
            _set_attention_lengths(meter, micro_batches[number], engine.sharing)
            meter.begin_span("root")
            meter.record(host_work(MICRO_BATCH_S))
        else:
            meter.begin_span("optimizer")

    for index, layer in enumerate(layer_list(engine.model)):
        if next(layer.parameters(), None) is not None:  # a skipped layer has no weights
            _give_own_spans(meter, layer, index, engine.settings)
    engine.heartbeat = begin_next  # it is called after each micro-batch
    begin_next()
    with meter.watching_resizes(), meter.recording():
        engine.forward_backward(RankStep.made_up(micro_batches), objective)
        engine.optim_step(0.0)
    return [meter.spans[start:end] for start, end in itertools.pairwise(first_spans)], meter.spans[-1]


def at_full_depth(spans: list[Span], stand_ins: StandIns) -> list[Span]:
    """Give every layer the spans of its stand-in, in one micro-batch.

    What lies between two layers' forward passes, such as the freeing of an input, goes with the first of them.
    """
    forwards = {span.layer: spans[place : place + 2] for place, span in enumerate(spans) if span.phase == "forward"}
    backwards = {span.layer: span for span in spans if span.phase == "backward"}
    assert len(spans) == 1 + 3 * len(forwards), "each layer should have one forward and one backward pass"
    return [
        spans[0],
        *(span for layer in stand_ins for span in forwards[layer]),
        *(backwards[layer] for layer in reversed(stand_ins)),
    ]


def _set_attention_lengths(meter: Meter, packs: Packs, sharing: bool) -> None:
    meter.costs.sharing = sharing
    if sharing:
        tree = PrefixTree.of(packs.ids, packs.lengths)
        meter.costs.segment_lengths = tree.key_lengths
        meter.costs.shared_prefixes = tree.key_lengths - tree.lengths
    else:
        meter.costs.segment_lengths = packs.lengths


def _give_own_spans(meter: Meter, layer: nn.Module, index: int, settings: EngineSettings) -> None:
    """Begin a span at the layer's forward pass and at its backward pass. Each takes in FSDP's hooks."""
    forward = layer.forward
    fsdp_hooks = []
    if isinstance(layer, FSDPModule):
        fsdp_hooks.append(host_work(FSDP_PASS_S + FSDP_WEIGHT_S * len(list(layer.parameters()))))

    def begin_pass(phase: Phase) -> None:
        meter.begin_span(phase, index)
        meter.record(*fsdp_hooks)

    def measured_forward(*args: Any, **kwargs: Any) -> Any:
        span = meter.spans[-1]
        bytes_before = meter.bytes_in_use
        kernels_before = len(span.kernels)
        output = forward(*args, **kwargs)
        hidden = output[0] if isinstance(output, tuple) else output
        span.layer_kernels = span.kernels[kernels_before:]
        span.activations = meter.bytes_in_use - bytes_before
        span.input_bytes = hidden.nbytes
        if settings.activation_checkpointing:
            is_whole = settings.activation_checkpointing is True or index < settings.whole_layers
            span.checkpoint = "whole" if is_whole else "selective"
        input_storage = weakref.ref((args[0] if args else hidden).untyped_storage())

        def begin_backward(_gradient: Tensor) -> None:
            if input_storage() is None:  # it has been freed, but recomputation would have had to keep it
                span.activations -= span.input_bytes
            begin_pass("backward")

        hidden.register_hook(begin_backward)
        return output

    layer.forward = measured_forward
    layer.register_forward_pre_hook(lambda *_: begin_pass("forward"), prepend=True)
    layer.register_forward_hook(lambda *_: meter.begin_span("root"))
