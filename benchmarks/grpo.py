"""A GRPO update on 8 answers to each long prompt: through `packing.Engine`, and by TRL on the same rollouts."""

import time
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from benchmarks.common import DATA, MODEL, read_json_lines, take_turns
from packing.core.tokens import IGNORE

PROMPTS = 1  # each more adds over a minute and a half to three runs on two cores
ANSWERS = 8
# Sharing leaves a fifth of the tokens. All rows have one length, so TRL computes no padding.
PROMPT_TOKENS = 384
ANSWER_TOKENS = 36


class TrlOnRollouts:
    """TRL's `GRPOTrainer` on token rows, which it gets through its `rollout_func`. A group's rows follow each other."""

    def __init__(self, model, tokenizer, rows, answers, out, **options):
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        def look_up_rollouts(prompts, _trainer):
            rollouts = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
            for row in (rows[int(prompt)] for prompt in prompts):
                start = next(place for place, label in enumerate(row["labels"]) if label != IGNORE)
                rollouts["prompt_ids"].append(row["input_ids"][:start])
                rollouts["completion_ids"].append(row["input_ids"][start:])
                rollouts["env_mask"].append([int(label != IGNORE) for label in row["labels"][start:]])
            return rollouts

        def look_up_rewards(prompts, **_):
            return [rows[int(prompt)]["reward"] for prompt in prompts]

        settings = GRPOConfig(
            str(out),
            use_cpu=True,
            bf16=False,
            report_to=[],
            gradient_checkpointing=False,  # transformers 5.17 knows it by this name only
            pad_to_multiple_of=None,
            num_generations=answers,
            per_device_train_batch_size=len(rows),
            **options,
        )
        prompts = [{"prompt": str(number)} for number in range(len(rows))]
        self.trainer = GRPOTrainer(
            model,
            look_up_rewards,
            settings,
            train_dataset=Dataset.from_list(prompts),
            processing_class=tokenizer,
            rollout_func=look_up_rollouts,
        )
        self.trainer.current_gradient_accumulation_steps = 1  # as its loop would set it
        model.train()
        self.batch = self.trainer._generate_and_score_completions(prompts)

    def backward(self, start, stop):
        """Add the gradient of these rows' part of the loss, and return that part."""
        part = {name: values[start:stop] if values.ndim else values for name, values in self.batch.items()}
        loss = self.trainer.compute_loss(self.trainer.model, part)
        loss.backward()
        return loss.item()


def make_rollouts(tokenizer):
    """Make prompts of solved GSM8K problems. The answers are the beginnings of other problems' solutions."""
    problems = iter(read_json_lines(DATA / "sft/gsm8k_train.jsonl"))
    rows = []
    for group in range(PROMPTS):
        solved = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in islice(problems, 8))
        prompt = tokenizer(solved)["input_ids"][:PROMPT_TOKENS]
        solutions = (tokenizer(problem["answer"])["input_ids"] for problem in problems)
        answers = islice((ids[:ANSWER_TOKENS] for ids in solutions if len(ids) >= ANSWER_TOKENS), ANSWERS)
        for number, answer in enumerate(answers):
            labels = [IGNORE] * len(prompt) + answer
            # No reward is the group's mean, so `packing` can skip no row.
            rows.append({"input_ids": prompt + answer, "labels": labels, "group": group, "reward": float(number < 3)})
    return rows


def grpo(runs, scratch, name=MODEL):
    """Time the update, with a learning rate of 0 so that every run has the same weights."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = make_rollouts(tokenizer)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peer = TrlOnRollouts(model, tokenizer, rows, ANSWERS, scratch / "grpo")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def trl_update(row_count=None):
        began = time.perf_counter()
        for start in range(0, row_count or len(rows), ANSWERS):
            peer.backward(start, start + (row_count or ANSWERS))
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        return {"seconds": time.perf_counter() - began, "grad_norm": grad_norm}

    config = {"model": {"name": name, "dtype": "float32"}, "data": {"seq_len": 512}, "train": {"objective": "grpo"}}
    with packing.Engine(config) as engine:

        def our_update(rows=rows):
            began = time.perf_counter()
            result = engine.forward_backward(rows, objective="grpo")
            grad_norm = engine.optim_step(lr=0.0)["grad_norm"]
            counts = {"tokens": result["tokens"], "computed_tokens": result["computed_tokens"]}
            return {"seconds": time.perf_counter() - began, "grad_norm": grad_norm, **counts}

        # A first, short update makes each optimizer's state.
        our_update([{"input_ids": rows[0]["input_ids"][:8], "advantage": 1.0}])
        trl_update(row_count=1)
        return take_turns({"packing.Engine": our_update, "GRPOTrainer, a group a pass": trl_update}, runs)
