"""Memory and speed, against what the device has."""

import resource
import sys

import torch

from packing.training.gpus import listed_gpu

OUT_OF_MEMORY = (
    "Out of GPU memory. Any of these takes less: train.activation_checkpointing=true; train.sharding=fsdp with more "
    "train.workers; a lower train.forward_tokens or data.seq_len; a higher train.sequence_parallel; "
    "model.lora.rank=16. `packing plan` says what fits."
)


def peak_flops(device: torch.device) -> float | None:
    gpu = listed_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak if gpu else None


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
