"""Telling a failure of the machine, such as an OOM, from a fault of the model or of a kernel."""

import re
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from packing.compat.torch import reset_fsdp
from packing.model.structure import reshard_all

# Only torch's own allocator raises `torch.OutOfMemoryError`. The libraries that allocate beside it raise a
# `RuntimeError` or an error of their own, which only its text tells from any other.
_FAILED_ALLOCATION = re.compile(
    "|".join(
        [
            r"(CUDA|HIP)( driver| runtime)? error: out of memory",  # a stream, or the loading of a kernel
            r"(CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation)",  # flash-attn 4
            r"(CU|HIP)[A-Z]+_(STATUS_)?ALLOC_FAILED",  # cuBLAS, cuDNN, cuFFT and cuSOLVER
            r"CUBLAS_STATUS_NOT_INITIALIZED when calling `cublas(Lt)?Create",
            r"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            r"(Cuda|HIP) failure (2 )?'out of memory'",  # NCCL
            r"Failed to CUDA [cm]alloc",  # NCCL
            r"Triton Error \[(CUDA|HIP)\]:.*out of memory",
        ]
    )
)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Whether an allocation on the GPU failed, in any library, and however the error has been wrapped since."""
    return any(_is_failed_allocation(cause) for cause in causes_of(error))


def _is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        # inductor raises the same class for a kernel that needs more shared memory than the card has.
        return "out of resource" not in str(error)
    return bool(_FAILED_ALLOCATION.search(str(error)))


def is_machine_failure(error: BaseException) -> bool:
    """Whether memory ran out or a collective failed.

    Code that tries one way and falls back on another must let such an error through. It says nothing about the way
    that was tried, and falling back would make the whole run slower for no reason.
    """
    return isinstance(error, MemoryError | dist.DistError) or is_out_of_gpu_memory(error)


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, then the one that it wraps or replaced, and so on."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        # torch's compiler keeps the error that it wraps in `inner_exception`.
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__


def recover_from_failed_pass(model: nn.Module) -> None:
    """Make the model ready for another pass after one that raised: reset FSDP's state, and drop any gradients."""
    # Weights that are still gathered have gradients of their own, which FSDP would keep and add to the next pass's.
    model.zero_grad(set_to_none=True)
    if isinstance(model, FSDPModule):
        reset_fsdp(model)
        reshard_all(model)
        model.zero_grad(set_to_none=True)  # the shards have gradients too, from earlier micro-batches
