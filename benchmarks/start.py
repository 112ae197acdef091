"""The time from the command to step 1, on 100,000 files in 50 sources; and again, as a resume."""

import json
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from benchmarks.common import ROOT, packing_command, take_turns
from benchmarks.corpora import paragraphs_shorter_than
from benchmarks.tiny import tiny_model

SOURCES = 50
FILES_PER_SOURCE = 2000
ROWS_PER_FILE = 20
ROWS_PER_GROUP = 2  # so the parquet files have a million row groups in all


def _write_file(path, texts):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=ROWS_PER_GROUP, write_statistics=False)
    else:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        path.write_bytes(zstandard.compress(lines.encode()))


def _write_sources(folder, extension):
    """Write the files, and return the config's sources. The first has nine tenths of the weight."""
    paragraphs = paragraphs_shorter_than(400)
    rng = np.random.default_rng(0)
    sources = []
    for source_number in range(SOURCES):
        source_folder = folder / f"s{source_number}"
        source_folder.mkdir(parents=True)
        for file_number in range(FILES_PER_SOURCE):
            texts = [paragraphs[index] for index in rng.integers(0, len(paragraphs), ROWS_PER_FILE)]
            _write_file(source_folder / f"{file_number:05}.{extension}", texts)
        sources.append({"path": str(source_folder), "weight": 0.902 if source_number == 0 else 0.002})
    return sources


def _count_lines(file):
    return file.read_text().count("\n") if file.exists() else 0


def _measure_until_step(command, metrics_file, step):
    """Time a command until it has logged a step. Memory is in proportional set sizes: a shared page counts once."""
    driver_peak = 0
    total_peak = 0
    began = time.perf_counter()
    driver = psutil.Popen([*command, f"train.max_steps={step}"], cwd=ROOT, stderr=subprocess.DEVNULL)
    while driver.poll() is None and _count_lines(metrics_file) < step:
        with suppress(psutil.Error):
            sizes = [process.memory_full_info().pss for process in [driver, *driver.children(recursive=True)]]
            driver_peak = max(driver_peak, sizes[0])
            total_peak = max(total_peak, sum(sizes))
        time.sleep(2)  # reading them takes a good part of a core
    seconds = time.perf_counter() - began
    assert driver.wait() == 0, f"{command} failed"
    return {"seconds": seconds, "driver_mb": driver_peak / 1e6, "all_processes_mb": total_peak / 1e6}


def _start_and_resume(name, sources, model, runs, scratch):
    run_folders = []

    def train_until(step):
        run_folder = run_folders[-1]
        config = {"model": {"name": model}, "data": {"sources": sources, "seq_len": 256}, "run": {"dir": run_folder}}
        return _measure_until_step(packing_command("train", config, scratch), run_folder / "metrics.jsonl", step)

    def start_new_run():
        run_folders.append(scratch / f"start-{name}-{len(run_folders)}")
        return train_until(step=1)

    def resume_last_run():
        return train_until(step=2)

    return take_turns({name: start_new_run, f"{name}, resumed": resume_last_run}, runs)


def start(runs, scratch):
    model = tiny_model(scratch / "tiny")
    parquet = _write_sources(scratch / "many-parquet", "parquet")
    jsonl = _write_sources(scratch / "many-jsonl.zst", "jsonl.zst")
    corpora = {"one file": [f"{parquet[0]['path']}/00000.parquet"], "parquet": parquet, "jsonl.zst": jsonl}
    results = {}
    for name, sources in corpora.items():
        results |= _start_and_resume(name, sources, model, runs, scratch)
    return results
