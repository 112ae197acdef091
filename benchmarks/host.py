"""The host's CPU time for a step, measured on the stand-in GPU, beside the planner's figure for it.

It needs the environment that `make test-cuda` makes. CUDA_VENV names another.
"""

import json
import os
import subprocess
from pathlib import Path

from benchmarks.common import summarize

WORKLOADS = {  # the arguments of tests/cuda/host_time.py
    "135M": "SmolLM2-135M",
    "135M, eager": "SmolLM2-135M compile=false",
    "135M LoRA": "SmolLM2-135M --lora",
    "8B on 8": "Llama-3-8B --ranks 8 sharding=fsdp seq_len=8192 forward_tokens=8192 packs_per_step=32",
}


def _measure(arguments):
    python = Path(os.environ.get("CUDA_VENV", ".venv-cuda")) / "bin" / "python"
    if not python.exists():
        raise SystemExit(f"The case `host` needs {python}. Run `make test-cuda` first, or set CUDA_VENV.")
    command = [python, "-m", "tests.cuda.standin", python, "-m", "tests.cuda.host_time", *arguments.split()]
    return json.loads(subprocess.check_output(command, env=os.environ | {"STANDIN_NO_VALUES": "1"}))


def host(runs, _scratch):
    return {name: summarize([_measure(arguments) for _ in range(runs)]) for name, arguments in WORKLOADS.items()}
