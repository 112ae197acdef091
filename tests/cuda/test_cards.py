"""Cards with less shared memory than an H100."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]
SCRIPT = """
import sys, torch
from packing.model.attention.varlen import KERNELS
from packing.model.attention.kernels import AttentionOptions
from tests.model.tiny import random_batch

size = int(sys.argv[1])
dtype = getattr(torch, sys.argv[2])
device = torch.device("cuda", 0)
states = [torch.empty(300, heads, size, dtype=dtype, device=device, requires_grad=True) for heads in (4, 2, 2)]
output = KERNELS["flex"](*states, random_batch([300], device).segments, AttentionOptions(softcap=50.0))
output.backward(output)
"""


@pytest.mark.parametrize(("card", "head_size", "dtype"), [("T4", 128, "float32"), ("L4", 256, "bfloat16")])
def test_flex_attention_builds_for_wide_heads(card, head_size, dtype):
    env = os.environ | {"STANDIN_GPU": card}
    subprocess.run([sys.executable, "-c", SCRIPT, str(head_size), dtype], cwd=ROOT, env=env, check=True)
