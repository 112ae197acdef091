"""Distillation from SmolLM2-135M into a copy with fewer layers: a step beside TRL's, and what it teaches."""

import re
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import corpora
from benchmarks.common import DATA, MODEL, in_new_process, read_json_lines, spec_for, summarize, take_turns
from benchmarks.steps import CPU, _one_rank
from packing.core.tokens import IGNORE, Packs
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.build import assemble
from packing.engine.random_packs import random_packs
from packing.engine.settings import EngineSettings
from packing.engine.teacher import Teacher, teacher_settings
from packing.objectives.distill import Distill
from packing.objectives.next_token import NextToken
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import RankStep, split_step
from packing.stream.local import steps_from

DISTILL = Distill(teacher=MODEL)
SEQ_LEN = 1024
PAIRS = 3
SHOTS = 3
QUALITY_SEQ_LEN = 256
QUALITY_STEPS = 20
QUALITY_LR = 5e-4


def _load(name, layers=None):
    """Load the model. With `layers`, keep only that many: the first ones, and the last."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if layers:
        del model.model.layers[layers - 1 : -1]
        model.config.num_hidden_layers = len(model.model.layers)
        model.model.layers[-1].self_attn.layer_idx = len(model.model.layers) - 1
    return model


def _start_teacher(name, settings):
    frozen = teacher_settings(settings)
    packed = assemble(_load(name), frozen, ParallelLayout(), torch.float32, gpu=None)
    return Teacher.start(packed, frozen, ParallelLayout(), torch.float32)


def _start_student(name, layers, settings, teacher):
    packed = assemble(_load(name, layers), settings, ParallelLayout(), torch.float32, gpu=None)
    return Engine.start(packed, settings, ParallelLayout(), CPU, torch.float32, teacher=teacher)


def _step_of_pairs(name, source):
    """Make one step of all the pairs. Both answers are targets, and the solved problems before them are not."""
    spec = spec_for(source, model={"name": name}, seq_len=SEQ_LEN, objective="dpo")
    return next(steps_from(spec, spec.start(), PAIRS, epochs=1))


def _measure(take_step):
    """Time a step, and read the most memory that this process has ever had."""
    began = time.perf_counter()
    figures = take_step()
    # getrusage would count the peak of the process that started this one.
    peak_gb = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    return {"seconds": time.perf_counter() - began, "peak_gb": peak_gb, **figures}


def our_step(name, source, layers):
    step = _step_of_pairs(name, source)
    settings = EngineSettings(SEQ_LEN, share_prefixes=True).untuned()
    with _one_rank():
        checked_on_short_packs = settings.updated(seq_len=64)  # the checks are not what is timed
        engine = _start_student(name, layers, checked_on_short_packs, _start_teacher(name, checked_on_short_packs))
        cost = Cost.from_model_config(engine.model.config)
        (work,) = split_step(step, ranks=1, cost=cost, batching=settings.batching(share=True))

        def take_step(work):
            result = engine.forward_backward(work, DISTILL)
            engine.optim_step(lr=0.0)
            return {"tokens": work.info.tokens, "computed_tokens": result.computed_tokens, "loss": result.loss}

        take_step(RankStep.made_up([random_packs([8], vocab_size=99)]))  # it makes the optimizer's state
        return _measure(partial(take_step, work))


def trl_step(name, source, layers, trainer_name, batch_size):
    """Give one of TRL's trainers the same ids. It generates nothing, and recomputes no activations."""
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    is_gkd = trainer_name == "GKDTrainer"
    trainer_class = GKDTrainer if is_gkd else DistillationTrainer
    config_class = GKDConfig if is_gkd else DistillationConfig
    trainer = trainer_class(
        model=_load(name, layers),
        teacher_model=_load(name),
        args=config_class(f"{source}.trl", use_cpu=True, bf16=False, report_to=[], beta=0.0, temperature=1.0),
        train_dataset=Dataset.from_dict({"prompt": ["unused"]}),
        processing_class=AutoTokenizer.from_pretrained(name),
    )
    trainer.model.activation_checkpointing_disable()
    optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0, fused=True)
    collate = _collate_whole_rows if is_gkd else _collate_prompts_and_completions

    def take_step(packs):
        rows = [
            (torch.tensor(ids).long(), torch.tensor(labels).long())
            for ids, labels in zip(
                *(np.split(part, packs.offsets[1:-1]) for part in (packs.ids, packs.labels)), strict=True
            )
        ]
        targets = torch.tensor(packs.segment_targets.sum())
        total = 0
        for start in range(0, len(rows), batch_size):
            batch = collate(rows[start : start + batch_size])
            loss = trainer.compute_loss(trainer.model.train(), batch, num_items_in_batch=targets)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": total}

    take_step(random_packs([8], vocab_size=99))
    return _measure(partial(take_step, _step_of_pairs(name, source).packs))


def _padded(rows, **options):
    """Return the padded rows, and their attention mask."""
    masks = [torch.ones_like(row) for row in rows]
    return pad_sequence(rows, batch_first=True, **options), pad_sequence(masks, batch_first=True, **options)


def _collate_whole_rows(rows):
    ids, mask = _padded([ids for ids, _ in rows])
    labels = pad_sequence([labels for _, labels in rows], batch_first=True, padding_value=IGNORE)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _collate_prompts_and_completions(rows):
    places = [(labels != IGNORE).nonzero()[:, 0] for _, labels in rows]
    parts = [(ids[: targets[0]], ids[targets]) for (ids, _), targets in zip(rows, places, strict=True)]
    prompt_ids, prompt_mask = _padded([prompt for prompt, _ in parts], padding_side="left")
    completion_ids, completion_mask = _padded([completion for _, completion in parts])
    return {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": completion_ids,
        "completion_mask": completion_mask,
    }


def distill(runs, scratch, name=MODEL, layers=6):
    """Time one step on pairs with few-shot prompts. Each contender has a process of its own, for its peak memory."""
    arguments = (name, corpora.gsm8k_pairs(scratch, count=PAIRS, shots=SHOTS), layers)
    trl = partial(in_new_process, trl_step, *arguments)
    contenders = {
        "packing": partial(in_new_process, our_step, *arguments),
        "GKDTrainer, one batch": partial(trl, "GKDTrainer", 2 * PAIRS),
        "DistillationTrainer, one batch": partial(trl, "DistillationTrainer", 2 * PAIRS),
        "DistillationTrainer, a row a pass": partial(trl, "DistillationTrainer", 1),
    }
    return take_turns(contenders, runs)


def _packs_of_problems(tokenizer, file, count):
    """Cut GSM8K's questions and answers, as plain text, into `count` documents that each fill a pack."""
    problems = islice(read_json_lines(DATA / file), 4 * count)
    text = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems)
    documents = np.array(tokenizer(text)["input_ids"][: count * QUALITY_SEQ_LEN], np.int32).reshape(count, -1)
    return [Packs.of(ids, np.append(IGNORE, ids[1:]), np.array([len(ids)])) for ids in documents]


def distill_quality(_runs, _scratch, name="HuggingFaceTB/SmolLM2-135M", layers=3):
    """Train the same cut-down copy on the same steps in both ways, and measure each against the whole model."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    steps = [
        RankStep.made_up([packs]) for packs in _packs_of_problems(tokenizer, "sft/gsm8k_train.jsonl", QUALITY_STEPS)
    ]
    held_out = RankStep.made_up(_packs_of_problems(tokenizer, "sft/gsm8k_test.jsonl", 4))
    settings = EngineSettings(QUALITY_SEQ_LEN, share_prefixes=False).untuned()
    results = {}
    with _one_rank():
        teacher = _start_teacher(name, settings)
        for contender, objective in {"untrained": None, "fine-tuned": NextToken(), "distilled": DISTILL}.items():
            engine = _start_student(name, layers, settings, teacher if objective is DISTILL else None)
            for number, work in enumerate(steps if objective else []):
                engine.forward_backward(work, objective)
                engine.optim_step(lr=QUALITY_LR * (1 - number / len(steps)))
            engine.teacher = teacher
            metrics = engine.forward(held_out, DISTILL).metrics
            figures = {"held_out_kl": metrics["divergence"], "held_out_cross_entropy": metrics["cross_entropy"]}
            results[contender] = summarize([figures])
    return results
