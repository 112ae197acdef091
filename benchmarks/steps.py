"""Real steps on the CPU, in float32, with the contenders taking turns in one process."""

import json
import os
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import corpora
from benchmarks.common import DATA, MODEL, alternate, spec_for
from benchmarks.lengths import draw_lengths
from packing.core.prefixes import PrefixTree
from packing.engine.loading.build import assemble
from packing.engine.engine import Engine
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.model.isolation.groups import group_by_length
from packing.objectives.next_token import NextToken
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import RankStep, split_step
from packing.stream.local import steps_from

CPU = torch.device("cpu")
SEQ_LEN = 2048
CALLS = {"path": str(DATA / "sft/azure_stock_function_call.jsonl")}


@contextmanager
def _one_rank():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _step(model, **settings):
    settings = EngineSettings(SEQ_LEN, **settings).untuned()
    layout = ParallelLayout.of(settings, CPU)
    return Engine.start(settings, assemble(model, settings, layout, torch.float32, None), layout, CPU, torch.float32)


def _smollm():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def _timed(work):
    began = time.perf_counter()
    figures = work()
    return {"seconds": time.perf_counter() - began, **figures}


def _first_step(source, packs, **data):
    spec = spec_for(source, **{"seq_len": SEQ_LEN, **data})
    return next(steps_from(spec, spec.start(), packs, 1))


def _train(step, data, share):
    """At a rate of 0, so that every turn has the same weights."""
    step.sharing = share
    (work,) = split_step(data, 1, Cost.of_model(step.packed.model.config), step.settings.batching(share))
    result = step.forward_backward(work, NextToken())
    step.optim_step(0.0)
    return {"tokens": data.info.tokens, "computed_tokens": result.computed_tokens, "loss": result.loss}


def _with_tools(scratch):
    """SmolLM2's own template leaves tools out."""
    from trl import chat_template_utils

    (file := scratch / "tools.jinja").write_text(chat_template_utils.qwen2_5_chat_template)
    return {"chat_template": str(file)}


def _with_and_without(runs, data, objective="sft"):
    """SmolLM2-135M's step."""
    with _one_rank():
        step = _step(_smollm(), share_prefixes=True, objective=objective)
        _train(step, data, True)  # it makes the optimizer's state
        ways = {"shared": True, "whole": False}
        return alternate({name: partial(_timed, partial(_train, step, data, e)) for name, e in ways.items()}, runs)


def shared_calls(runs, scratch):
    packs = _first_step(CALLS, 4, seq_len=8192, **_with_tools(scratch)).packs
    tree = partial(_timed, lambda: {"tokens": len(PrefixTree.of(packs.ids, packs.lengths).places)})
    found = alternate({"finding a tree": tree}, 10 * runs)
    return found | _with_and_without(runs, _first_step(CALLS, 8, **_with_tools(scratch)))


def shared_pairs(runs, scratch):
    """Under SimPO, which has no reference pass."""
    pairs = str(corpora.gsm8k_pairs(scratch, 64, shots=2))
    return _with_and_without(runs, _first_step(pairs, 1, packing="in_order", objective="simpo"), "simpo")


def shared_text(runs, scratch):
    return _with_and_without(runs, _first_step(str(corpora.short_documents(scratch, 35_000)), 1))


def dpo(runs, scratch):
    """A step of the same four pairs, beside TRL's trainer. Neither recomputes activations."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    source = corpora.gsm8k_pairs(scratch, 4, shots=0)
    rows = [json.loads(line) for line in source.open()]
    options = {"use_cpu": True, "bf16": False, "report_to": [], "activation_checkpointing": False}
    arguments = (DPOConfig(str(scratch), **options), None, Dataset.from_list(rows))
    trainer = DPOTrainer(_smollm(), _smollm(), *arguments, processing_class=AutoTokenizer.from_pretrained(MODEL))
    optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0, fused=True)

    def trl(size):
        pairs, loss = list(trainer.train_dataset), 0
        for start in range(0, len(pairs), size):
            batch = trainer.data_collator(pairs[start : start + size])
            own = trainer.compute_loss(trainer.model.train(), batch) * size / len(pairs)
            own.backward()
            loss += own.item()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss}

    with _one_rank():
        data = _first_step(str(source), 8, objective="dpo")
        ours = partial(_train, _step(_smollm(), share_prefixes=True, objective="dpo"), data, True)
        ours(), trl(1)
        ways = {"packing": ours, "TRL, one batch": partial(trl, 4), "TRL, a pair a pass": partial(trl, 1)}
        return alternate({name: partial(_timed, each) for name, each in ways.items()}, runs)


def hybrid(runs, _scratch):
    """Forward and backward of four layers like Qwen3.5's, three of them linear attention, on 16 chats' lengths."""
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 4, "vocab_size": 16384}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, **heads, linear_num_key_heads=8, linear_num_value_heads=8)
    packed, plain = (AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())) for _ in range(2))
    plain.load_state_dict(packed.state_dict())
    lengths = draw_lengths("chats", 16)
    packs = random_packs(lengths, config.vocab_size)
    rows = torch.tensor(packs.ids).long().split(lengths.tolist())

    def padded(size):
        loss = 0
        for start in range(0, len(rows), size):
            ids, labels = (pad_sequence(rows[start : start + size], True, fill) for fill in (0, -100))
            logits = plain(input_ids=ids, use_cache=False).logits[:, :-1].flatten(0, 1)
            own = F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / (lengths - 1).sum()
            own.backward()
            loss += own.item()
        return {"loss": loss}

    with _one_rank():
        step, work = _step(packed), RankStep.made_up([packs])
        mixed = sum(len(each) * lengths[each].max() for each in group_by_length(lengths.tolist())) / lengths.sum()
        ways = {
            "packed": lambda: {
                "loss": step.forward_backward(work, NextToken()).loss,
                "tokens": int(lengths.sum()),
                "in_groups": mixed,
            },
            "one row a pass": partial(padded, 1),
            "padded batches of 8": partial(padded, 8),
        }
        for each in ways.values():
            each()
        return alternate({name: partial(_timed, each) for name, each in ways.items()}, runs)


def draw_tree(documents, decode, indent=""):
    """Each run of tokens between two branchings, with its last words."""
    shared = len(os.path.commonprefix(documents))
    print(f"{indent}{shared} tokens × {len(documents)}: …{decode(documents[0][:shared])[-56:]!r}")
    for token in dict.fromkeys(each[shared] for each in documents if len(each) > shared):
        draw_tree([each[shared:] for each in documents if each[shared : shared + 1] == [token]], decode, indent + "  ")


if __name__ == "__main__":  # the tree in docs/sharing.md
    from pathlib import Path

    with tempfile.TemporaryDirectory() as scratch:
        first = _first_step(CALLS, 1, seq_len=4096, packing="in_order", **_with_tools(Path(scratch))).packs
    segments = [each.tolist() for each in np.split(first.ids, first.offsets[1:-1])]
    draw_tree(segments, AutoTokenizer.from_pretrained(MODEL).decode)
