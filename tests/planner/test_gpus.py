"""Recognising a GPU by its name."""

import pytest

from packing.planner.gpus import gpu_like, listed_gpu, usable_memory


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA GH200 480GB", "H200"),
        ("NVIDIA GB200", "B200"),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(device, name):
    assert listed_gpu(device).name == name


def test_an_unlisted_gpu_has_its_own_memory_and_no_peak_for_mfu():
    assert listed_gpu("NVIDIA A10G") is None
    assert gpu_like("NVIDIA A10G", (8, 6), 24e9, 4).memory == 24e9


def test_a_small_card_keeps_a_larger_share_for_cuda_and_nccl():
    assert usable_memory(80e9, ranks=8) == 72e9
    for memory in (16e9, 24e9):
        assert memory - usable_memory(memory, ranks=1) > 2e9
        assert memory - usable_memory(memory, ranks=2) > 3.5e9
