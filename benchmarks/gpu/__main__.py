"""python -m benchmarks.gpu [CASE ...] [--toy] [--out FILE]

The training step on one GPU: measured beside planned, and beside padded batches and transformers' own packed path.
It needs torch, transformers, numpy, pyarrow and xxhash, and neither Ray nor a network; peft, bitsandbytes and torchao
add rows. Every contender has the same random float32 weights, computes in bfloat16, clips the gradient and takes a
fused AdamW step, on the same documents. The learning rate is 0, so all must find the same loss.
"""

import argparse
import importlib.util
import json
import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.cases import CASES, model_config
from benchmarks.gpu.data import make_steps
from benchmarks.gpu.one_rank import FreshRanks
from benchmarks.gpu.ours import measure_ours, plan_in_planner_process
from benchmarks.gpu.peers import choose_peers, measure_peer
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings
from packing.model.devices import compute_dtype
from packing.planner.gpus import GPUS
from packing.planner.tuning import gpu_of_the_ranks

_LAST_START_S = 390  # no contender starts later, so that the whole ends within 8 minutes


def _missing_package(case, settings):
    """Name the optional package that a contender needs, if it is not installed."""
    if case.adapter and not importlib.util.find_spec("peft"):
        return "peft"
    if case.quantized and not importlib.util.find_spec("bitsandbytes"):
        return "bitsandbytes"
    if settings.get("float8") and not importlib.util.find_spec("torchao"):
        return "torchao"
    return None


def _measure_when_planned(ranks, blueprint, planning, steps):
    return ranks.call(measure_ours, blueprint, planning.result(), steps)


def make_contenders(case_names, device, toy, threads):
    """Return, by case and label, the function that measures a contender. All plans start now, on the host's cores."""
    ranks = FreshRanks(device, "benchmarks.gpu.ours")
    gpus = ranks.call(gpu_of_the_ranks)
    gpu = gpus[0] if gpus else GPUS["H100"]
    dtype = str(compute_dtype("auto", device)).removeprefix("torch.")
    contenders = {}
    for name in case_names:
        case = CASES[name]
        seq_len = 1024 if toy else case.seq_len
        config = model_config(case, toy)
        blueprint = Blueprint(config, adapter=case.adapter, quantized=case.quantized)
        steps = make_steps(case.data, 2 if toy else 6, case.packs_per_step, seq_len, config.vocab_size)
        for label, settings in case.ours.items():
            if package := _missing_package(case, settings):
                print(f"{name}, {label}: left out, since {package} is not installed", flush=True)
                continue
            asked = EngineSettings(seq_len, case.packs_per_step, **settings)
            if device.type == "cpu":
                asked = asked.updated(compile=False)
            planning = threads.submit(plan_in_planner_process, blueprint, asked, gpu, dtype, steps[1:])
            contenders[name, label] = partial(_measure_when_planned, ranks, blueprint, planning, steps)
        for label, peer in choose_peers(case, device).items():
            contenders[name, label] = partial(ranks.call, measure_peer, blueprint, peer, steps)
    return contenders


def _measure_or_say_why_not(contender, elapsed_s):
    if elapsed_s > _LAST_START_S:
        return {"notes": "left out, for lack of time"}
    try:
        return contender()
    except Exception as error:  # one failure should not cost the other figures
        traceback.print_exc()
        return {"failed": True, "notes": f"FAILED: {error!r:.400}"}


def benchmark(case_names, device, toy, out):
    """Measure every contender. `out` is rewritten after each, so a command that is cut off keeps what it has."""
    began = time.monotonic()
    results = {name: {} for name in case_names}
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as threads:
        for (name, label), contender in make_contenders(case_names, device, toy, threads).items():
            row = _measure_or_say_why_not(contender, time.monotonic() - began)
            results[name][label] = row
            print(f"{time.monotonic() - began:4.0f} s  {name}, {label}: {row.get('notes', 'measured')}", flush=True)
            out.write_text(json.dumps(results | {"machine": machine}, indent=2) + "\n")
        threads.shutdown(cancel_futures=True)  # the plans of what was left out
    return results


def _format_cell(row, column):
    if column not in row:
        return " " * 20
    decimals = 0 if "tokens" in column else 3
    return f"{row[column]:20,.{decimals}f}"


def print_table(results):
    columns = ("tokens_per_s", "planned_tokens_per_s", "peak_gb", "planned_gb", "reserved_gb", "loss")
    print(f"\n{'measured, unless planned':40}", *(f"{column:>20}" for column in columns))
    for name, rows in results.items():
        for label, row in rows.items():
            why_not_measured = "" if "loss" in row else row["notes"]
            print(f"{name}, {label}".ljust(40), *(_format_cell(row, column) for column in columns), why_not_measured)


def main():
    parser = argparse.ArgumentParser(description="Benchmark the training step on one GPU.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--toy", action="store_true", help="tiny models and short packs, for a CPU or the stand-in GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {', '.join(unknown)}")
    if not (torch.cuda.is_available() or options.toy):
        parser.error("torch sees no GPU. With --toy, it runs on the CPU.")

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    results = benchmark(options.cases or list(CASES), device, options.toy, options.out)
    print_table(results)
    for name, rows in results.items():
        for label, row in rows.items():
            if row.get("failed") and label in CASES[name].ours:  # a peer's failure is only reported
                raise SystemExit(1)


if __name__ == "__main__":
    main()
