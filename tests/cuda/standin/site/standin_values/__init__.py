"""The stand-in's values. Its kernels compute nothing, so the CPU writes their results into the same memory."""

import os
import sys

import torch

from standin_values.compiled import give_values_to_compiled_graphs
from standin_values.experts import give_values_to_grouped_matmuls
from standin_values.host import without_values
from standin_values.operators import give_values_to_operators


def after_import(library):
    """To be called once `library`, one of sitecustomize's `LIBRARIES`, has registered its CUDA operators."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has no stand-in
    torch.backends.cudnn.enabled = False
    # Anything slow waits for CUDA to be initialized, since most of Ray's processes never use the GPU.
    torch.cuda._lazy_call(_skip_autotuning)
    if os.environ.get("STANDIN_NO_VALUES"):
        return
    if library == "torch":
        torch.cuda._lazy_call(lambda: give_values_to_operators("aten"))
        torch.cuda._lazy_call(give_values_to_compiled_graphs)
    elif library.endswith("triton_kernels"):
        give_values_to_grouped_matmuls(sys.modules[library])
    else:
        give_values_to_operators(library)


def _skip_autotuning():
    """Every launch seems to take the same time, so building and timing variants of a kernel would show nothing."""
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    def launch_once(launch, *_, **__):
        with without_values():
            launch()
        return 1.0

    config._config["triton.autotune_pointwise"].default = False  # assigned, it would hold for this thread alone
    benchmarker.benchmark_gpu = launch_once
