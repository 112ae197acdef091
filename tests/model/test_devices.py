import pytest
import torch

from packing.model import devices
from packing.model.devices import compute_dtype, emulated
from tests.model.tiny import CPU

BF16 = torch.bfloat16


@pytest.mark.parametrize(("flags", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, BF16)])
def test_auto_precision_follows_the_processor(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert compute_dtype("auto", CPU) == dtype


def test_emulated_matmuls_are_rounded_once_to_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    left, right = torch.randint(-60, 60, (2, 40, 40), generator=torch.Generator().manual_seed(0)).bfloat16()
    with emulated(CPU, BF16) as emulation:
        product = left @ right
    assert emulation is not None
    exact = left.double() @ right.double()
    assert product.dtype == BF16
    assert torch.equal(product, exact.bfloat16())
    assert (product != exact).any()
