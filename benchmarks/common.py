"""How figures are measured: each run is a new process, and the contenders of a case take turns.

A contender is a function that returns a dict of figures. A case returns, for each contender and each figure, the
median and the range over the runs.
"""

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

_CALL_AND_PRINT = """
import json, sys
from {module} import {name} as function
figures = function(*json.loads(sys.argv[1]))
print("\\nRESULT", json.dumps(figures))
"""


def in_new_process(function, *arguments):
    """Call a module-level function in a new Python, and return its result. Both ways, values travel as JSON."""
    code = _CALL_AND_PRINT.format(module=function.__module__, name=function.__name__)
    output = run_command([sys.executable, "-c", code, json.dumps(arguments, default=str)])
    result_line = output.rpartition("RESULT")[2].splitlines()[0]
    return json.loads(result_line)


def run_command(command):
    """Run a command in the repository's root, and return what it printed."""
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr[-3000:]}")
    return process.stdout


def packing_command(verb, config, folder):
    """Write a config to `folder`, and return the command line of `packing VERB` for it."""
    file = Path(folder, "config.yaml")
    file.write_text(json.dumps(config, default=str))
    return [sys.executable, "-m", "packing", verb, str(file)]


def read_json_lines(file):
    with open(file) as lines:
        return [json.loads(line) for line in lines]


def spec_for(*sources, model=None, objective="sft", **data):
    """Make the stream of these sources. `model` changes keys of that section, and other keywords are keys of `data`."""
    # Imported here, so that a peer's process does not pay for them, and a bare GPU host does not need them.
    from packing.api.load_config import load_config
    from packing.stream.read.opening import open_sources
    from packing.stream.startup import make_spec
    from packing.tokenization.pretrained import load_pretrained

    tree = {
        "model": {"name": MODEL, **(model or {})},
        "data": {"sources": list(sources), "seq_len": 2048, **data},
        "train": {"objective": objective},
    }
    config = load_config(tree)
    return make_spec(config.data, open_sources(config.data), load_pretrained(config))


def take_turns(contenders, runs):
    """Measure the contenders in turn, `runs` times over, and return the median and range of each figure."""
    measurements = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measure in contenders.items():
            figures = measure()
            measurements[name].append(figures)
            print(f"  {name}: {figures}", file=sys.stderr, flush=True)
    return {name: summarize(measurements[name]) for name in contenders}


def summarize(measurements):
    """Turn one dict of figures for each run into the median and range of each figure."""
    return {name: spread([figures[name] for figures in measurements]) for name in measurements[0]}


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def print_results(case, results):
    print(case)
    for contender, figures in results.items():
        for name, figure in figures.items():
            span = f"({figure['min']:.5g} to {figure['max']:.5g})"
            print(f"  {contender:32} {name:20} {figure['median']:12.5g}  {span}", flush=True)


def describe_machine():
    import torch

    libraries = ["packing", "ray", "torch", "transformers", "tokenizers", "fastokens", "pyarrow", "trl", "datasets"]
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
    }
