"""`packing.Engine` with several workers, on the Ray that the tests share."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from packing import PackingError
from tests.processes import Command, alive
from tests.training.own_loop.plain import assert_same_log_probs, engine_of, exported_weights, rollouts

ROWS = rollouts(prompts=5)
PAIRS = [{"prompt": "the cat", "chosen": " sat on the mat", "rejected": " flew"}]


def train(engine):
    """Take a step of several calls, one of which has fewer rows than there are ranks. Return the figures."""
    calls = [(ROWS[:1], "sft"), (ROWS, "grpo"), (PAIRS, "dpo"), ([], "sft")]
    losses = [engine.forward_backward(rows, objective)["loss"] for rows, objective in calls]
    return [*losses, engine.optim_step(lr=1e-3)["grad_norm"]]


def assert_same_rollouts(on_ray, alone):
    """Check that the same seed gives the same answers, also with fewer prompts than ranks."""
    for prompts in (["the cat", "a red dog sat", "the mat"], ["the cat"]):
        actual = on_ray.generate(prompts, n=2, max_tokens=4, seed=3, as_chat=False)
        expected = alone.generate(prompts, n=2, max_tokens=4, seed=3, as_chat=False)
        assert [row["input_ids"] for row in actual] == [row["input_ids"] for row in expected]
        for row, expected_row in zip(actual, expected, strict=True):
            assert row["old_log_probs"] == pytest.approx(expected_row["old_log_probs"], abs=1e-4)


def worker_processes(engine):
    def tell_pid(log_probs, targets, step):
        return 0 * log_probs.sum(), {f"pid {os.getpid()}": 0}

    names = engine.forward_backward(ROWS, tell_pid)
    engine.zero_grad()
    return [psutil.Process(int(name.split()[1])) for name in names if name.startswith("pid ")]


def test_ddp_workers_train_as_one_does_and_get_over_a_bad_function_and_a_death(cluster, engine, model, tmp_path):
    def fail_on_one_rank(log_probs, targets, step):
        return log_probs.sum() / (1 / dist.get_rank())

    with engine_of(model, "train.workers=2", "data.chat_template=alpaca") as on_ray:
        assert train(on_ray) == pytest.approx(train(engine), rel=1e-4)
        with pytest.raises(PackingError, match="fail_on_one_rank raised ZeroDivisionError"):
            on_ray.forward_backward(ROWS, fail_on_one_rank)
        on_ray.forward_backward(ROWS, lambda log_probs, *_: log_probs.sum() * torch.nan)
        assert on_ray.optim_step()["skipped"]
        assert train(on_ray) == pytest.approx(train(engine), rel=1e-4)
        assert_same_log_probs(on_ray.log_probs(ROWS), engine.log_probs(ROWS), tolerance=1e-4)
        assert_same_rollouts(on_ray, engine)

        save = on_ray.save(tmp_path)
        expected = train(on_ray)
        first_workers = worker_processes(on_ray)
        first_workers[1].send_signal(signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(PackingError, match=r"Worker \d died.*engine.load"):
                on_ray.log_probs(ROWS)
        on_ray.load(save)
        assert on_ray.step == 2
        assert train(on_ray) == expected
        workers = first_workers + worker_processes(on_ray)
    assert len(workers) == 4 and not alive(workers)


def test_fsdp_workers_go_on_from_the_save_of_one_and_one_from_theirs(cluster, engine, model, tmp_path):
    def run_out_of_memory_on_one_rank(log_probs, targets, step):
        if dist.get_rank():
            raise torch.OutOfMemoryError
        return log_probs.sum()

    train(engine)
    with engine_of(model, "train.workers=2", "train.sharding=fsdp", "data.chat_template=alpaca") as on_ray:
        on_ray.load(engine.save(tmp_path / "one"))
        for _ in range(2):
            assert train(on_ray) == pytest.approx(train(engine), rel=1e-4)
        assert_same_log_probs(on_ray.log_probs(ROWS[:1]), engine.log_probs(ROWS[:1]), tolerance=1e-4)
        assert_same_rollouts(on_ray, engine)
        weights = exported_weights(on_ray, tmp_path / "several")
        engine.load(on_ray.save(tmp_path / "two"))
        assert train(on_ray) == pytest.approx(train(engine), rel=1e-4)
        with pytest.raises(PackingError, match=r"Out of GPU memory\. From now on, .*engine\.load"):
            on_ray.forward_backward(ROWS, run_out_of_memory_on_one_rank)
    engine.load(tmp_path / "two")
    torch.testing.assert_close(weights, exported_weights(engine, tmp_path / "alone"), atol=0, rtol=0)


CALLER = """
import sys, time
import packing, torch
rows = [{"text": "the cat sat"}]
one = packing.Engine("config.yaml")
expected = one.forward_backward(rows)["loss"]
assert "ray" not in sys.modules and not torch.distributed.is_initialized()
two = packing.Engine("config.yaml", "train.workers=2")
assert abs(two.forward_backward(rows)["loss"] - expected) < 1e-5
print("both have trained", flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_only_several_workers_start_ray_and_nothing_outlives_a_killed_caller(model, tmp_path):
    config = {"model": {"name": str(model), "dtype": "float32"}, "data": {"seq_len": 32}}
    with Command(tmp_path, "", config, program=[sys.executable, "-c", CALLER], watch_addresses=True) as caller:
        caller.until(lambda: "both have trained" in caller.output)
        caller.look()
        assert len(caller.alive("ray::EngineActor")) == 2
        assert caller.addresses <= {"127.0.0.1", "::1"}
        caller.process.kill()
        deadline = time.monotonic() + 30
        while caller.alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not caller.alive()
