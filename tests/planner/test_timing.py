"""The time of made-up steps, against arithmetic."""

import pytest

from packing.planner.gpus import GPUS
from packing.planner.timeline import Kernel, Span, Timeline
from packing.planner.timing import estimate_step

H100 = GPUS["H100"]


def seconds_of(*kernels, layers=1):
    timeline = Timeline(0, [[Span("forward", kernels=list(kernels))] * layers], Span("optimizer"))
    return estimate_step(timeline, H100, H100.attention).seconds


def test_a_collective_hides_behind_kernels_within_a_node_and_shows_between_nodes():
    matmul = Kernel("products", flops=650e12 * 0.01)
    in_a_node = Kernel("all_reduce", 1e9, ranks=(0, 1))
    between_nodes = Kernel("all_reduce", 1e9, ranks=(0, 8))
    assert seconds_of(matmul, layers=100)["products"] == pytest.approx(1)
    assert seconds_of(in_a_node, matmul, layers=100)["communication"] == 0
    # 100 GB at 40 GB/s, of which one second hides.
    assert seconds_of(between_nodes, matmul, layers=100)["communication"] == pytest.approx(1.5, rel=0.01)


def test_small_kernels_wait_for_the_host():
    """A launch takes 12 µs, and the shortest kernel 4."""
    seconds = seconds_of(*[Kernel("other_kernels", 1000)] * 1000)
    assert seconds["other_kernels"] == pytest.approx(0.004)
    assert seconds["host"] == pytest.approx(0.008)
