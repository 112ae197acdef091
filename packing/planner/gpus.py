"""The rates of GPUs and their links. docs/benchmarks.md compares the result with published runs.

They are set once, from the sources below. Never move one to reach a target.

- Peaks, memory and bandwidth: NVIDIA's data sheets, dense, as tabled in Stas Bekman's Machine Learning Engineering
  book (compute/accelerator). The H100's, H200's and A100's memory is as the driver reports it. The float32 rates of
  the B200 and the H100 NVL, and the bandwidth of the 40 GB A100, are not in that table, and are unconfirmed.
- Matmuls: that book's best single matmuls reach 78 to 87% of the peak. A whole step, with other shapes and at the
  power limit, reaches less: 650 TFLOP/s on an H100 is assumed, and the same share elsewhere.
- Attention: the FlashAttention-3 paper gives version 2 about 35% of an H100's peak, and version 3 1.5 to 2 times
  that. Version 2 is reported at 50 to 73% of an A100's. Each is taken near its low end. The B200's are assumed.
- Links: NVLink's or PCIe's rate in one direction, and one network card for each GPU as in NVIDIA's reference nodes.
  Cards on PCIe are given 50 or 100 Gb/s each. That these and the memory reach 80% of their rate is assumed.
- Copies to the host: PCIe 5.0's rate in one direction from Hopper on, and 4.0's before. Each GPU is given all of it.
- Memory outside torch's allocator: the sizes for CUDA and for NCCL are assumed. A run's trial meets the real ones.
"""

from dataclasses import dataclass, replace

from packing.core.errors import PackingError, suggestion

USABLE_MEMORY = 0.9  # of a large card. See `usable_memory`.
CAUTIOUS_MEMORY = 0.8  # without the allocator's `expandable_segments`, or where the trial cannot try the worst case
TENSOR_SHARE = 0.95  # of what the allocator holds. The rest is gaps, and what it keeps for other streams.
_CUDA_BYTES = 1.5e9  # the driver, the context and the kernels' code
_NCCL_BYTES = 1.5e9
_MOST_LIBRARY_SHARE = 0.25
MATMUL_EFFICIENCY = 650 / 989  # of the peak
BANDWIDTH_EFFICIENCY = 0.8  # of the memory's rate, and of a link's
SHORTEST_KERNEL_S = 4e-6
SHORTEST_COLLECTIVE_S = 30e-6
SPEED_RANGE = (0.75, 1.1)  # around the modelled speed


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: float  # bytes
    peak: float  # FLOP/s in bfloat16; float8 has twice that
    peak_float32: float
    attention: float  # the share of the peak that flash-attn 2 and torch's copy of it reach
    new_attention: float  # and flash-attn 3 or 4
    bandwidth: float  # bytes/s, as are the next two
    link: float  # within a node
    network: float  # between nodes, for each GPU
    per_node: int = 8

    @property
    def host_link(self) -> float:
        """Bytes/s to the host's memory, or from it."""
        return 64e9 if self.capability[0] >= 9 else 32e9


_MIB = 2**20
_T = 1e12
_G = 1e9
GPUS = {  # a name comes before any that it begins with
    gpu.name: gpu
    for gpu in (
        Gpu("B200", (10, 0), 180 * _G, 2250 * _T, 75 * _T, 1 / 6, 0.5, 8.0 * _T, 900 * _G, 50 * _G),
        Gpu("H200", (9, 0), 143771 * _MIB, 989 * _T, 67 * _T, 330 / 989, 0.5, 4.8 * _T, 450 * _G, 50 * _G),
        Gpu("H100-NVL", (9, 0), 94 * _G, 835 * _T, 60 * _T, 330 / 989, 0.5, 3.9 * _T, 64 * _G, 12.5 * _G),
        Gpu("H100-PCIe", (9, 0), 81559 * _MIB, 756 * _T, 51 * _T, 330 / 989, 0.5, 2.0 * _T, 64 * _G, 12.5 * _G),
        Gpu("H100", (9, 0), 81559 * _MIB, 989 * _T, 67 * _T, 330 / 989, 0.5, 3.35 * _T, 450 * _G, 50 * _G),
        Gpu("A100-40GB", (8, 0), 40960 * _MIB, 312 * _T, 19.5 * _T, 0.55, 0.55, 1.555 * _T, 300 * _G, 25 * _G),
        Gpu("A100", (8, 0), 81920 * _MIB, 312 * _T, 19.5 * _T, 0.55, 0.55, 2.0 * _T, 300 * _G, 25 * _G),
        Gpu("L40S", (8, 9), 48 * _G, 362 * _T, 91.6 * _T, 0.55, 0.55, 0.864 * _T, 32 * _G, 6.25 * _G),
        Gpu("L4", (8, 9), 23034 * _MIB, 121 * _T, 30.3 * _T, 0.55, 0.55, 0.3 * _T, 32 * _G, 6.25 * _G),
    )
}


def usable_memory(memory: float, ranks: int) -> float:
    """Return how many bytes of a card tensors may take. CUDA and NCCL need as much of a small card as of a large."""
    libraries = _CUDA_BYTES + (_NCCL_BYTES if ranks > 1 else 0)
    for_the_allocator = memory - min(libraries, _MOST_LIBRARY_SHARE * memory)
    return min(USABLE_MEMORY * memory, TENSOR_SHARE * for_the_allocator)


def named_gpu(name: str) -> Gpu:
    """Look up the GPU that `--gpu` names, in upper or lower case."""
    known = {gpu.name.upper(): gpu for gpu in GPUS.values()}
    key = str(name).strip().upper().replace(" ", "-")
    if key not in known:
        raise PackingError(f"--gpu should be one of {', '.join(GPUS)}, not '{name}'.{suggestion(key, GPUS)}")
    return known[key]


def listed_gpu(device_name: str) -> Gpu | None:
    """Look up a GPU by the name that its driver gives, such as "NVIDIA A100-SXM4-40GB"."""
    words = device_name.replace("-", " ").split()

    def has(part: str) -> bool:
        return any(word.endswith(part) for word in words)  # a GH200 is an H200

    return next((gpu for name, gpu in GPUS.items() if all(map(has, name.split("-")))), None)


def gpu_like(device_name: str, capability: tuple[int, int], memory: int, per_node: int) -> Gpu:
    """Describe a GPU that a run has. One that is not listed is given the rates of the nearest generation."""
    nearest = min(reversed(GPUS.values()), key=lambda gpu: abs(gpu.capability[0] - capability[0]))
    rates = listed_gpu(device_name) or nearest
    return replace(rates, name=device_name, capability=capability, memory=memory, per_node=per_node)
