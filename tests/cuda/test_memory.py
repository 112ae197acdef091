"""GPU memory at true widths. No test here reads a value, so on the stand-in they run with STANDIN_NO_VALUES."""

import gc
import subprocess
import sys

import pytest
import torch

from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import crowded_micro_batches, fullest_step, random_branches, random_packs
from packing.engine.settings import EngineSettings
from packing.engine.warm_up import try_and_compile
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.varlen import KERNELS
from packing.model.batch import make_batch
from packing.planner.process import planner
from packing.planner.tuning import gpu_of_the_ranks
from tests.cuda import standin
from tests.cuda.unchecked import GPU, take_step, unchecked_engine
from tests.engine.steps import SFT

pytestmark = [pytest.mark.gpu, pytest.mark.no_values]
TOKENS = 16384
VOCAB = 1024


def tensor_bytes(statistic):
    """Return the "current" or "peak" bytes that tensors have asked for.

    `memory_allocated` also counts up to 1 MB of each cached block that a tensor is given, so it depends on which
    tests this process has run before.
    """
    torch.cuda.init()
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


def peak_of(function):
    """Return the most bytes that tensors take while a function runs, beyond those that they took before."""
    gc.collect()
    before = tensor_bytes("current")
    torch.cuda.reset_peak_memory_stats()
    function()
    return tensor_bytes("peak") - before


def hard_micro_batches(sharing):
    """Make micro-batches that compute at most TOKENS. The trees have stems, or just too little to gain from them."""
    documents = [random_packs([length] * (TOKENS // length), VOCAB) for length in (2, 16, 63, 150, 8192)]
    shapes = ((4096, 438, 28), (112, 16, 1016), (7680, 512, 16), (8000, 64, 128), (250, 63, 256))
    trees = [random_branches(*sizes, VOCAB) for sizes in shapes]
    return documents + trees if sharing else documents


def attention_peak(packs, sharing):
    """Return the peak memory of attention's forward and backward, with the heads of an 8B model."""
    batch = make_batch(packs.ids, packs.labels, packs.lengths, GPU, share=sharing)
    shapes = [(batch.computed_tokens, heads, 128) for heads in (32, 8, 8)]
    states = [torch.empty(size, dtype=torch.bfloat16, device=GPU, requires_grad=True) for size in shapes]

    def attend():
        output = KERNELS["torch_varlen"](*states, batch.segments, AttentionOptions())
        output.backward(output)

    return peak_of(attend)


@pytest.mark.parametrize("sharing", [False, True])
def test_no_micro_batch_needs_more_for_attention_than_those_of_the_trial(sharing):
    tried = max(attention_peak(packs, sharing) for packs in crowded_micro_batches(TOKENS, 8192, sharing, VOCAB))
    peaks = [attention_peak(packs, sharing) for packs in hard_micro_batches(sharing)]
    print(f"\nAttention takes up to {max(peaks) / 1e9:.2f} GB, and {tried / 1e9:.2f} in the trial:", peaks)
    assert 0 < max(peaks) <= tried


@pytest.mark.parametrize("packs_per_step", [2, 4], ids=["one micro-batch", "two"])
def test_no_step_needs_more_than_the_trial(alone, packs_per_step):
    """With a small vocabulary and MLP, the peak is in attention."""
    config = shape("Qwen3-8B", num_hidden_layers=1, vocab_size=VOCAB, intermediate_size=256)
    settings = EngineSettings(8192, packs_per_step, forward_tokens=TOKENS, share_prefixes=True).untuned()
    engine = unchecked_engine(Blueprint(config), settings)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    try_and_compile(engine, SFT, trial=True)
    tried = tensor_bytes("peak")
    for packs in hard_micro_batches(sharing=True):
        take_step(engine, SFT, [packs] * (packs_per_step // 2))
    # A tree has more targets to account for, at some tens of bytes each, and the last layouts stay cached.
    assert tensor_bytes("peak") < tried + 8e6


def test_the_planned_peak_is_within_a_tenth_of_the_measured_one(alone):
    blueprint = Blueprint(shape("SmolLM2-135M"))
    # On the stand-in, test_at_size.py compares compiled steps with their plans.
    compiled = False if standin.is_active() else "auto"
    asked = EngineSettings(2048, 16, activation_checkpointing="selective", compile=compiled)
    with planner() as call:
        choice = call("packing.planner.search:choose", blueprint, asked, gpu_of_the_ranks(GPU)[0], "auto", 1, 8e9, SFT)

    def train():
        engine = unchecked_engine(blueprint, choice.settings)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            take_step(engine, SFT, fullest_step(engine.settings, 1, blueprint.source.vocab_size))

    measured = peak_of(train)
    print(f"\nPeak memory: {measured / 1e9:.2f} GB measured, {choice.peak_memory / 1e9:.2f} GB planned")
    assert measured == pytest.approx(choice.peak_memory, rel=0.1)


EXPANDABLE = """
import sys, torch
import torch.distributed as dist
from packing.engine import allocator

gpu = torch.device("cuda", 0)
dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", world_size=1, rank=0)
allocator.use_expandable_segments(gpu)
with allocator.with_memory_to_spare(gpu):
    values = torch.ones(8, device=gpu)
    dist.all_reduce(values)
values.cpu()
assert allocator.has_expandable_segments(gpu)
"""


def test_expandable_segments_can_be_switched_on_after_nccl_has_started(tmp_path):
    """As in a worker. It has a process of its own, since the settings would stay."""
    subprocess.run([sys.executable, "-c", EXPANDABLE, tmp_path], check=True)
