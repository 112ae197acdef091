"""A mixture's experts on cards for which torch has no grouped matmul."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

INTERPRETED = """
import torch
from packing.model.weights.experts.grouped import why_triton_fails

reason = why_triton_fails(torch.device("cpu"), torch.float32)
assert reason is None, reason
"""
BUILT = """
import torch
from packing.model.weights.experts import triton_kernels

rows = torch.empty(4096, 2048, dtype=torch.bfloat16, device="cuda")
ends = torch.empty(128, dtype=torch.int32, device="cuda")
output = triton_kernels.multiply(rows, rows.new_empty(128, 1536, 2048).mT, ends)
triton_kernels.outer_products(output, rows, ends)
"""


@pytest.mark.standin
@pytest.mark.no_values
def test_the_triton_kernels_equal_a_loop_when_interpreted():
    subprocess.run(
        [sys.executable, "-c", INTERPRETED], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.standin
@pytest.mark.no_values
@pytest.mark.parametrize("card", ["A100", "L4"])
def test_the_triton_kernels_build_and_fit_the_cards_shared_memory(card):
    subprocess.run([sys.executable, "-c", BUILT], cwd=ROOT, env=os.environ | {"STANDIN_GPU": card}, check=True)
