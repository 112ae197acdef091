"""The peak memory of merging an adapter into Llama 3.2 1B's shape, stored in bfloat16 and exported in float32.

An export holds one shard of 1 GiB at a time, or one tensor if that is larger.
"""

import re
import shutil
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from benchmarks import corpora
from benchmarks.common import MODEL, in_new_process, packing_command, run_command, take_turns
from benchmarks.shapes import shape


def measure_export(run_folder, out):
    began = time.perf_counter()
    packing.export(run_folder, out=out)
    shutil.rmtree(out)
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1))
    return {"peak_mb": peak_kb / 1e3, "seconds": time.perf_counter() - began}


def merge(runs, scratch):
    base = scratch / "1b"
    run_folder = scratch / "1b-run"
    AutoModelForCausalLM.from_config(shape("Llama-3.2-1B"), dtype=torch.bfloat16).save_pretrained(base)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(base)
    config = {
        "model": {"name": base, "lora": {"merge": False}, "add_tokens": ["<new>"], "dtype": "float32"},
        "data": {"sources": [corpora.TEXT], "seq_len": 16},
        "train": {"packs_per_step": 1, "max_steps": 1},
        "run": {"dir": run_folder},
    }
    run_command(packing_command("train", config, scratch))

    base_mb = sum(file.stat().st_size for file in base.glob("*.safetensors")) / 1e6
    contender = partial(in_new_process, measure_export, run_folder, scratch / "merged")
    return take_turns({f"a base of {base_mb:,.0f} MB": contender}, runs)
