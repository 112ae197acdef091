"""Timing a contender's steps."""

import statistics
import time

import torch

from benchmarks.gpu.data import count_tokens
from benchmarks.gpu.kernel_times import kernel_times


def measure(step_functions, steps, device):
    """Call each step's function, which returns its loss. The first warms up, and the speed is the others' median."""
    device_module = torch.get_device_module(device)
    step_functions[0]()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    speeds = []
    losses = []
    for take_step, step in zip(step_functions[1:], steps[1:], strict=True):
        device_module.synchronize()
        began = time.perf_counter()
        losses.append(take_step())
        device_module.synchronize()
        speeds.append(count_tokens(step) / (time.perf_counter() - began))
    figures = {"tokens_per_s": statistics.median(speeds), "loss": statistics.mean(losses)}
    if device.type == "cuda":
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        figures["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
        figures["profile"] = kernel_times(step_functions[-1])
    return figures
