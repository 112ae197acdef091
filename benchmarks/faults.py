"""A soak of random kills, and what it costs to resume far into a corpus."""

import json
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import psutil

from benchmarks.common import DATA, MODEL, alternate, spread
from benchmarks.corpora import large_text
from benchmarks.tiny import tiny_model
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.placement import Pool
from packing.runtime.pipeline import ray_blocks
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import steps_from
from tests.processes import Command
from tests.support import config_of, spec_of, steps_of

KILLS = 30
VICTIMS = {"actor": "ray::MapWorker", "feeder": "ray::_Feeder", "worker": "ray::RayTrainWorker", "job": None}


def soak(_runs, scratch):
    """Seeded victims and delays. The run must end with the unbroken stream, each step once."""
    rng, killed = random.Random(0), Counter()
    sources = [{"path": str(DATA / "text" / name), "weight": 1} for name in ("eips.parquet", "peps.parquet")]
    train = {"workers": 2, "packs_per_step": 3, "max_steps": 10**6}
    run = {"dir": "run", "checkpoint_every": 3, "max_failures": 5}
    config = config_of(
        tiny_model(scratch / "model"), *sources, seq_len=32, block_bytes=2000, actors=1, train=train, run=run
    )
    log = scratch / "run/metrics.jsonl"

    def lines():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def one_life():
        with Command(scratch, "train", config) as command:
            while killed.total() < KILLS:
                goal = len(lines()) + rng.randint(1, 5)
                command.until(lambda: len(lines()) >= goal)  # noqa: B023
                time.sleep(rng.random() / 5)
                (victim,) = rng.choices(list(VICTIMS), [3, 3, 3, 1])
                command.look()
                if victim == "job":
                    killed[victim] += 1
                    return
                failures = command.output.count("Training failed")
                with suppress(psutil.NoSuchProcess, IndexError):
                    rng.choice(sorted(command.alive(VICTIMS[victim]), key=lambda each: each.pid)).kill()
                    killed[victim] += 1
                    if victim != "actor":
                        command.until(lambda: command.output.count("Training failed") > failures)  # noqa: B023

    while killed.total() < KILLS:
        one_life()
    steps = len(lines()) + 10
    with Command(scratch, "train", config, f"train.max_steps={steps}") as command:
        assert command.wait() == 0, command.output
    unbroken = [step.info for step, _ in zip(steps_of(spec_of(config), 3), range(steps), strict=False)]
    found = [(line["step"], line["batch_digest"], line["source_tokens"]) for line in lines()]
    assert found == [(info.number, info.digest, info.cursor.source_tokens) for info in unbroken], "something was lost"
    return {"survived": {name: spread([count]) for name, count in {**killed, "steps": steps}.items()}}


def seek(runs, scratch):
    """From a cursor to its first step, through the pipeline. The rest of a restart does not depend on the place."""
    spec = spec_of(config_of(MODEL, large_text(scratch, 32), seq_len=2048))

    addresses = [block.address for block in spec.plan.blocks(Address(), 1)]

    def first_step(block):
        cursor = replace(spec.start(), address=addresses[block], pack=3)
        began = time.perf_counter()
        steps = steps_from(spec, cursor, 8, 1, lambda address: ray_blocks(spec, address, 1, Pool(1, 1, restart=False)))
        next(steps)
        seconds = time.perf_counter() - began
        del steps
        time.sleep(2)  # its pipeline winds down
        return {"seconds": seconds}

    with EmbeddedRay() as ray:
        ray.start(4)
        first_step(0)
        return alternate({"early": lambda: first_step(5), "late": lambda: first_step(-5)}, max(runs, 5))
