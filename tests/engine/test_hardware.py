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
    [((7, 5), None, "no bfloat16"), ((9, 4), "7.1", "ROCm")],
)
def test_other_hardware_is_told_what_is_slow_or_unsupported(monkeypatch, capability, hip, words):
    pass_for_a_gpu(monkeypatch, capability, hip)
    hardware.refuse_unbuilt_gpu(CPU)
    (notice,) = hardware.hardware_notices(CPU, torch.float32)
    assert words in notice


@pytest.mark.parametrize(("capability", "has_use"), [((8, 0), False), ((9, 0), True), ((12, 0), True)])
def test_a_gpu_is_told_of_flash_attn_4_only_if_it_lacks_it_and_could_use_it(monkeypatch, capability, has_use):
    pass_for_a_gpu(monkeypatch, capability)
    hardware.refuse_unbuilt_gpu(CPU)
    monkeypatch.setattr(hardware, "why_not_loadable", lambda _: "is not installed")
    assert ("`flash` extra" in "".join(hardware.hardware_notices(CPU, torch.bfloat16))) == has_use
    monkeypatch.setattr(hardware, "why_not_loadable", lambda _: None)
    assert hardware.hardware_notices(CPU, torch.bfloat16) == []


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    pass_for_a_gpu(monkeypatch, (7, 0))
    with pytest.raises(PackingError, match=r"no kernels for the card, of compute capability 7\.0"):
        hardware.refuse_unbuilt_gpu(CPU)
