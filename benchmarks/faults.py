"""A soak test of random kills, and what it costs to resume far into a corpus."""

import json
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import psutil

from benchmarks.common import DATA, MODEL, spread, take_turns
from benchmarks.corpora import large_text
from benchmarks.tiny import tiny_model
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.pipeline import ray_blocks
from packing.runtime.placement import Pool
from packing.stream.cursor import Address
from packing.stream.local import steps_from
from tests.processes import Command
from tests.support import config_of, spec_of, steps_of

KILLS = 30
PACKS_PER_STEP = 3
VICTIM_WEIGHTS = {"actor": 3, "feeder": 3, "worker": 3, "job": 1}
PROCESS_TITLES = {"actor": "ray::MapWorker", "feeder": "ray::_Feeder", "worker": "ray::RayTrainWorker"}


def _logged_steps(scratch):
    """Read the run's metrics, without a last line that is still being written."""
    log = scratch / "run/metrics.jsonl"
    if not log.exists():
        return []
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def _wait_for_steps(command, scratch, count):
    goal = len(_logged_steps(scratch)) + count
    command.until(lambda: len(_logged_steps(scratch)) >= goal)


def _kill_one(command, victim, rng, kills):
    """Kill one of the job's own processes of this kind, if any is alive, and wait until the job has noticed."""
    failures_before = command.output.count("Training failed")
    candidates = sorted(command.alive(PROCESS_TITLES[victim]), key=lambda process: process.pid)
    if not candidates:
        return
    with suppress(psutil.NoSuchProcess):
        rng.choice(candidates).kill()
        kills[victim] += 1
        if victim != "actor":  # Ray Data replaces an actor, and training goes on
            command.until(lambda: command.output.count("Training failed") > failures_before)


def _run_under_kills(scratch, config, rng, kills):
    """Start the job, and kill parts of it until there have been enough kills, or the victim is the whole job."""
    with Command(scratch, "train", config) as command:
        while kills.total() < KILLS:
            _wait_for_steps(command, scratch, rng.randint(1, 5))
            time.sleep(rng.random() / 5)
            (victim,) = rng.choices(list(VICTIM_WEIGHTS), list(VICTIM_WEIGHTS.values()))
            command.look()
            if victim == "job":
                kills[victim] += 1
                return  # leaving the `with` block kills it
            _kill_one(command, victim, rng, kills)


def soak(_runs, scratch):
    """Kill seeded victims after seeded delays. The run must still log each step of the unbroken stream once."""
    sources = [{"path": str(DATA / "text" / name), "weight": 1} for name in ("eips.parquet", "peps.parquet")]
    config = config_of(
        tiny_model(scratch / "model"),
        *sources,
        seq_len=32,
        block_bytes=2000,
        actors=1,
        train={"workers": 2, "packs_per_step": PACKS_PER_STEP, "max_steps": 10**6},
        run={"dir": "run", "checkpoint_every": 3, "max_failures": 5},
    )
    rng = random.Random(0)
    kills = Counter()
    while kills.total() < KILLS:
        _run_under_kills(scratch, config, rng, kills)

    steps = len(_logged_steps(scratch)) + 10
    with Command(scratch, "train", config, f"train.max_steps={steps}") as command:
        assert command.wait() == 0, command.output
    unbroken = [step.info for step in islice(steps_of(spec_of(config), PACKS_PER_STEP), steps)]
    expected = [(info.number, info.digest, info.cursor.source_tokens) for info in unbroken]
    logged = [(line["step"], line["batch_digest"], line["source_tokens"]) for line in _logged_steps(scratch)]
    assert logged == expected, "something was lost"
    return {"survived": {name: spread([count]) for name, count in {**kills, "steps": steps}.items()}}


def seek(runs, scratch):
    """Time the pipeline from a cursor to its first step. The rest of a restart does not depend on the place."""
    spec = spec_of(config_of(MODEL, large_text(scratch, 32), seq_len=2048))
    addresses = [block.address for block in spec.mixture.blocks(Address(), epochs=1)]
    packed_from = partial(ray_blocks, spec, epochs=1, pool=Pool(1, 1, restart=False))

    def time_first_step(block_number):
        cursor = replace(spec.start(), address=addresses[block_number], pack=3)
        began = time.perf_counter()
        steps = steps_from(spec, cursor, packs_per_step=8, epochs=1, packed_from=packed_from)
        next(steps)
        seconds = time.perf_counter() - began
        del steps
        time.sleep(2)  # its pipeline winds down
        return {"seconds": seconds}

    with EmbeddedRay() as embedded:
        embedded.start(cpus=4)
        time_first_step(0)  # the first pipeline also starts Ray Data
        contenders = {"early": partial(time_first_step, 5), "late": partial(time_first_step, -5)}
        return take_turns(contenders, max(runs, 5))
