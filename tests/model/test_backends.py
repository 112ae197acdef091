import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import packing
from packing.core.errors import PackingError
from packing.core.prefixes import PrefixTree
from packing.model.attention import backends, kernels
from packing.model.attention.backends import Needs, choose_backend, compute_dtype, emulated
from packing.model.attention.varlen import KERNELS
from packing.model.weights.load import load_model
from tests.model import stand_ins
from tests.model.blocks import blocks_error
from tests.model.tiny import CPU, assert_same, packed_and_separate, prepared, random_batch, random_tree, tree_batch

BF16 = torch.bfloat16
FLASH = ("flash4", "flash3", "flash", "torch_varlen")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def gpu(monkeypatch):
    library = stand_ins.install(monkeypatch)
    yield
    library._destroy()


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
    packed, reference, found = prepared(kind, BF16, backend, **changes)
    assert found.backend.name == backend
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23], BF16), 5e-2)


def results_of(kernel, states, lengths, options, dtype):
    leaves = [each.detach().to(dtype).requires_grad_() for each in states]
    options = kernels.Options(**options, sinks=leaves[3] if len(leaves) > 3 else None)
    output = kernel(*leaves[:3], random_batch(lengths).segments, options)
    outer = torch.linspace(-1, 1, output.numel()).view_as(output).bfloat16()
    return output, *torch.autograd.grad(output, leaves, outer.to(dtype))


@pytest.mark.parametrize("backend", FLASH)
@pytest.mark.parametrize("window", [None, 1, 4])
def test_kernels_agree_on_windows_groups_and_narrow_values(gpu, backend, window):
    torch.manual_seed(0)
    states = [torch.randn(13, heads, size).to(BF16) for heads, size in ((4, 16), (2, 16), (2, 8))]
    segments, options = random_batch([10, 3]).segments, kernels.Options(scale=0.3, window=window)
    expected = kernels.sdpa(*(each.float() for each in states), segments, options)
    torch.testing.assert_close(KERNELS[backend](*states, segments, options), expected.to(BF16))


@pytest.mark.parametrize(
    ("backend", "dtype", "limit"),
    [
        ("flash4", BF16, 2e-2),
        ("torch_varlen", BF16, 2e-2),
        ("flex", torch.float32, 1e-5),
        ("sdpa", torch.float32, 1e-6),
    ],
)
def test_sinks_have_the_right_output_and_gradients(gpu, backend, dtype, limit):
    torch.manual_seed(0)
    states = [torch.randn(shape).to(BF16) for shape in ((150, 4, 16), (150, 2, 16), (150, 2, 16), (4,))]
    found, expected = (
        results_of(kernel, states, [140, 1, 9], {"window": 6}, each)
        for kernel, each in ((KERNELS[backend], dtype), (kernels.sdpa, torch.float32))
    )
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < limit


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("window", [None, 5])
def test_each_back_end_gives_a_branch_the_keys_of_its_prefix(gpu, backend, window):
    documents, dtype = random_tree(9, longest=200), BF16 if backend in FLASH else torch.float32
    plain, shared = (tree_batch(documents, share=each, multiple=1 + 15 * each) for each in (False, True))
    places = torch.tensor(PrefixTree.of(np.concatenate(documents), np.array(plain.segments.lengths)).places)
    torch.manual_seed(0)
    states = [torch.randn(shared.input_ids.shape[1], heads, 16).to(BF16) for heads in (4, 2, 2)]
    outer, options = torch.randn(len(places), 4, 16), kernels.Options(window=window)

    def results(attend, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in states]
        output = attend(leaves).float()
        return output, *torch.autograd.grad(output, leaves, outer)

    found = results(lambda leaves: KERNELS[backend](*leaves, shared.segments, options).float()[places], dtype)
    expected = results(
        lambda leaves: kernels.sdpa(*(e[places] for e in leaves), plain.segments, options), torch.float32
    )
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < (
        1e-2 if dtype == BF16 else 1e-5
    )


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("window", [None, 7])
def test_each_back_end_lets_an_image_see_itself_both_ways(gpu, backend, window):
    dtype, limit = (BF16, 1e-2) if backend in FLASH else (torch.float32, 1e-5)
    assert blocks_error(backend, CPU, dtype, window) < limit


def test_dropout_is_the_same_in_forward_and_backward():
    query, key = torch.randn(2, 9, 1, 9)
    value = torch.eye(9)[:, None].requires_grad_()  # so the output is the weights, after dropout
    output = KERNELS["sdpa"](query, key, value, random_batch([9]).segments, kernels.Options(dropout=0.5))
    output.sum().backward()
    assert 5 < output.count_nonzero() < 40
    torch.testing.assert_close(value.grad[:, 0, 0], output.sum(0)[0])


@pytest.mark.parametrize("window", [None, 1, 129, 300])
@pytest.mark.parametrize("lengths", [[700], [128, 256, 1, 300], [127, 130, 400, 3], [5] * 90])
def test_flex_visits_exactly_the_blocks_that_are_seen_and_skips_the_rule_only_in_whole_ones(lengths, window):
    mask = kernels.block_mask(random_batch(lengths).segments, 768, 768, window)
    places, owners = torch.arange(768), torch.tensor(np.repeat(range(len(lengths) + 1), [*lengths, 768 - sum(lengths)]))
    behind = places[:, None] - places
    seen = (owners[:, None] == owners) & (behind >= 0) & (behind < (window or 768))
    assert torch.equal(mask.mask_mod(0, 0, places[:, None], places), seen)
    blocks = seen.view(6, 128, 6, 128).transpose(1, 2).flatten(2)
    assert torch.equal(mask.to_dense()[0, 0].bool(), blocks.any(-1))
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        assert sorted(mask.full_kv_indices[0, 0, row, :count].tolist()) == blocks[row].all(-1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("needs", "dtype", "with_flash", "without"),
    [
        (Needs(64), BF16, "flash4", "torch_varlen"),
        (Needs(64), torch.float32, "flex", "flex"),
        (Needs(64, softcap=True), BF16, "flash4", "flex"),
        (Needs(64, dropout=True), BF16, "flash", "sdpa"),
        (Needs(64, dropout=True, softcap=True), BF16, "sdpa", "sdpa"),
        (Needs(64, sinks=True, window=True), BF16, "flash4", "torch_varlen"),
        (Needs(20), BF16, "flash", "flex"),
        (Needs(512), BF16, "flex", "flex"),
    ],
)
def test_auto_takes_the_fastest_that_can_serve(gpu, monkeypatch, needs, dtype, with_flash, without):
    assert choose_backend("auto", needs, CPU, dtype).name == with_flash
    uninstall(monkeypatch, *backends.PACKAGES)
    assert choose_backend("auto", needs, CPU, dtype).name == without


@pytest.mark.parametrize(
    ("capability", "missing", "wanted", "found"),
    [
        ((9, 0), ["flash4"], "auto", "flash3"),
        ((10, 0), ["flash4"], "auto", "flash"),
        ((8, 0), [], "auto", "flash"),
        ((7, 5), [], "auto", "flex"),
        ((9, 0), [], "flash", "flash"),
        ((9, 0), ["flash"], "flash", "flash4"),
    ],
)
def test_the_version_follows_the_gpu_and_what_is_installed(gpu, monkeypatch, capability, missing, wanted, found):
    monkeypatch.setattr(backends, "capability", lambda device: capability)
    for name in missing:
        monkeypatch.delattr(sys.modules[backends.PACKAGES[name]], "flash_attn_varlen_func")
    assert choose_backend(wanted, Needs(64), CPU, BF16).name == found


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


@pytest.mark.parametrize(("flags", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, BF16)])
def test_auto_precision_follows_the_processor(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert compute_dtype("auto", CPU) == dtype


@pytest.mark.extended
def test_a_model_with_large_attention_scores_passes_the_check_in_bfloat16():
    try:
        model = load_model(name := "EleutherAI/pythia-160m", AutoConfig.from_pretrained(name), torch.float32)
    except PackingError:
        pytest.skip("pythia-160m cannot be downloaded")
    with emulated(CPU, BF16):
        packing.prepare_model(model, 64, dtype=BF16)
    assert model.config._attn_implementation == "packing_varlen"
