"""tests/cuda/test_out_of_memory.py has torch, Triton and NCCL's wrapper make such errors themselves."""

import pytest
import torch

from packing.core.errors import PackingError
from packing.model.attention import backends
from packing.model.attention.backends import AttentionNeeds, choose_backend
from packing.model.attention.varlen import KERNELS
from packing.model.failures import is_out_of_gpu_memory
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel
from tests.model.tiny import CPU, tiny_model

CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


@pytest.mark.parametrize(
    "text",
    [
        CUBLAS,
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 10485760 bytes",
        "Triton Error [CUDA]: out of memory",
        "DSLCudaRuntimeError: CUDA_ERROR_OUT_OF_MEMORY (error code: 2)",
        "HIP error: out of memory",
    ],
)
def test_a_failed_allocation_is_recognised_also_behind_another_error(text):
    with pytest.raises(PackingError) as wrapped:
        try:
            raise RuntimeError(text)
        except RuntimeError:
            raise PackingError("The model cannot be loaded.") from None
    assert is_out_of_gpu_memory(RuntimeError(text)) and is_out_of_gpu_memory(wrapped.value)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("out of resource: triton_tem_fused Required: 114688 Hardware limit:101376"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        MemoryError("out of memory"),
    ],
    ids=str,
)
def test_an_error_that_lighter_settings_would_not_cure_is_not(error):
    assert not is_out_of_gpu_memory(error)


def fail_to_allocate(*_):
    raise RuntimeError(CUBLAS)


def test_running_out_of_memory_is_no_reason_to_take_a_slower_back_end(monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: (8, 0))
    monkeypatch.setitem(KERNELS, "torch_varlen", fail_to_allocate)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        choose_backend("auto", AttentionNeeds(64), CPU, torch.bfloat16)


def test_running_out_of_memory_is_no_reason_to_isolate_in_a_slower_way(monkeypatch):
    monkeypatch.setitem(KERNELS, "sdpa", fail_to_allocate)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        prepare(PackedModel(tiny_model("llama")), 64, torch.float32)
