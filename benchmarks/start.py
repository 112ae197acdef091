"""From the command to step 1, on 100,000 files in 50 sources; and again, as a resume."""

import json
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from benchmarks.common import ROOT, alternate, command
from benchmarks.corpora import TEXT
from benchmarks.tiny import tiny_model

SOURCES, FILES, GROUPS = 50, 2000, 10


def _corpus(folder, ending):
    """Twenty rows a file. The parquet files have a million row groups in all."""
    texts = [each for text in pq.read_table(TEXT)["text"].to_pylist() for each in text.split("\n\n") if len(each) < 400]
    rng = np.random.default_rng(0)
    for source in range(SOURCES):
        (folder / f"s{source}").mkdir(parents=True)
        for file in range(FILES):
            rows, path = [texts[i] for i in rng.integers(0, len(texts), 20)], folder / f"s{source}/{file:05}.{ending}"
            if ending == "parquet":
                pq.write_table(pa.table({"text": rows}), path, row_group_size=20 // GROUPS, write_statistics=False)
            else:
                path.write_bytes(zstandard.compress("".join(json.dumps({"text": e}) + "\n" for e in rows).encode()))
    return [{"path": str(folder / f"s{each}"), "weight": 0.002 if each else 0.902} for each in range(SOURCES)]


def _to_step(words, metrics, step):
    """Proportional set sizes, which count a shared page once."""
    began, driver, every = time.perf_counter(), 0, 0
    process = psutil.Popen([*words, f"train.max_steps={step}"], cwd=ROOT, stderr=subprocess.DEVNULL)
    while process.poll() is None and (not metrics.exists() or metrics.read_text().count("\n") < step):
        with suppress(psutil.Error):
            sizes = [each.memory_full_info().pss for each in [process, *process.children(recursive=True)]]
            driver, every = max(driver, sizes[0]), max(every, sum(sizes))
        time.sleep(2)  # reading them takes a good part of a core
    seconds = time.perf_counter() - began
    assert process.wait() == 0, f"{words} failed"
    return {"seconds": seconds, "driver_mb": driver / 1e6, "all_processes_mb": every / 1e6}


def start(runs, scratch):
    model, results = tiny_model(scratch / "tiny"), {}
    corpora = {ending: _corpus(scratch / f"many-{ending}", ending) for ending in ("parquet", "jsonl.zst")}
    for name, sources in {"one file": [f"{corpora['parquet'][0]['path']}/00000.parquet"], **corpora}.items():
        folders = []

        def measure(step, sources=sources, folders=folders, name=name):
            folders += [scratch / f"start-{name}-{len(folders)}"] * (step == 1)
            config = {
                "model": {"name": model},
                "data": {"sources": sources, "seq_len": 256},
                "run": {"dir": folders[-1]},
            }
            return _to_step(command("train", config, scratch), folders[-1] / "metrics.jsonl", step)

        results |= alternate({name: lambda m=measure: m(1), f"{name}, resumed": lambda m=measure: m(2)}, runs)
    return results
