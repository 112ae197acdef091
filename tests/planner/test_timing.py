"""The time of made-up steps, against arithmetic."""

import pytest

from packing.planner.gpus import GPUS
from packing.planner.host import host_work
from packing.planner.timeline import Kernel, Span, Timeline
from packing.planner.timing import estimate_step

H100 = GPUS["H100"]


def estimate_of(*kernels, layers=1):
    timeline = Timeline(0, [[Span("forward", kernels=list(kernels))] * layers], Span("optimizer"))
    return estimate_step(timeline, H100, H100.attention)


def seconds_of(*kernels, layers=1):
    return estimate_of(*kernels, layers=layers).seconds


def test_a_collective_hides_behind_kernels_within_a_node_and_shows_between_nodes():
    matmul = Kernel("products", flops=650e12 * 0.01)
    in_a_node = Kernel("all_reduce", 1e9, ranks=(0, 1))
    between_nodes = Kernel("all_reduce", 1e9, ranks=(0, 8))
    assert seconds_of(matmul, layers=100)["products"] == pytest.approx(1)
    assert seconds_of(in_a_node, matmul, layers=100)["communication"] == 0
    # 100 GB at 40 GB/s, of which one second hides.
    assert seconds_of(between_nodes, matmul, layers=100)["communication"] == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize(("compiled", "host_s"), [(False, 0.022), (True, 0.013)])
def test_a_step_of_small_kernels_takes_the_hosts_time(compiled, host_s):
    """With the driver's time, a launch takes 22 µs, or 13 from a compiled graph. The shortest kernel takes 4."""
    estimate = estimate_of(*[Kernel("other_kernels", 1000, compiled=compiled)] * 1000)
    assert estimate.seconds["other_kernels"] == pytest.approx(0.004)
    assert estimate.step_s == pytest.approx(host_s) == estimate.host_s
    assert estimate.is_host_bound


def test_the_hosts_work_hides_behind_earlier_kernels_and_delays_later_ones():
    matmul = Kernel("products", flops=650e12 * 0.01)
    running_ahead = estimate_of(host_work(0.005), matmul, layers=100)
    assert running_ahead.seconds["host"] == pytest.approx(0.005)  # only the first layer's shows
    assert not running_ahead.is_host_bound
    held_back = estimate_of(host_work(0.005), matmul, Kernel("wait", launches=0), layers=100)
    assert held_back.seconds["host"] == pytest.approx(0.5)


def test_under_fsdp_a_single_micro_batch_cannot_use_the_memory_of_the_gradients():
    forwards = [Span("forward", growth=10, peak=10)] * 3
    first = [*forwards, *[Span("backward", growth=-6, peak=5)] * 3]  # each frees 10, and leaves a gradient of 4
    later = [*forwards, *[Span("backward", growth=-10, peak=5)] * 3]
    one = Timeline(100, [first], Span("optimizer"))
    two = Timeline(100, [first, later], Span("optimizer"))
    assert one.peak_memory() == 135
    assert one.peak_beside_gradients() == two.peak_beside_gradients() == two.peak_memory() == 147
