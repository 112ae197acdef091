"""`auto` in a run. The CPU passes for a GPU of a few megabytes, so that the planner has to choose."""

import dataclasses
import re

import pytest
import torch

import packing
from packing.checkpoint.run_folder import describe_run
from packing.checkpoint.metrics_log import read_metrics
from packing.config.loading import load_config
from packing.core.errors import PackingError, StepDown
from packing.engine.engine import TrainStep
from packing.engine.settings import EngineSettings
from packing.planner import tuning
from packing.planner.gpus import GPUS
from packing.planner.process import TraceError
from packing.runtime.cluster import cluster_placement
from packing.runtime.ray_train.supervisor import Supervisor
from packing.training import loop
from tests.pictures import chats, write_chats
from tests.support import config_of
from tests.training.ranks import Run, job_of


@pytest.fixture
def config(model, corpus):
    return config_of(model, corpus, train={"packs_per_step": 8, "max_steps": 4, "lr": 3e-3, "compile": False})


def pass_for_a_gpu():
    tuning.gpu_of_the_ranks = lambda device: (dataclasses.replace(GPUS["H100"], memory=1e8), 8e7)


def run_short_of_memory(job, context, device):
    """The second rank alone runs out in the trial, while the first waits for it in a collective."""
    pass_for_a_gpu()
    backward = TrainStep.backward

    def limited(self, work, *rest):
        if torch.distributed.get_rank() == 1 and len(work.micro_batches[0].ids) > 128:
            raise torch.OutOfMemoryError
        return backward(self, work, *rest)

    TrainStep.backward = limited
    loop.run(job, context, device)


@pytest.mark.extended
def test_all_ranks_step_down_after_one_runs_out_of_memory_and_the_stream_is_unchanged(
    cluster, config, tmp_path, capsys
):
    settings = ("train.workers=2", "train.use_gpu=false", "run.max_failures=0", "train.activation_checkpointing=false")
    job = job_of(config, f"run.dir={tmp_path / 'run'}", *settings, "train.sharding=fsdp")
    describe_run(job.folder, job.config)
    Supervisor(job, cluster_placement(job.config), f"{__name__}:run_short_of_memory").run()
    said = capsys.readouterr().err
    assert re.findall(r"Settings: .*train.forward_tokens=(\d+)", said) == ["256", "128"]
    assert said.count("Out of GPU memory. The workers start again") == 1
    lines, plain = list(read_metrics(job.folder)), Run(config, tmp_path / "plain")
    assert [line["batch_digest"] for line in lines] == plain["batch_digest"]
    assert [line["loss"] for line in lines] == pytest.approx(plain["loss"], abs=1e-4)


@pytest.mark.parametrize(("lower_limit", "expected"), [(5e9, StepDown), (None, PackingError)])
def test_an_allocation_that_fails_in_another_library_is_handled_like_torchs(config, tmp_path, lower_limit, expected):
    def run_out_in_cublas():
        def fail(*_):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

        loop.tune = lambda _blueprint, asked, *_: tuning.Tuning(asked.untuned(), lower_limit)
        TrainStep.backward = fail

    with pytest.raises(PackingError, match="Out of GPU memory") as caught:
        Run(config, tmp_path, before=run_out_in_cublas)
    assert type(caught.value) is expected


def test_a_model_that_cannot_be_traced_gets_the_lightest_settings(config, tmp_path):
    def without_a_planner():
        def fail():
            raise TraceError("It reads a value.")

        pass_for_a_gpu()
        tuning.planner = fail

    notices = Run(config, tmp_path, ranks=2, before=without_a_planner).notices
    assert "needs the least memory. It reads a value." in notices
    assert "train.sharding=fsdp train.activation_checkpointing=true train.forward_tokens=64" in notices


def test_the_trial_follows_micro_batches_of_images_with_crowded_ones_of_text(vlm, tmp_path):
    def try_and_tell():
        backward = TrainStep.backward

        def telling(self, work, *rest):
            self.log(f"Tried {[(len(packs.lengths), bool(packs.images)) for packs in work.micro_batches]}")
            return backward(self, work, *rest)

        loop.tune = lambda _blueprint, asked, *_: tuning.Tuning(asked.untuned(), lower_limit=5e9)
        TrainStep.backward = telling

    source = write_chats(tmp_path / "chats.parquet", chats(20))
    config = config_of(vlm("LLaVA"), source, seq_len=128, train={"packs_per_step": 4, "max_steps": 1})
    run = Run(config, tmp_path / "run", "model.projector=full", ranks=2, before=try_and_tell)
    assert "Tried [(1, True), (1, True), (8, False), (12" in run.notices and len(run["loss"]) == 1


def test_on_a_cpu_auto_is_the_plain_step(config, tmp_path):
    expected = "train.sharding=ddp train.activation_checkpointing=false train.forward_tokens=64 train.compile=false"
    assert f"Settings: {expected}" in Run(config, tmp_path, "train.compile=auto").notices


def test_only_a_split_that_is_left_out_may_be_raised(config):
    settings = EngineSettings.of(load_config(load_config(config, ["train.sequence_parallel=1"])))
    assert settings.may_split == ("expert_parallel",)


def test_your_own_loop_takes_auto_as_one_pack_to_a_batch(config):
    assert len(next(iter(packing.Batches(config))).batches) == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.compile=maybe"], "train.compile: should be true, false or auto"),
        (["train.activation_checkpointing=2"], "should be true, false or auto or selective"),
        (["train.forward_tokens=true"], "train.forward_tokens: should be a number from 1, null or auto"),
        (["train.forward_tokens=8"], "below data.seq_len"),
        (["train.expert_parallel=2", "train.sharding=ddp"], "train.expert_parallel needs train.sharding=fsdp"),
        (["train.expert_parallel=4", "train.shard_group=2"], "should divide train.shard_group"),
    ],
)
def test_a_bad_setting_is_named(config, overrides, message):
    with pytest.raises(PackingError, match=message):
        load_config(config, overrides)
