"""Which back end is chosen, and that a model is exact with it."""

import sys

import pytest
import torch

from packing.compat import torch_attention
from packing.compat.lookup import PrivateName
from packing.core.errors import PackingError
from packing.model.attention import backends
from packing.model.attention.backends import AttentionNeeds, choose_backend
from tests.model import stand_ins
from tests.model.tiny import CPU, assert_same, packed_and_separate, prepared

BF16 = torch.bfloat16
FLASH = ("flash4", "flash3", "flash", "torch_varlen")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def uninstall(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(sys.modules, backends.PACKAGES[name], None)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [(backend, kind) for backend in FLASH for kind in ("llama", "mistral", "gemma3_text", "gpt2")]
    + [(backend, "gemma2") for backend in ("flash4", "flash3", "flash", "flex")]
    + [(backend, "gpt_oss") for backend in ("flash4", "torch_varlen", "flex")],
)
def test_gpu_back_ends_match_separate_documents(gpu, backend, kind):
    # With every expert chosen, rounding cannot change the routing.
    changes = {"head_dim": 16, "num_experts_per_tok": 4} if backend == "flex" or kind == "gpt_oss" else {}
    packed, reference, result = prepared(kind, BF16, backend, **changes)
    assert result.backend.name == backend
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23], BF16), 5e-2)


@pytest.mark.parametrize(
    ("needs", "dtype", "with_flash", "without"),
    [
        (AttentionNeeds(64), BF16, "flash4", "torch_varlen"),
        (AttentionNeeds(64), torch.float32, "flex", "flex"),
        (AttentionNeeds(64, softcap=True), BF16, "flash4", "flex"),
        (AttentionNeeds(64, dropout=True), BF16, "flash", "sdpa"),
        (AttentionNeeds(64, dropout=True, softcap=True), BF16, "sdpa", "sdpa"),
        (AttentionNeeds(64, sinks=True, window=True), BF16, "flash4", "torch_varlen"),
        (AttentionNeeds(20), BF16, "flash", "flex"),
        (AttentionNeeds(512), BF16, "flex", "flex"),
    ],
)
def test_auto_takes_the_fastest_that_can_serve(gpu, monkeypatch, needs, dtype, with_flash, without):
    assert choose_backend("auto", needs, CPU, dtype).name == with_flash
    uninstall(monkeypatch, *backends.PACKAGES)
    assert choose_backend("auto", needs, CPU, dtype).name == without


@pytest.mark.parametrize(
    ("capability", "missing", "wanted", "chosen"),
    [
        ((9, 0), ["flash4"], "auto", "flash3"),
        ((10, 0), ["flash4"], "auto", "flash"),
        ((8, 0), [], "auto", "flash"),
        ((7, 5), [], "auto", "flex"),
        ((9, 0), [], "flash", "flash"),
        ((9, 0), ["flash"], "flash", "flash4"),
    ],
)
def test_the_version_follows_the_gpu_and_what_is_installed(gpu, monkeypatch, capability, missing, wanted, chosen):
    monkeypatch.setattr(backends, "capability", lambda device: capability)
    for name in missing:
        monkeypatch.delattr(sys.modules[backends.PACKAGES[name]], "flash_attn_varlen_func")
    assert choose_backend(wanted, AttentionNeeds(64), CPU, BF16).name == chosen


def test_a_back_end_that_fails_its_check_gives_way_to_the_next(gpu, monkeypatch):
    def wrong_gradient(*args, **kwargs):
        query, key, value = stand_ins.flash4_backward(*args, **kwargs)
        return query, key * 0.9, value

    def broken(*_, **__):
        raise RuntimeError("no kernel image")

    def ignoring_windows(*args, window_size, **kwargs):
        return stand_ins.flash2(*args, **kwargs)

    sys.modules["flash_attn.cute.interface"]._flash_attn_bwd = wrong_gradient
    sys.modules["flash_attn_interface"].flash_attn_varlen_func = broken
    sys.modules["flash_attn"].flash_attn_varlen_func = ignoring_windows
    backend = prepared("mistral", BF16)[2].backend
    assert backend.name == "torch_varlen" and "flash3: fails its check (no kernel image)" in str(backend)
    assert all("differs from the reference" in backend.skipped[name] for name in ("flash4", "flash"))
    with pytest.raises(PackingError, match="flash3 is unsupported here: it fails its check"):
        prepared("mistral", BF16, "flash3")


@pytest.mark.parametrize("backend", [*FLASH, "flex"])
def test_a_named_back_end_that_cannot_serve_is_an_error(backend):
    with pytest.raises(PackingError, match=f"model.attention={backend} is unsupported here: it needs a CUDA GPU"):
        prepared("llama", BF16, backend)


def test_dropout_is_noticed_although_the_check_runs_without_it(gpu):
    with pytest.raises(PackingError, match="no attention dropout"):
        prepared("gpt2", BF16, "torch_varlen", attn_pdrop=0.1)


@pytest.mark.parametrize(
    ("private_name", "needs", "skipped", "chosen"),
    [
        ("ATEN_FLASH_FORWARD", AttentionNeeds(64), "torch_varlen", "flex"),
        ("ATEN_FLASH_BACKWARD", AttentionNeeds(64), "torch_varlen", "flex"),
        ("MAYBE_MARK_DYNAMIC", AttentionNeeds(64, softcap=True), "flex", "sdpa"),
    ],
)
def test_a_back_end_that_lacks_a_private_name_gives_way(gpu, monkeypatch, private_name, needs, skipped, chosen):
    uninstall(monkeypatch, *backends.PACKAGES)
    monkeypatch.setattr(torch_attention, private_name, PrivateName("torch:_renamed"))
    backend = choose_backend("auto", needs, CPU, BF16)
    assert backend.name == chosen
    assert "The installed torch has no torch:_renamed" in backend.skipped[skipped]


def test_flash4_gives_way_if_its_backward_is_renamed(gpu):
    del sys.modules["flash_attn.cute.interface"]._flash_attn_bwd
    backend = choose_backend("auto", AttentionNeeds(64), CPU, BF16)
    assert backend.name == "flash3"
    assert "_flash_attn_bwd" in backend.skipped["flash4"]


def test_with_no_usable_kernel_the_decoder_runs_on_groups_and_says_why(monkeypatch):
    monkeypatch.setattr(torch_attention, "FORCE_DISPATCH_KEYS", PrivateName("torch:_renamed"))
    packed, reference, result = prepared("llama")
    assert result.way.startswith("the whole decoder runs on groups")
    assert "The installed torch has no torch:_renamed" in result.way
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23]), 1e-5)
