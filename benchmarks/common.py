"""Measuring: every run is a fresh process, and a case's contenders take turns."""

import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("BENCHMARK_DATA", ROOT.parent / "shared" / "data"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fresh(function, *arguments):
    """Call a module-level function in a new Python, and return its dict of figures."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f; "
        "print('\\nRESULT', json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    printed = run([sys.executable, "-c", code, json.dumps(arguments, default=str)])
    return json.loads(printed.rpartition("RESULT")[2].splitlines()[0])


def run(words):
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def command(verb, config, folder):
    """The words of a `packing` command, with its config written to `folder`."""
    file = Path(folder, "config.yaml")
    file.write_text(json.dumps(config, default=str))
    return [sys.executable, "-m", "packing", verb, str(file)]


def spec_for(*sources, model=None, objective="sft", **data):
    from packing.api.load_config import load_config
    from packing.stream.read.opening import open_sources
    from packing.stream.startup import make_spec
    from packing.tokenization.pretrained import load_pretrained

    tree = {"model": {"name": MODEL, **(model or {})}, "data": {"sources": list(sources), **data}}
    config = load_config(tree | {"train": {"objective": objective}})
    return make_spec(config.data, open_sources(config.data), load_pretrained(config))


def alternate(contenders, runs):
    """`contenders` maps a name to a callable that returns figures. Gives each figure's median and range."""
    found = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measure in contenders.items():
            found[name].append(measure())
            print(f"  {name}: {found[name][-1]}", file=sys.stderr, flush=True)
    return {name: {key: spread([each[key] for each in all_]) for key in all_[0]} for name, all_ in found.items()}


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def show(case, results):
    print(case)
    for contender, figures in results.items():
        for name, each in figures.items():
            print(
                f"  {contender:32} {name:20} {each['median']:12.5g}  ({each['min']:.5g} to {each['max']:.5g})",
                flush=True,
            )


def machine():
    import torch

    libraries = ["packing", "ray", "torch", "transformers", "tokenizers", "fastokens", "pyarrow", "trl", "datasets"]
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
    }
