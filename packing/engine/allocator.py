"""torch's CUDA allocator: making it waste little, and keeping it from the memory that other libraries need."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from packing.compat.lookup import MissingPrivateName
from packing.compat.torch import set_allocator_settings
from packing.model.failures import is_out_of_gpu_memory

_SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads only the first that is set
_NCCL_REGISTERS_SEGMENTS = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"  # which it cannot do for those that grow
_PROBE_BYTES = 4 << 20

# What CUDA and NCCL may still allocate after the trial: the code of kernels at their first launch, such as those of
# the optimizer and of evaluation, and the buffers of a collective at its first use.
_LATE_LIBRARY_BYTES = 0.5e9
_MOST_LATE_LIBRARY_SHARE = 0.05
_TRIAL_MARGIN = 0.01  # of the card. Real micro-batches leave other gaps between tensors than the trial's do.


def use_expandable_segments(device: torch.device) -> None:
    """Have the allocator grow its segments in place, so that tensors of changing sizes leave few gaps.

    Call it before the first tensor. The user's own choice of `expandable_segments` stands, and so do their other
    settings. Where the driver cannot do it, as on some virtual GPUs, nothing changes.
    """
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return
    user_settings = next((os.environ[name] for name in _SETTINGS_VARIABLES if name in os.environ), "")
    if "expandable_segments" in user_settings or os.environ.get(_NCCL_REGISTERS_SEGMENTS, "0") != "0":
        return

    def switch(enabled: bool) -> None:
        # A setting that is not given again would return to its default.
        set_allocator_settings(",".join(filter(None, [user_settings.strip(" ,"), f"expandable_segments:{enabled}"])))

    torch.cuda.init()
    with suppress(MissingPrivateName):
        switch(True)
        try:
            torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                switch(False)


def has_expandable_segments(device: torch.device) -> bool:
    """Return whether the allocator really makes such segments, whoever has asked for them."""
    if torch.cuda.get_allocator_backend() != "native":
        return False
    _probe = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)  # so that there is a segment to look at
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def available_memory(device: torch.device) -> float:
    """Return the most bytes that the allocator can hold, beside other processes and what the libraries need."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(allowed, free + torch.cuda.memory_reserved(device) - _late_library_bytes(total))


def trial_ballast(device: torch.device) -> int:
    """Return how many bytes `with_memory_to_spare` withholds."""
    total = torch.cuda.mem_get_info(device)[1]
    return round(_late_library_bytes(total) + _TRIAL_MARGIN * total)


@contextmanager
def with_memory_to_spare(device: torch.device) -> Iterator[None]:
    """Run a trial in less memory than the steps after it will have.

    Afterwards the allocator is kept from filling the card with its cache. It would free that for a tensor of its
    own, but not for CUDA or NCCL. The peak of memory starts anew.
    """
    if device.type != "cuda":
        yield
        return
    ballast = torch.empty(trial_ballast(device), dtype=torch.uint8, device=device)
    yield
    del ballast
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    if torch.cuda.get_allocator_backend() == "native":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(available_memory(device) / total, device)


def _late_library_bytes(total: int) -> float:
    return min(_LATE_LIBRARY_BYTES, _MOST_LATE_LIBRARY_SHARE * total)
