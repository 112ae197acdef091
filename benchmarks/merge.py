"""The peak memory of merging an adapter into Llama 3.2 1B's shape, stored in bfloat16 and exported in float32."""

import shutil
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import corpora
from benchmarks.common import MODEL, alternate, command, fresh, run
from benchmarks.shapes import shape


def export(folder, out):
    import packing

    began = time.perf_counter()
    packing.export(folder, out=out)
    shutil.rmtree(out)
    peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))  # noqa: SIM115
    return {"peak_mb": peak / 1e3, "seconds": time.perf_counter() - began}


def merge(runs, scratch):
    AutoModelForCausalLM.from_config(shape("Llama-3.2-1B"), dtype=torch.bfloat16).save_pretrained(scratch / "1b")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch / "1b")
    config = {
        "model": {"name": scratch / "1b", "lora": {"merge": False}, "add_tokens": ["<new>"], "dtype": "float32"},
        "data": {"sources": [corpora.TEXT], "seq_len": 16},
        "train": {"packs_per_step": 1, "max_steps": 1},
        "run": {"dir": scratch / "1b-run"},
    }
    run(command("train", config, scratch))
    size = sum(each.stat().st_size for each in (scratch / "1b").glob("*.safetensors")) / 1e6
    return alternate({f"a base of {size:,.0f} MB": lambda: fresh(export, scratch / "1b-run", scratch / "merged")}, runs)
