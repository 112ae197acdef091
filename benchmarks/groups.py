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
from benchmarks.common import DATA, MODEL, in_new_process, read_json_lines, spec_for, take_turns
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
    computed = sum(measure_prefix_sharing(packs, spec.packing.seq_len)["computed_tokens"] for packs in steps)
    epoch = Packs.join(steps)
    tokens = len(epoch.ids)
    return {
        "tokens": tokens,
        "saving": tokens / computed,
        "possible": tokens / distinct_tokens(epoch.prefix_ids, epoch.offsets[:-1], epoch.lengths),
    }


def _write(file, rows, row_group=None):
    if file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=row_group)
    return str(file)


def savings(_runs, scratch):
    """Count, with no model, what sharing saves with and without groups."""
    rows = answered_prompts(400)
    chats = [chat for tree in read_json_lines(TREES) for chat in paths_of(tree["prompt"])]
    files = {
        "adjacent": _write(scratch / "adjacent.parquet", rows, row_group=100),
        "scattered": _write(scratch / "scattered.jsonl", random.Random(0).sample(rows, len(rows))),
        "trees": _write(scratch / "trees.jsonl", chats),
    }

    def count(path, group_by):
        return count_savings(spec_for({"path": path, "group_by": group_by}, seq_len="auto"))

    contenders = {
        f"{name}, group_by={group_by}": partial(count, path, group_by)
        for name, path in files.items()
        for group_by in ("auto", "none")
    }
    return take_turns(contenders, runs=1)


def _load_model(tiny):
    import torch
    from transformers import AutoModelForCausalLM

    if tiny:
        return peer.tiny_model_and_tokenizer()[0]
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def measure_ours(corpus, tiny):
    """Time the stream and the steps of one epoch, once the sample is drawn and the model is checked."""
    from benchmarks.steps import one_rank, start_engine
    from packing.objectives.next_token import NextToken
    from packing.stream.batching.cost import Cost
    from packing.stream.batching.steps import split_step

    spec = spec_for(corpus, seq_len=SEQ_LEN)
    with one_rank():
        engine = start_engine(_load_model(tiny), share_prefixes=True, limits=spec.limits)
        cost = Cost.from_model_config(engine.model.config)
        tokens = 0
        computed_tokens = 0
        began = time.perf_counter()
        for step in steps_from(spec, spec.start(), PACKS_PER_STEP, epochs=1):
            (work,) = split_step(step, ranks=1, cost=cost, batching=engine.settings.batching(True))
            computed_tokens += engine.forward_backward(work, NextToken()).computed_tokens
            engine.optim_step(lr=2e-5)
            tokens += step.info.tokens
        return {"seconds": time.perf_counter() - began, "tokens": tokens, "computed_tokens": computed_tokens}


def measure_trl(corpus, tiny):
    """Time one epoch, once the rows are tokenized and packed."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as out:
        trainer = peer.make_trainer(
            _load_model(tiny),
            AutoTokenizer.from_pretrained(MODEL),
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


def epoch(runs, scratch, tiny=False):
    """Train SmolLM2-135M for an epoch on a few long prompts, with their answers as rows in a random order."""
    corpus = Path(tempfile.mkdtemp(dir=scratch))
    rows = answered_prompts(TIMED_PROMPTS)
    _write(corpus / "rows.parquet", random.Random(0).sample(rows, len(rows)))
    contenders = {
        "packing": partial(in_new_process, measure_ours, corpus, tiny),
        "TRL, packed": partial(in_new_process, measure_trl, corpus, tiny),
    }
    return take_turns(contenders, runs)
