"""The CPU time that the host takes to launch a step. docs/planning.md has the method.

All but `DRIVER_LAUNCH_S` were measured on the stand-in GPU with tests/cuda/host_time.py, under torch 2.14.1, on a CPU
where an eager `a + b` takes 2.8 µs. Each is the slope between steps that differ in one thing, such as their layers.
Measure them again when the engine's host code changes. Never move one to reach a target.
"""

from packing.planner.timeline import Kernel, Span

DRIVER_LAUNCH_S = 5e-6  # assumed: the stand-in's driver does nothing
EAGER_LAUNCH_S = 17e-6  # with its share of the modules' calls, views, autocast and autograd
COMPILED_LAUNCH_S = 8e-6  # with its share of allocation
GRAPH_CALL_S = 320e-6  # of a compiled forward or backward graph: guards, wrappers and saved tensors
MICRO_BATCH_S = 2e-3  # making its tensors
TRAINED_WEIGHT_S = 8e-6  # once a step: the gradient's norm, and the optimizer
FSDP_PASS_S = 350e-6  # the hooks of one layer's forward or backward pass
FSDP_WEIGHT_S = 25e-6  # and for each of the layer's weights
FSDP_GATHER_S = 850e-6  # gathering a layer's weights, and freeing them
CHECKPOINT_S = {"whole": 50e-6, "selective": 140e-6}  # the hooks, for each launch of an eager layer's forward pass


def host_work(seconds: float) -> Kernel:
    """Return work of the host's that launches nothing. The kernels that follow it cannot start before its end."""
    return Kernel("host", launches=0, host_s=seconds)


def host_seconds(kernel: Kernel) -> float:
    """Return how long the host is busy with a kernel."""
    launch_s = COMPILED_LAUNCH_S if kernel.compiled else EAGER_LAUNCH_S
    gathering_s = FSDP_GATHER_S if kernel.kind == "all_gather" else 0
    return kernel.host_s + gathering_s + kernel.launches * (launch_s + DRIVER_LAUNCH_S)


def checkpoint_seconds(span: Span) -> float:
    """Return what activation checkpointing's hooks take in a layer's two passes. A compiled graph has none."""
    if span.checkpoint is None:
        return 0
    return CHECKPOINT_S[span.checkpoint] * sum(kernel.launches for kernel in span.layer_kernels if not kernel.compiled)
