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
        run={"dir": "run", "checkpoint_every": 6, "max_failures": 1, "stall_timeout_s": 25},
    )
    log = tmp_path / "run/metrics.jsonl"

    def steps():
        return log.read_text().count("\n") if log.exists() else 0

    def go_on(command, count=14):
        goal = steps() + count
        command.until(lambda: steps() >= goal)
        command.look()

    with Command(tmp_path, "train", config) as first:
        go_on(first, 3)
        with pytest.raises(PackingError, match="still running"):
            packing.train(config, f"run.dir={tmp_path / 'run'}")
        first.alive("ray::MapWorker")[0].kill()
        go_on(first, 40)
        assert "Training failed" not in first.output  # Ray restarts an actor by itself
        for failures, (title, sent) in enumerate(
            [
                ("ray::RayTrainWorker", signal.SIGKILL),
                ("ray::_Feeder", signal.SIGKILL),
                ("ray::RayTrainWorker", signal.SIGSTOP),
            ],
            1,
        ):
            first.alive(title)[-1].send_signal(sent)
            first.until(lambda: first.output.count("Training failed") == failures)  # noqa: B023
            go_on(first)
        assert len(list((tmp_path / "run/logs").iterdir())) >= 2 and "The traceback is in" in first.output
        assert "the feeder died" in first.output and "hangs" in first.output
        workers = first.alive("ray::RayTrainWorker")
        while True:  # freeze the workers until they are caught in the middle of a save
            for worker in workers:
                worker.suspend()
            if any(
                not (mark.parent / "checkpoint.json").exists()
                for mark in (tmp_path / "run").glob("checkpoints/*/saving")
            ):
                break
            for worker in workers:
                worker.resume()
            time.sleep(0.01)
    (tmp_path / "run/checkpoints/checkpoint_manager_snapshot.json").write_text('{"cut')

    with Command(tmp_path, "train", config) as second:
        go_on(second, 3)
        os.killpg(second.process.pid, signal.SIGTERM)
        assert second.wait() == 128 + signal.SIGTERM, second.output
        assert not second.alive() and "damaged" not in second.output
    assert (tmp_path / f"run/checkpoints/step-{steps():08}/checkpoint.json").exists()

    config["train"]["max_steps"] = steps() + 5
    Run(config, tmp_path / "run", ranks=2)
    unbroken = Run(config, tmp_path / "unbroken", "run.checkpoint_every=999", ranks=2)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    for key in ("step", "batch_digest", "consumed_tokens", "source_tokens", "loss"):
        assert [line[key] for line in lines] == unbroken[key]
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_pack_resumes_after_a_kill_and_is_not_taken_for_finished(model, tmp_path):
    small_files = "from packing.stream import pack_output; pack_output._FILE_BYTES = 10_000"  # progress follows files
    code = f"{small_files}; from packing.cli import main; main()"
    program = [sys.executable, "-c", code]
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
        second.until(lambda: "tokens" in second.output and second.alive("ray::MapWorker"))
        second.alive("ray::MapWorker")[0].kill()
        assert second.wait() == 0, second.output
    assert "Resuming after" in second.output
    packs, counts = epoch_of(config)
    assert pq.read_table(tmp_path / "out")["input_ids"].combine_chunks().flatten().to_pylist() == packs.ids.tolist()
    manifest = json.loads((tmp_path / "out/_manifest.json").read_text())
    assert (manifest["rows"], manifest["tokens"], manifest["packs"]) == (12000, counts.tokens, len(packs))
    assert not record.exists()
