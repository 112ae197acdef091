"""Where a GPU's time goes in one step, by torch's profiler."""

import collections
import re

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_LISTED_KERNELS = 30
# The planner's parts of a step, by the names of their kernels. Any other kernel counts as "other_kernels".
_PARTS = {
    "attention": re.compile(r"flash|fmha|sdpa|flex_attention"),
    "products": re.compile(r"nvjet|gemm|cutlass"),
    "offload": re.compile(r"Memcpy (DtoH|HtoD)"),
}


def kernel_times(take_step):
    """Take a step, and return the milliseconds of its kernels: by part, and for the slowest kernels by name."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        take_step()
        torch.cuda.synchronize()
    by_part = collections.Counter()
    by_name = collections.Counter()
    launches = collections.Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() != DeviceType.CUDA or event.is_user_annotation():
            continue
        name = event.name()
        milliseconds = event.duration_ns() / 1e6
        part = next((part for part, pattern in _PARTS.items() if pattern.search(name)), "other_kernels")
        by_part[part] += milliseconds
        by_name[name] += milliseconds
        launches[name] += 1
    return {
        "ms": {part: round(milliseconds, 1) for part, milliseconds in by_part.items()},
        "launches": launches.total(),
        "slowest": [
            f"{milliseconds:.1f} ms, {launches[name]} times: {name[:200]}"
            for name, milliseconds in by_name.most_common(_LISTED_KERNELS)
        ],
    }
