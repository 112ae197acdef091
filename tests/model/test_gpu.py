"""The real kernels. `make test-gpu` runs these on a host that has only torch, transformers, xxhash and pytest."""

import importlib.util

import pytest
import torch

from benchmarks import gpu
from packing.model.backends import autocast
from tests.model.tiny import ACCEPTED, assert_same, packed_and_separate, prepared, random_batch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]
GPU, BF16 = torch.device("cuda"), torch.bfloat16
FLASH = pytest.param(
    "flash", marks=pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="no flash-attn")
)
BACKENDS = [FLASH, "torch_varlen", "sdpa"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "gpt_neox"])
def test_bfloat16_packed_equals_separate(backend, kind):
    packed, reference, _ = prepared(kind, BF16, backend, GPU, seq_len=1024)
    assert_same(*packed_and_separate(packed, reference, [300, 3, 1, 515, 64], BF16), 5e-2)


@pytest.mark.parametrize("kind", ACCEPTED)
def test_float32_packed_equals_separate(kind):
    assert_same(*packed_and_separate(*prepared(kind, device=GPU)[:2], [10, 3, 1, 23]), 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_micro_batch_never_waits_for_the_device(backend):
    packed, _, _ = prepared("llama", BF16, backend, GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with autocast(GPU, BF16):
            loss, _, _ = packed(random_batch([30, 20, 7], GPU))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_the_step_waits_for_the_device_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = gpu.make_model(True, GPU)
        take = gpu.our_step(gpu.make_learner(model), gpu.make_steps("chats", 1, model.config)[0])
        take(1e-5)
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            take(1e-5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.distributed.destroy_process_group()
    assert sum("called a synchronizing" in str(each.message) for each in waits) == 1
