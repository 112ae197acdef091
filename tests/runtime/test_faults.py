"""Real processes, killed by their ids."""

import json
import os
import signal
import sys
import time

import pyarrow.parquet as pq
import pytest

import packing
from packing.core.errors import PackingError
from tests.model.tiny import tiny_model
from tests.processes import Command
from tests.support import config_of, epoch_of, sentences, spec_of, write
from tests.training.ranks import Run, assert_identical

pytestmark = pytest.mark.slow

WORKER = "ray::RayTrainWorker"
FEEDER = "ray::_Feeder"
TOKENIZER_ACTOR = "ray::MapWorker"
CHECKPOINT_EVERY = 4

# The command, with watchdogs whose clock is an hour ahead for each byte of the file `hours`. So the test need not wait
# for a hang to be noticed, and a busy machine is never taken for one.
WITH_A_CLOCK_TO_SET = """
import os, time, types
from packing.cli import main
from packing.runtime.ray_train import watchdogs
watchdogs.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * os.path.getsize("hours"))
main()
"""
# So that `pack` has whole files after a moment.
WITH_SMALL_FILES = """
from packing.cli import main
from packing.stream.pack import output
assert output._FILE_BYTES
output._FILE_BYTES = 10_000
main()
"""


class Training(Command):
    """`packing train` into the folder `run`."""

    def __init__(self, folder, config):
        self.run_dir = folder / "run"
        self.hours = folder / "hours"
        self.hours.write_text("")
        super().__init__(folder, "train", config, program=[sys.executable, "-c", WITH_A_CLOCK_TO_SET])

    @property
    def steps(self):
        metrics = self.run_dir / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    @property
    def failures(self):
        return self.output.count("Training failed")

    def train_for(self, steps):
        goal = self.steps + steps
        self.until(lambda: self.steps >= goal)
        self.look()

    def recover_from(self, sent, title):
        """Send a signal to a process, and wait until the run has failed and has then saved a new checkpoint."""
        failures_before = self.failures
        self.alive(title)[-1].send_signal(sent)

        def has_failed():
            if sent == signal.SIGSTOP:
                with self.hours.open("a") as hours:
                    hours.write("+")
            return self.failures > failures_before

        self.until(has_failed)
        self.train_for(2 * CHECKPOINT_EVERY + 2)  # a save ends, at the latest, when the next begins
        assert self.failures == failures_before + 1

    def freeze_in_a_save(self):
        """Suspend the workers at a moment when a checkpoint has been begun and is not complete."""
        workers = self.alive(WORKER)
        while True:
            for worker in workers:
                worker.suspend()
            begun = [mark.parent for mark in self.run_dir.glob("checkpoints/*/saving")]
            if any(not (folder / "checkpoint.json").exists() for folder in begun):
                return
            for worker in workers:
                worker.resume()
            time.sleep(0.01)


@pytest.mark.timeout(900)  # five starts of Ray Train, which take minutes on a busy machine
def test_a_run_survives_every_fault_and_ends_with_the_unbroken_runs_bits(model, tmp_path):
    tiny_model("llama", vocab_size=320, attention_dropout=0.1).save_pretrained(tmp_path / "model")
    sources = [
        {"path": write(tmp_path / f"{i}.parquet", 40, text=sentences(3000 // i, i)), "weight": i} for i in (1, 2)
    ]
    config = config_of(
        {"name": str(tmp_path / "model"), "tokenizer": str(model), "dtype": "float32"},
        *sources,
        block_bytes=1000,
        actors=1,
        # How many steps pass before a fault shows depends on the machine, so the limit is set once all have healed.
        train={"workers": 2, "packs_per_step": 3, "max_steps": 10**6, "lr": 1e-3, "schedule": "constant", "warmup": 6},
        run={
            "dir": "run",
            "checkpoint_every": CHECKPOINT_EVERY,
            "max_failures": 1,
            "stall_timeout_s": 1800,
            "wait_for_nodes_s": 10**6,
        },
    )
    run_dir = tmp_path / "run"

    with Training(tmp_path, config) as first:
        first.train_for(3)
        with pytest.raises(PackingError, match="still running"):
            packing.train(config, f"run.dir={run_dir}")

        (actor,) = first.alive(TOKENIZER_ACTOR)
        actor.kill()
        first.until(lambda: set(first.alive(TOKENIZER_ACTOR)) - {actor})
        first.train_for(3)
        assert first.failures == 0  # Ray restarts an actor by itself

        first.recover_from(signal.SIGKILL, WORKER)
        first.recover_from(signal.SIGKILL, FEEDER)
        first.recover_from(signal.SIGSTOP, WORKER)
        assert len(list((run_dir / "logs").iterdir())) >= 2 and "The traceback is in" in first.output
        assert "the feeder died" in first.output and "hangs" in first.output
        first.freeze_in_a_save()  # and then all its processes are killed
    (run_dir / "checkpoints/checkpoint_manager_snapshot.json").write_text('{"cut')

    with Training(tmp_path, config) as second:
        second.train_for(3)
        os.killpg(second.process.pid, signal.SIGTERM)
        assert second.wait() == 128 + signal.SIGTERM, second.output
        assert not second.alive() and "damaged" not in second.output
    assert (run_dir / f"checkpoints/step-{second.steps:08}/checkpoint.json").exists()

    config["train"]["max_steps"] = second.steps + 5
    finished = Run(config, run_dir, ranks=2)
    unbroken = Run(config, tmp_path / "unbroken", "run.checkpoint_every=999", ranks=2)
    assert finished["step"] == list(range(1, config["train"]["max_steps"] + 1))
    assert (run_dir / "metrics.jsonl").read_text().count("\n") == config["train"]["max_steps"]
    for key in ("batch_digest", "consumed_tokens", "source_tokens", "loss"):
        assert finished[key] == unbroken[key]
    assert_identical(run_dir, tmp_path / "unbroken")


def test_pack_resumes_after_a_kill_and_is_not_taken_for_finished(model, tmp_path):
    program = [sys.executable, "-c", WITH_SMALL_FILES]
    config = config_of(model, write(tmp_path / "a.parquet", 100, text=sentences(12000)), block_bytes=2000, actors=1)
    record = tmp_path / "out/_unfinished.json"
    with Command(tmp_path, "pack", config, "--out", "out", program=program) as first:
        first.until(lambda: record.exists() and json.loads(record.read_text())["cursor"]["packs"])
        first.process.kill()  # the driver alone: its Ray must follow it
        first.process.wait()
        while first.alive():
            time.sleep(0.1)
    with pytest.raises(PackingError, match="unfinished"):
        spec_of(config_of(model, tmp_path / "out"))
    with Command(tmp_path, "pack", config, "--out", "out", program=program) as second:
        second.until(lambda: "tokens" in second.output and second.alive(TOKENIZER_ACTOR))
        second.alive(TOKENIZER_ACTOR)[0].kill()
        assert second.wait() == 0, second.output
    assert "Resuming after" in second.output
    packs, counts = epoch_of(config)
    assert pq.read_table(tmp_path / "out")["input_ids"].combine_chunks().flatten().to_pylist() == packs.ids.tolist()
    manifest = json.loads((tmp_path / "out/_manifest.json").read_text())
    assert (manifest["rows"], manifest["tokens"], manifest["packs"]) == (12000, counts.tokens, len(packs))
    assert not record.exists()
