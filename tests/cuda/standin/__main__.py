"""python -m tests.cuda.standin COMMAND [ARGUMENT ...]

Runs a command, and every process that it starts, on a stand-in GPU.
It needs Linux, a CUDA 13 build of torch and a C compiler, and no GPU or driver.

STANDIN_GPU        H100 (the default), A100, A10, L4, L40S, T4, B200 or 5090
STANDIN_COUNT      how many GPUs (1 by default). Ranks on this machine really exchange their tensors.
STANDIN_MIB        the memory of each, in place of the card's own
STANDIN_NO_VALUES  set it to compute nothing: for memory, launches and waits, at any size of model
STANDIN_NO_VIRTUAL_MEMORY  set it for a driver that cannot make expandable segments
"""

import hashlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / "build" / "standin"
LIBRARY = "libcuda.so.1"
REPLACED_LIBRARIES = ("cudart", "cublas", "cublasLt", "nccl")
# These need no GPU, so the real libraries answer them.
LEFT_REAL = re.compile(r"ncclGet(Version|ErrorString)|cublas\w*Get(Version|Status|Property|Cudart)")
# NVML comes with the driver, so there is no library or header to read its names from.
NVML_FUNCTIONS = {
    "nvmlInit_v2",
    "nvmlInitWithFlags",
    "nvmlShutdown",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
}


def package_folder(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        sys.exit(f"The stand-in GPU needs a CUDA build of torch, and {sys.executable} has none. Try `make test-cuda`.")
    return Path(spec.submodule_search_locations[0])


def idle_functions(libraries, driver_header):
    """C source for every function of CUDA's libraries. Each is weak, so that those in driver/ take its place."""
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *libraries], text=True)
    names = set(re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)\w+)", symbols))
    names |= set(re.findall(r"\bcu[A-Z]\w+", driver_header.read_text())) | NVML_FUNCTIONS
    replaced = sorted(name for name in names if not LEFT_REAL.match(name))
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in replaced)


def build_driver():
    """Compile the driver, unless it has been for these sources and libraries, and return its folder."""
    nvidia = package_folder("nvidia")
    libraries = [file for name in REPLACED_LIBRARIES for file in nvidia.glob(f"*/lib/lib{name}.so.*")]
    driver_header = next(nvidia.glob("*/include/cuda.h"))
    idle_source = idle_functions(libraries, driver_header)
    sources = sorted((HERE / "driver").iterdir())
    digest = hashlib.sha256("".join([idle_source, *(file.read_text() for file in sources)]).encode())
    folder = BUILDS / digest.hexdigest()[:12]
    if (folder / LIBRARY).exists():
        return folder

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        idle_file = Path(scratch, "idle.c")
        idle_file.write_text(idle_source)
        # NVIDIA's runtime wheel lacks a few headers that its own include. Triton's wheel has them.
        includes = [f"-I{driver_header.parent}", f"-I{package_folder('triton')}/backends/nvidia/include"]
        flags = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{LIBRARY}", "-o", Path(scratch, LIBRARY)]
        subprocess.check_call(["cc", *includes, *flags, idle_file, *(file for file in sources if file.suffix == ".c")])
        Path(scratch, "libnvidia-ml.so.1").symlink_to(LIBRARY)
        for name in ("libnvidia-ml.so.1", LIBRARY):
            Path(scratch, name).replace(folder / name)
    return folder


def main(command):
    driver = build_driver()
    python_path = [str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory(prefix="standin-") as messages:
        settings = {
            "LD_PRELOAD": str(driver / LIBRARY),
            "LD_LIBRARY_PATH": str(driver),
            "TRITON_LIBCUDA_PATH": str(driver),
            "PYTHONPATH": os.pathsep.join(python_path),
            "STANDIN_MESSAGES": messages,
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the CPU's many large temporaries then take fewer page faults
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # starting its pool of processes would take longer than the builds
            "TORCH_DISABLE_NATIVE_JIT": "1",  # or a few eager operators would build Triton kernels too
            # Kernels that were tuned on the stand-in's made-up timings must never reach a real GPU's cache.
            "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(BUILDS / "inductor")),
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(BUILDS / "triton")),
        }
        with subprocess.Popen(command, env=os.environ | settings) as process:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
