"""A step that is not finite, and running out of memory."""

import os

import pytest
import torch
import torch.distributed as dist
from transformers.models.llama.modeling_llama import LlamaMLP

from packing.core.errors import PackingError
from packing.engine.optimizer import Optimizer
from tests.support import steps_of
from tests.training.ranks import LocalContext, Run, assert_identical, patch_rank

pytestmark = pytest.mark.slow


def poison(*bad_steps):
    """Make the forward pass give NaN on the second rank alone, at the given steps."""
    make_steps = LocalContext.steps
    forward = LlamaMLP.forward

    def poisoned_steps(*arguments):
        for step in make_steps(*arguments):
            is_bad = step.info.number in bad_steps and dist.get_rank() == 1
            patch_rank(LlamaMLP, "forward", (lambda *inputs: forward(*inputs) * torch.nan) if is_bad else forward)
            yield step

    patch_rank(LocalContext, "steps", poisoned_steps)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_nan_on_one_rank_changes_no_weight_and_hangs_nothing(config, tmp_path, sharding):
    settings = (f"train.sharding={sharding}", "run.checkpoint_every=2", "run.keep_checkpoints=9")
    Run(config, tmp_path, *settings, ranks=2, stop_at=3, before=lambda: poison(3))
    assert_identical(tmp_path / "checkpoints/step-00000002", tmp_path / "checkpoints/step-00000003")

    run = Run(config, tmp_path, *settings, ranks=2)
    assert [loss is None for loss in run["loss"]] == [False, False, True, False]
    assert run["skipped_steps"] == [0, 0, 1, 1]
    skipped_rows = sorted(set(list(steps_of(run.job.spec))[2].packs.origins.tolist()))
    assert run["origins"] == [[run.job.spec.name_origin(*origin) for origin in skipped_rows]]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()  # which is not JSON


def test_several_nans_in_a_row_stop_the_run(config, tmp_path):
    settings = ("train.max_skipped_steps=2", "run.checkpoint_every=1")
    with pytest.raises(PackingError, match="2 steps in a row, up to step 4"):
        Run(config, tmp_path, *settings, ranks=2, before=lambda: poison(3, 4))
    assert max(os.listdir(tmp_path / "checkpoints")) == "step-00000002"


def test_running_out_of_memory_names_the_keys(config, tmp_path):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    with pytest.raises(PackingError, match=r"Out of GPU memory.*train\.activation_checkpointing"):
        Run(config, tmp_path, before=lambda: patch_rank(Optimizer, "step", run_out))
