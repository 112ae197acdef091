"""What a worker says about its GPU before step 1."""

import pytest
import torch

from packing.core.errors import PackingError
from packing.engine.checks import hardware
from tests.model.tiny import CPU


def pass_for_a_gpu(monkeypatch, capability, hip=None):
    monkeypatch.setattr(hardware, "capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx942"] if hip else ["sm_75", "sm_90", "sm_120"])


@pytest.mark.parametrize(
    ("capability", "hip", "words"),
    [((7, 5), None, "no bfloat16"), ((9, 4), "7.1", "ROCm"), ((12, 0), None, "`flash` extra")],
)
def test_other_hardware_is_told_what_is_slow_or_unsupported(monkeypatch, capability, hip, words):
    pass_for_a_gpu(monkeypatch, capability, hip)
    hardware.refuse_unbuilt_gpu(CPU)
    (notice,) = hardware.hardware_notices(CPU, torch.float32)
    assert words in notice


def test_an_h100_is_told_nothing(monkeypatch):
    pass_for_a_gpu(monkeypatch, (9, 0))
    hardware.refuse_unbuilt_gpu(CPU)
    assert list(hardware.hardware_notices(CPU, torch.float32)) == []


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    pass_for_a_gpu(monkeypatch, (7, 0))
    with pytest.raises(PackingError, match=r"no kernels for the card, of compute capability 7\.0"):
        hardware.refuse_unbuilt_gpu(CPU)
