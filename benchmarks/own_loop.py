"""`packing.Engine`: what a call costs beside its passes, its memory over many calls, and the export of an adapter."""

import functools
import statistics
import time
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa

import packing
from benchmarks.common import MODEL, in_new_process, take_turns
from benchmarks.tiny import tiny_model
from packing.engine.engine import Engine as InnerEngine

SMALL_VOCABULARY = 512
TIMED_CALLS = 5
MANY_CALLS = 1000
SETTLING_CALLS = 100


def overhead(runs, scratch):
    for_ids = tiny_model(scratch / "for-ids", vocab_size=SMALL_VOCABULARY)
    for_chats = tiny_model(scratch / "for-chats")
    contenders = {
        "100,000 tokens of rollouts": functools.partial(in_new_process, time_rollouts, for_ids),
        "100,000 tokens of chats": functools.partial(in_new_process, time_chats, for_chats),
        f"{MANY_CALLS:,} calls": functools.partial(in_new_process, watch_memory, for_ids),
        "adapter export": functools.partial(in_new_process, time_adapter_export, scratch / "adapter"),
    }
    return take_turns(contenders, runs)


def make_rollouts(rng, prompts, prompt_tokens, answer_tokens):
    """Make 8 answers to each prompt as `generate` gives them, with rewards, in a random order."""
    rows = []
    for group in range(prompts):
        prompt = rng.integers(20, SMALL_VOCABULARY, prompt_tokens).tolist()
        for _ in range(8):
            answer = rng.integers(20, SMALL_VOCABULARY, answer_tokens).tolist()
            row = {
                "input_ids": prompt + answer,
                "labels": [-100] * prompt_tokens + answer,
                "old_log_probs": [0.0] * prompt_tokens + rng.uniform(-7, -5, answer_tokens).tolist(),
                "group": group,
                "text": "an answer",
                "finished": True,
                "reward": rng.random(),
            }
            rows.append(row)
    return [rows[place] for place in rng.permutation(len(rows))]


def start_engine(model, *overrides):
    # The size of a micro-batch is what the planner gives a 1B model on an H100.
    return packing.Engine({"model": {"name": model}}, "train.forward_tokens=16384", "train.use_gpu=false", *overrides)


def milliseconds_beside_passes(call):
    """Return the median time of a call, less that of the passes, which `packing train` makes too."""
    pass_seconds = []

    def timed(method):
        def run(*arguments, **options):
            began = time.perf_counter()
            result = method(*arguments, **options)
            pass_seconds.append(time.perf_counter() - began)
            return result

        return run

    call()
    seconds = []
    methods = {name: timed(getattr(InnerEngine, name)) for name in ("forward_backward", "log_probs")}
    with mock.patch.multiple(InnerEngine, **methods):
        for _ in range(TIMED_CALLS):
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began - pass_seconds[-1])
    return 1000 * statistics.median(seconds)


def time_rollouts(model):
    lists = make_rollouts(np.random.default_rng(0), prompts=10, prompt_tokens=1000, answer_tokens=250)
    arrays = [{key: np.array(cell) if isinstance(cell, list) else cell for key, cell in row.items()} for row in lists]

    def weighted(log_probs, targets, step):
        return -(targets.columns["reward"] * log_probs).sum() / step.target_tokens

    figures = {}
    with start_engine(model) as engine:
        for name, rows in {"lists": lists, "arrays": arrays, "table": pa.Table.from_pylist(lists)}.items():
            calls = {
                "log_probs": functools.partial(engine.log_probs, rows),
                "sft": functools.partial(engine.forward_backward, rows, "sft"),
                "grpo": functools.partial(engine.forward_backward, rows, "grpo"),
                "function": functools.partial(engine.forward_backward, rows, weighted),
            }
            figures |= {f"{name}_{verb}_ms": milliseconds_beside_passes(call) for verb, call in calls.items()}
    return figures


def time_chats(model):
    rng = np.random.default_rng(0)
    words = "the a cat dog bird sat ran flew on over under red green blue mat tree sky and then slowly".split()  # noqa: SIM905
    questions = [" ".join(rng.choice(words, 965)) for _ in range(100)]
    rows = [{"prompt": [{"role": "user", "content": question}], "completion": "Yes."} for question in questions]
    with start_engine(model) as engine:
        tokens = engine.forward_backward(rows)["tokens"]
        return {"tokens": tokens, "sft_ms": milliseconds_beside_passes(lambda: engine.forward_backward(rows))}


def watch_memory(model):
    """Every call has other rows, of other lengths."""
    rng = np.random.default_rng(0)
    resident_mb = []
    with start_engine(model) as engine:
        for _ in range(MANY_CALLS):
            rows = make_rollouts(rng, 2, prompt_tokens=rng.integers(20, 200), answer_tokens=rng.integers(2, 30))
            engine.log_probs(rows)
            engine.forward_backward(rows, "grpo")
            engine.optim_step()
            resident_mb.append(psutil.Process().memory_info().rss / 1e6)
    return {f"mb_after_{calls}": resident_mb[calls - 1] for calls in (SETTLING_CALLS, MANY_CALLS)}


def time_adapter_export(folder):
    seconds = []
    with packing.Engine({"model": {"name": MODEL, "lora": {"rank": 16}}}, "data.seq_len=32") as engine:
        for _ in range(1 + TIMED_CALLS):
            began = time.perf_counter()
            engine.export(folder, adapter=True)
            seconds.append(time.perf_counter() - began)
    return {"first_s": seconds[0], "later_s": statistics.median(seconds[1:])}
