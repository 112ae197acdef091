"""Rows that share a prompt: what their groups save, counted, and an epoch of them beside TRL's packed SFT."""

import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import peer
from benchmarks.common import (
    DATA,
    MODEL,
    in_new_process,
    packing_command,
    read_json_lines,
    run_command,
    spec_for,
    take_turns,
)
from packing.core.prefixes import distinct_tokens
from packing.core.tokens import Packs
from packing.reports.inspection import measure_prefix_sharing
from packing.stream.local import steps_from

ANSWERS = 8
SEQ_LEN = 2048
PACKS_PER_STEP = 8  # the default
TIMED_PROMPTS = 4
TREES = DATA / "sft/oasst_en_100_tree.jsonl"

_WORDS = "the a cat dog bird sat ran flew on over under red green blue mat tree sky and then slowly".split()  # noqa: SIM905


def answered_prompts(prompts, prompt_words=620, answer_words=60):
    """Make a row for each answer, those of a prompt side by side. To SmolLM2, each word is one token."""
    rng = random.Random(0)

    def message(role, words):
        return [{"role": role, "content": " ".join(rng.choices(_WORDS, k=words))}]

    questions = [message("user", prompt_words) for _ in range(prompts)]
    return [
        {"prompt": question, "completion": message("assistant", answer_words)}
        for question in questions
        for _ in range(ANSWERS)
    ]


def paths_of(node, before=()):
    """Yield a chat for each path from this message of an OpenAssistant tree to a last answer."""
    role = "user" if node["role"] == "prompter" else "assistant"
    path = [*before, {"role": role, "content": node["text"]}]
    longer = [chat for reply in node["replies"] for chat in paths_of(reply, path)]
    yield from longer or ([{"messages": path}] if role == "assistant" else [])


def count_savings(spec):
    """Give an epoch's tokens over those that its steps compute, and over those of one tree of all its rows."""
    steps = [step.packs for step in steps_from(spec, spec.start(), PACKS_PER_STEP, epochs=1)]
    computed = sum(measure_prefix_sharing(packs, spec, "auto")["computed_tokens"] for packs in steps)
    epoch = Packs.join(steps)
    tokens = len(epoch.ids)
    return {
        "tokens": tokens,
        "saving": tokens / computed,
        "possible": tokens / distinct_tokens(epoch.prefix_ids, epoch.offsets[:-1], epoch.lengths),
    }


def write_rows(file, rows, row_group=None):
    if file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=row_group)
    return str(file)


def savings(_runs, scratch):
    """Count, with no model, what sharing saves with and without groups."""
    rows = answered_prompts(400)
    files = {
        "adjacent": write_rows(scratch / "adjacent.parquet", rows, row_group=100),
        "scattered": write_rows(scratch / "scattered.jsonl", random.Random(0).sample(rows, len(rows))),
    }
    if TREES.exists():
        chats = [chat for tree in read_json_lines(TREES) for chat in paths_of(tree["prompt"])]
        files["trees"] = write_rows(scratch / "trees.jsonl", chats)
    else:
        print(f"  The trees are left out, since {TREES} is missing.")

    def count(path, group_by):
        return count_savings(spec_for({"path": path, "group_by": group_by}, seq_len="auto"))

    contenders = {
        f"{name}, group_by={group_by}": partial(count, path, group_by)
        for name, path in files.items()
        for group_by in ("auto", "none")
    }
    return take_turns(contenders, runs=1)


def measure_ours(corpus, model, scratch):
    """Run `packing train` at its defaults, and time its steps. TRL's time has no tokenizing, so nor has this."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        config = {
            "model": {"name": model, "dtype": "float32"},
            "data": {"sources": [corpus]},
            "run": {"dir": folder},
        }
        run_command(packing_command("train", config, scratch))
        steps = read_json_lines(Path(folder, "metrics.jsonl"))
    totals = {
        name: sum(step[name] for step in steps) for name in ("step_s", "data_wait_s", "tokens", "computed_tokens")
    }
    return {"seconds": totals.pop("step_s") - totals["data_wait_s"], **totals}


def measure_trl(corpus, model):
    """Time one epoch, once the rows are tokenized and packed."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with tempfile.TemporaryDirectory() as out:
        trainer = peer.make_trainer(
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            AutoTokenizer.from_pretrained(model),
            peer.read_rows(corpus, out),
            out,
            packing=True,
            max_length=SEQ_LEN,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=PACKS_PER_STEP,
            num_train_epochs=1,
            activation_checkpointing=False,
        )
        began = time.perf_counter()
        trainer.train()
        return {"seconds": time.perf_counter() - began, "tokens": trainer._total_train_tokens}


def epoch(runs, scratch, model=MODEL):
    """Train for an epoch on a few long prompts, with their answers as rows in a random order."""
    corpus = Path(tempfile.mkdtemp(dir=scratch))
    rows = answered_prompts(TIMED_PROMPTS)
    write_rows(corpus / "rows.parquet", random.Random(0).sample(rows, len(rows)))
    contenders = {
        "packing": partial(measure_ours, corpus, model, scratch),
        "TRL, packed": partial(in_new_process, measure_trl, corpus, model),
    }
    return take_turns(contenders, runs)
