"""Libraries that allocate beside torch's allocator, on a card that it has filled. torch and Triton make the errors."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]
SCRIPT = """
import json, sys, torch, triton, triton.language as tl
import torch.distributed as dist
from packing.model.failures import is_out_of_gpu_memory

@triton.jit
def kernel(pointer):
    tl.store(pointer, 1)

dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", world_size=1, rank=0)
matrix = torch.empty(8, 8, device="cuda")
rest = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device="cuda")
attempts = {
    "torch": lambda: rest.clone(),
    "cuBLAS": lambda: matrix @ matrix,
    "Triton": lambda: kernel[(1,)](matrix),
    "NCCL": lambda: dist.all_reduce(matrix),
    "a wrong shape": lambda: matrix @ matrix[:3],
}
verdicts = {}
for name, attempt in attempts.items():
    try:
        attempt()
    except Exception as error:
        print(name, repr(error), file=sys.stderr)
        verdicts[name] = [is_out_of_gpu_memory(error), isinstance(error, torch.OutOfMemoryError)]
print(json.dumps(verdicts))
"""


def test_a_failed_allocation_is_recognised_in_every_library(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)  # Triton reads its source
    env = os.environ | {"STANDIN_MIB": "64"}
    output = subprocess.check_output([sys.executable, tmp_path / "script.py", tmp_path], cwd=ROOT, env=env)
    assert json.loads(output) == {
        "torch": [True, True],
        "cuBLAS": [True, False],
        "Triton": [True, False],
        "NCCL": [True, False],
        "a wrong shape": [False, False],
    }
