"""`auto` in a run. The CPU passes for a GPU of a few megabytes, so that the planner has to choose."""

import dataclasses
import re

import pytest
import torch

import packing
from packing.api.load_config import load_config
from packing.checkpoint.metrics_log import read_metrics
from packing.core.errors import PackingError, StepDown
from packing.engine.engine import Engine
from packing.planner import tuning
from packing.planner.gpus import GPUS
from packing.planner.process import TraceError, planner
from packing.runtime.placement import Demand, place_on_cluster
from packing.runtime.ray_train.supervisor import Patience, Supervisor
from packing.training import loop
from packing.training.worker import setup
from packing.training.worker.settings import engine_settings
from tests.pictures import chats, write_chats
from tests.planner.broken_torch import MISSING, break_torch_for_the_planner
from tests.support import config_of
from tests.training.ranks import Run, job_of, patch_rank


@pytest.fixture
def config(model, corpus):
    return config_of(model, corpus, train={"packs_per_step": 8, "max_steps": 4, "lr": 3e-3, "compile": False})


def pass_for_a_gpu():
    patch_rank(tuning, "gpu_of_the_ranks", lambda _device: (dataclasses.replace(GPUS["H100"], memory=1e8), 8e7))


def skip_the_planner(lower_limit):
    patch_rank(setup, "tune", lambda _blueprint, asked, *_: tuning.Tuning(asked.untuned(), lower_limit))


def run_short_of_memory(job, context, device):
    """The second rank alone runs out in the trial, while the first waits for it in a collective."""
    forward_backward = Engine.forward_backward

    def limited(self, work, *rest, **options):
        if torch.distributed.get_rank() == 1 and len(work.micro_batches[0].ids) > 64:
            raise torch.OutOfMemoryError
        return forward_backward(self, work, *rest, **options)

    pass_for_a_gpu()
    patch_rank(Engine, "forward_backward", limited)
    loop.run(job, context, device)


@pytest.mark.slow
def test_all_ranks_step_down_after_one_runs_out_of_memory_and_the_stream_is_unchanged(
    cluster, config, tmp_path, capsys
):
    config["train"] |= {"packs_per_step": 4, "max_steps": 2, "activation_checkpointing": False, "sharding": "fsdp"}
    job = job_of(config, f"run.dir={tmp_path / 'run'}", "train.workers=2", "train.use_gpu=false", "run.max_failures=0")
    placement = place_on_cluster(Demand.from_config(job.config))
    Supervisor(job, placement, f"{__name__}:run_short_of_memory", patience=Patience.from_config(job.config.run)).run()
    messages = capsys.readouterr().err
    assert re.findall(r"Settings: .*train.forward_tokens=(\d+)", messages) == ["128", "64"]
    assert messages.count("Out of GPU memory. The workers start again") == 1

    metrics = list(read_metrics(job.folder))
    undisturbed = Run(config, tmp_path / "undisturbed")
    assert [line["batch_digest"] for line in metrics] == undisturbed["batch_digest"]
    assert [line["loss"] for line in metrics] == pytest.approx(undisturbed["loss"], abs=1e-4)


@pytest.mark.parametrize(("lower_limit", "expected"), [(5e9, StepDown), (None, PackingError)])
def test_an_allocation_that_fails_in_another_library_is_handled_like_torchs(config, tmp_path, lower_limit, expected):
    def run_out_in_cublas():
        def fail(*_args, **_options):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

        skip_the_planner(lower_limit)
        patch_rank(Engine, "forward_backward", fail)

    with pytest.raises(PackingError, match="Out of GPU memory") as caught:
        Run(config, tmp_path, before=run_out_in_cublas)
    assert type(caught.value) is expected


@pytest.mark.slow
def test_without_a_private_name_of_torch_the_run_goes_on_with_safe_settings(config, tmp_path, monkeypatch):
    break_torch_for_the_planner(monkeypatch, tmp_path)
    run = Run(config, tmp_path / "run", ranks=2, before=pass_for_a_gpu)
    reason = f"The installed torch has no {MISSING}"
    assert re.search(f"Could not estimate memory: {reason}.* Using FSDP and full activation checkpointing", run.notices)
    assert "train.sharding=fsdp train.activation_checkpointing=true train.forward_tokens=64" in run.notices
    assert run["step"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("ranks", "overrides", "used"),
    [
        (1, [], "full activation checkpointing"),
        (2, ["train.activation_checkpointing=false"], "FSDP and no activation checkpointing"),
    ],
)
def test_after_a_failed_trace_the_warning_names_the_settings_in_use(config, tmp_path, ranks, overrides, used):
    def without_a_planner():
        def fail():
            raise TraceError("It reads a value")

        pass_for_a_gpu()
        patch_rank(tuning, "planner", fail)

    run = Run(config, tmp_path, *overrides, ranks=ranks, before=without_a_planner)
    assert f"Warning: Could not estimate memory: It reads a value. Using {used}.\n" in run.notices


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (("json:loads", "{"), r"cannot be traced without weights: JSONDecodeError at decoder\.py:\d+"),
        (("os:_exit", 3), "process ended with status 3"),
        (("builtins:id", lambda: None), "cannot be sent to the planner's process"),
    ],
    ids=["exception", "death", "unpicklable"],
)
def test_any_failure_of_the_planners_process_is_a_trace_error(request_, message):
    with pytest.raises(TraceError, match=message), planner() as call:
        call(*request_)


def test_the_trial_follows_micro_batches_of_images_with_crowded_ones_of_text(vlm, tmp_path):
    def log_micro_batches():
        forward_backward = Engine.forward_backward

        def logging(self, work, *rest, **options):
            with (tmp_path / "tried").open("a") as file:
                print([(len(packs.lengths), bool(packs.images)) for packs in work.micro_batches], file=file)
            return forward_backward(self, work, *rest, **options)

        skip_the_planner(lower_limit=5e9)
        patch_rank(Engine, "forward_backward", logging)

    source = write_chats(tmp_path / "chats.parquet", chats(20))
    config = config_of(vlm("LLaVA"), source, seq_len=128, train={"packs_per_step": 4, "max_steps": 1})
    run = Run(config, tmp_path / "run", "model.projector=full", ranks=2, before=log_micro_batches)
    assert (tmp_path / "tried").read_text().startswith("[(1, True), (1, True), (8, False), (12")
    assert run["step"] == [1]


def test_on_a_cpu_auto_is_the_plain_step(config, tmp_path):
    expected = "train.sharding=ddp train.activation_checkpointing=false train.forward_tokens=64 train.compile=false"
    assert f"Settings: {expected}" in Run(config, tmp_path, "train.compile=auto").notices


def test_only_a_split_that_is_left_out_may_be_raised(config):
    loaded_twice = load_config(load_config(config, ["train.sequence_parallel=1"]))
    assert engine_settings(loaded_twice).may_split == ("expert_parallel",)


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
