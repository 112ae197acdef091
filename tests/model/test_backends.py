import sys
import types

import pytest
import torch

from packing.errors import PackingError
from packing.model import backends, kernels
from packing.model.backends import Needs, choose_backend, compute_dtype
from tests.model import stand_ins
from tests.model.tiny import CPU, assert_same, packed_and_separate, prepared, random_batch

BF16 = torch.bfloat16


@pytest.fixture
def gpu(monkeypatch):
    """A CPU that passes for a GPU with both kernels."""
    library = stand_ins.register_aten_kernels()
    module = types.ModuleType("flash_attn")
    module.flash_attn_varlen_func = stand_ins.flash_attn_varlen_func
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(backends, "is_ampere", lambda device: True)
    yield
    library._destroy()


@pytest.mark.parametrize(
    ("backend", "kind"),
    [(backend, kind) for backend in ("flash", "torch_varlen") for kind in ("llama", "mistral", "gemma3_text", "gpt2")]
    + [("flash", "gemma2")],
)
def test_gpu_back_ends_match_separate_documents(gpu, backend, kind):
    packed, reference, found = prepared(kind, BF16, backend)
    assert found.backend.name == backend
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23], BF16), 5e-2)


@pytest.mark.parametrize("kernel", [kernels.flash, kernels.torch_varlen])
@pytest.mark.parametrize("groups", [True, False], ids=["torch 2.13", "torch 2.11"])
@pytest.mark.parametrize("window", [None, 1, 4])
def test_kernels_agree_on_windows_groups_and_narrow_values(gpu, monkeypatch, kernel, groups, window):
    monkeypatch.setattr(kernels, "_varlen_takes_groups", lambda: groups)
    torch.manual_seed(0)
    states = [torch.randn(13, heads, size).to(BF16) for heads, size in ((4, 16), (2, 16), (2, 8))]
    segments, options = random_batch([10, 3]).segments, kernels.Options(scale=0.3, window=window)
    expected = kernels.sdpa(*(each.float() for each in states), segments, options)
    torch.testing.assert_close(kernel(*states, segments, options), expected.to(BF16))


@pytest.mark.parametrize(
    ("needs", "dtype", "with_flash", "without"),
    [
        (Needs(64), BF16, "flash", "torch_varlen"),
        (Needs(64), torch.float32, "sdpa", "sdpa"),
        (Needs(64, softcap=True), BF16, "flash", "sdpa"),
        (Needs(64, dropout=True), BF16, "flash", "sdpa"),
        (Needs(64, dropout=True, softcap=True), BF16, "sdpa", "sdpa"),
        (Needs(64, sinks=True), BF16, "sdpa", "sdpa"),
        (Needs(20), BF16, "flash", "sdpa"),
        (Needs(512), BF16, "sdpa", "sdpa"),
    ],
)
def test_auto_takes_the_fastest_that_can_serve(gpu, monkeypatch, needs, dtype, with_flash, without):
    assert choose_backend("auto", needs, CPU, dtype).name == with_flash
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert choose_backend("auto", needs, CPU, dtype).name == without


@pytest.mark.parametrize("backend", ["flash", "torch_varlen"])
def test_a_named_back_end_that_cannot_serve_is_an_error(backend):
    with pytest.raises(PackingError, match=f"model.attention={backend} cannot serve: it needs a CUDA GPU"):
        prepared("llama", BF16, backend)


def test_dropout_is_noticed_although_the_check_runs_without_it(gpu):
    with pytest.raises(PackingError, match="no attention dropout"):
        prepared("gpt2", BF16, "torch_varlen", attn_pdrop=0.1)


@pytest.mark.parametrize(("flags", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, BF16)])
def test_auto_precision_follows_the_processor(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert compute_dtype("auto", CPU) == dtype
