"""What is slow, untried or unsupported on a worker's own GPU."""

import re

import torch

from packing.core.errors import PackingError
from packing.model.attention.backends import why_not_loadable
from packing.model.devices import HOPPER, capability


def refuse_unbuilt_gpu(device: torch.device) -> None:
    """Refuse a GPU that is too old for this build of torch, such as a V100 under CUDA 13.

    Its first kernel would fail with "no kernel image".
    """
    built = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if (gpu := capability(device)) and built and 10 * gpu[0] + gpu[1] < min(built):
        raise PackingError(
            f"This build of torch has no kernels for the {torch.cuda.get_device_name(device)}, of compute capability "
            f"{gpu[0]}.{gpu[1]}. Install one for an older CUDA, such as 12.6."
        )


def hardware_notices(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return lines for the user on what is slow or untried on this device."""
    if not (gpu := capability(device)):
        return []
    name = torch.cuda.get_device_name(device)
    if torch.version.hip:
        return [
            f"Warning: ROCm has not been tried. On the {name}, attention takes the first back end that passes its "
            "check, and `auto` settings are planned with an NVIDIA GPU's rates."
        ]
    if gpu[0] < 8:
        precision = "float32" if dtype == torch.float32 else "emulated bfloat16, which model.dtype=auto would avoid"
        return [
            f"Warning: the {name} has no bfloat16 and no flash attention, and float16 is unsupported. "
            f"It computes in {precision}: expect it to be several times slower than its tensor cores."
        ]
    if gpu[0] >= HOPPER and dtype != torch.float32 and all(map(why_not_loadable, ("flash4", "flash3"))):
        return [
            f"Warning: flash-attn 4 {why_not_loadable('flash4')}, so attention on the {name} is slower than it could "
            "be. The `flash` extra has it: pip install '.[flash]'."
        ]
    return []
