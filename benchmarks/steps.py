"""Real steps on the CPU, in float32, with the contenders taking turns in one process.

`python -m benchmarks.steps` prints the prefix tree that docs/sharing.md shows.
"""

import copy
import os
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import corpora, peer
from benchmarks.common import DATA, MODEL, read_json_lines, spec_for, take_turns
from benchmarks.lengths import draw_lengths
from packing.core.prefixes import PrefixTree
from packing.core.tokens import IGNORE, Packs
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.build import assemble
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.model.isolation.groups import group_by_length
from packing.model.isolation.regroup import regrouped
from packing.objectives.next_token import NextToken
from packing.objectives.preference import Dpo, Simpo
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import GlobalStep, RankStep, split_step
from packing.stream.local import steps_from

CPU = torch.device("cpu")
SEQ_LEN = 2048
TOOL_CALLS = {"path": str(DATA / "sft/azure_stock_function_call.jsonl")}


@contextmanager
def _one_rank():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _start_engine(model, **changes):
    settings = EngineSettings(SEQ_LEN, **changes).untuned()
    layout = ParallelLayout.of(settings, CPU)
    packed = assemble(model, settings, layout, torch.float32, gpu=None)
    return Engine.start(packed, settings, layout, CPU, torch.float32)


def _load_smollm():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def _time_in_turns(functions, runs):
    """Time functions that return a dict of figures, and add `seconds` to those."""

    def timed(function):
        began = time.perf_counter()
        figures = function()
        return {"seconds": time.perf_counter() - began, **figures}

    return take_turns({name: partial(timed, function) for name, function in functions.items()}, runs)


def _first_step(source, packs_per_step, seq_len=SEQ_LEN, **keys):
    spec = spec_for(source, seq_len=seq_len, **keys)
    return next(steps_from(spec, spec.start(), packs_per_step, epochs=1))


def _train(engine, objective, step, share):
    """Take a step at a learning rate of 0, so that every turn has the same weights."""
    engine.sharing = share
    cost = Cost.from_model_config(engine.model.config)
    (work,) = split_step(step, ranks=1, cost=cost, batching=engine.settings.batching(share))
    result = engine.forward_backward(work, objective)
    engine.optim_step(lr=0.0)
    return {"tokens": step.info.tokens, "computed_tokens": result.computed_tokens, "loss": result.loss}


def _write_template_with_tools(scratch):
    """Write Qwen2.5's chat template, and return its path. SmolLM2's own template leaves tools out."""
    from trl import chat_template_utils

    file = scratch / "tools.jinja"
    file.write_text(chat_template_utils.qwen2_5_chat_template)
    return str(file)


def _with_and_without_sharing(runs, step, objective):
    """Time one step of SmolLM2-135M with prefixes shared, and with every document computed whole."""
    with _one_rank():
        train = partial(_train, _start_engine(_load_smollm(), share_prefixes=True), objective, step)
        train(share=True)  # it makes the optimizer's state
        return _time_in_turns({"shared": partial(train, share=True), "whole": partial(train, share=False)}, runs)


def shared_calls(runs, scratch):
    template = _write_template_with_tools(scratch)
    packs = _first_step(TOOL_CALLS, packs_per_step=4, seq_len=8192, chat_template=template).packs

    def find_tree():
        return {"tokens": len(PrefixTree.of(packs.ids, packs.lengths).places)}

    results = _time_in_turns({"finding a tree": find_tree}, 10 * runs)
    step = _first_step(TOOL_CALLS, packs_per_step=8, chat_template=template)
    return results | _with_and_without_sharing(runs, step, NextToken())


def shared_pairs(runs, scratch):
    """Measure sharing under SimPO, which has no reference pass."""
    pairs = str(corpora.gsm8k_pairs(scratch, count=64, shots=2))
    step = _first_step(pairs, packs_per_step=1, packing="in_order", objective="simpo")
    # Only as many pairs as fit one pass without sharing, so that both sides take one.
    packs = step.packs.split_packs(np.array([True]), SEQ_LEN).slice(0, 1)
    return _with_and_without_sharing(runs, GlobalStep(RankStep.made_up([packs]).info, packs), Simpo())


def shared_text(runs, scratch):
    step = _first_step(str(corpora.short_documents(scratch, 35_000)), packs_per_step=1)
    return _with_and_without_sharing(runs, step, NextToken())


def dpo(runs, scratch):
    """Time a step of the same four pairs, beside TRL's trainer. Neither recomputes activations."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    source = corpora.gsm8k_pairs(scratch, count=4, shots=0)
    trainer = DPOTrainer(
        model=_load_smollm(),
        ref_model=_load_smollm(),
        args=DPOConfig(str(scratch), use_cpu=True, bf16=False, report_to=[], activation_checkpointing=False),
        train_dataset=Dataset.from_list(read_json_lines(source)),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
    )
    optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0, fused=True)
    trl_step = partial(peer.take_step, trainer, optimizer, list(trainer.train_dataset))

    with _one_rank():
        step = _first_step(str(source), packs_per_step=8, objective="dpo")
        engine = _start_engine(_load_smollm(), share_prefixes=True)
        engine.keep_reference()
        our_step = partial(_train, engine, Dpo(), step, share=True)
        our_step()  # each side makes its optimizer's state
        trl_step(batch_size=1)
        contenders = {
            "packing": our_step,
            "TRL, one batch": partial(trl_step, batch_size=4),
            "TRL, a pair a pass": partial(trl_step, batch_size=1),
        }
        return _time_in_turns(contenders, runs)


def _hybrid_config():
    """Describe four layers like Qwen3.5's. Three of those are linear attention."""
    return AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=16384,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
    )


def hybrid(runs, _scratch):
    """Time forward and backward on 16 chats."""
    config = _hybrid_config()
    plain_model = AutoModelForCausalLM.from_config(config)
    lengths = draw_lengths("chats", 16)
    packs = random_packs(lengths, config.vocab_size)
    rows = torch.tensor(packs.ids).long().split(lengths.tolist())
    target_tokens = (lengths - 1).sum()
    # The linear attention runs on groups of documents, each padded to its longest.
    tokens_in_groups = sum(len(group) * lengths[group].max() for group in group_by_length(lengths.tolist()))

    def padded_pass(batch_size):
        total = 0
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            ids = pad_sequence(batch, batch_first=True)
            labels = pad_sequence(batch, batch_first=True, padding_value=-100)
            logits = plain_model(input_ids=ids, use_cache=False).logits[:, :-1].flatten(0, 1)
            loss = F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / target_tokens
            loss.backward()
            total += loss.item()
        return {"loss": total}

    with _one_rank():
        engine = _start_engine(copy.deepcopy(plain_model))
        work = RankStep.made_up([packs])

        def packed_pass():
            loss = engine.forward_backward(work, NextToken()).loss
            return {"loss": loss, "tokens": int(lengths.sum()), "in_groups": tokens_in_groups / lengths.sum()}

        contenders = {
            "packed": packed_pass,
            "one row a pass": partial(padded_pass, batch_size=1),
            "padded batches of 8": partial(padded_pass, batch_size=8),
        }
        for warm_up in contenders.values():
            warm_up()
        return _time_in_turns(contenders, runs)


def shared_hybrid(runs, _scratch):
    """Time forward and backward on a prompt of 1,000 tokens with 8 answers of 40 to 150, which are the targets."""
    config = _hybrid_config()
    rng = np.random.default_rng(0)
    prompt = rng.integers(config.vocab_size, size=1000, dtype=np.int32)
    rows = []
    for length in np.linspace(40, 150, 8).astype(int):
        answer = rng.integers(config.vocab_size, size=length, dtype=np.int32)
        rows.append((np.append(prompt, answer), np.append(np.full_like(prompt, IGNORE), answer)))

    def micro_batch(some_rows):
        ids, labels = zip(*some_rows, strict=True)
        return Packs.of(np.concatenate(ids), np.concatenate(labels), np.array([len(row) for row in ids]))

    with _one_rank():
        engine = _start_engine(AutoModelForCausalLM.from_config(config), share_prefixes=True)
        scans = regrouped(engine.model).values()
        assert all(scan.passes_state for scan in scans)

        def run_pass(micro_batches, share, passes_state=False):
            engine.sharing = share
            for scan in scans:
                scan.passes_state = passes_state
            result = engine.forward_backward(RankStep.made_up(micro_batches), NextToken())
            engine.zero_grad()
            return {"computed_tokens": result.computed_tokens, "loss": result.loss}

        contenders = {
            "shared": partial(run_pass, [micro_batch(rows)], share=True, passes_state=True),
            "scans on whole paths": partial(run_pass, [micro_batch(rows)], share=True),
            "whole": partial(run_pass, [micro_batch([row]) for row in rows], share=False),  # two rows exceed a pack
        }
        contenders["shared"]()
        return _time_in_turns(contenders, runs)


def print_tree(documents, decode, indent=""):
    """Print a line for each run of tokens between two branchings, with its last words."""
    shared = len(os.path.commonprefix(documents))
    last_words = decode(documents[0][:shared])[-56:]
    print(f"{indent}{shared} tokens × {len(documents)}: …{last_words!r}")
    branches = {}  # by their first token
    for document in documents:
        if len(document) > shared:
            branches.setdefault(document[shared], []).append(document[shared:])
    for branch in branches.values():
        print_tree(branch, decode, indent + "  ")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        template = _write_template_with_tools(Path(scratch))
        step = _first_step(TOOL_CALLS, packs_per_step=1, seq_len=4096, packing="in_order", chat_template=template)
    documents = [ids.tolist() for ids in np.split(step.packs.ids, step.packs.offsets[1:-1])]
    print_tree(documents, AutoTokenizer.from_pretrained(MODEL).decode)


if __name__ == "__main__":
    main()
