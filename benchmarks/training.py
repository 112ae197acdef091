"""Training SmolLM2-135M, in float32 on the CPU."""

import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import corpora, peer
from benchmarks.common import MODEL, in_new_process, packing_command, read_json_lines, run_command, take_turns

ROWS = 13  # three steps: of a pack of 1,024, or of five rows
TRL_MODES = {  # padded batches are slower than either
    "TRL, packed": {"packing": True, "per_device_train_batch_size": 1},
    "TRL, one row a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
}


def _train(corpus, scratch, seq_len, **train):
    """Run `packing train` with one pack a step, and return the metrics of each step."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        config = {
            "model": {"name": MODEL, "dtype": "float32"},
            "data": {"sources": [corpus], "seq_len": seq_len},
            "train": {"packs_per_step": 1, **train},
            "run": {"dir": folder},
        }
        run_command(packing_command("train", config, scratch))
        return read_json_lines(Path(folder, "metrics.jsonl"))


def _total(steps, metric):
    return sum(step[metric] for step in steps)


def measure_ours(corpus, scratch):
    # Every row opens with the template's system prompt. Sharing is off, so that both sides compute every token.
    steps = _train(corpus, scratch, seq_len=1024, share_prefixes=False, activation_checkpointing=False)
    timed_steps = steps[1:]
    seconds = _total(timed_steps, "step_s")
    return {
        "tokens": steps[-1]["consumed_tokens"],
        "tokens_per_s": _total(timed_steps, "tokens") / seconds,
        "data_wait_share": _total(timed_steps, "data_wait_s") / seconds,
    }


def measure_trl(corpus, options):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    end_times = []  # of each step
    tokens_so_far = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            end_times.append(time.perf_counter())
            tokens_so_far.append(trainer._total_train_tokens)

    with tempfile.TemporaryDirectory() as out:
        # By default TRL recomputes activations, to save memory that is not short here.
        options |= {"num_train_epochs": 1, "activation_checkpointing": False}
        trainer = peer.make_trainer(model, tokenizer, peer.read_rows(corpus, out), out, **options)
        trainer.add_callback(Clock())
        trainer.train()
    timed_tokens = tokens_so_far[-1] - tokens_so_far[0]
    return {"tokens": tokens_so_far[-1], "tokens_per_s": timed_tokens / (end_times[-1] - end_times[0])}


def training(runs, scratch):
    """Compare one epoch of the same rows. The first step is left out of the speed."""
    corpus = corpora.gsm8k(scratch, ROWS)
    contenders = {"packing": partial(measure_ours, corpus, scratch)}
    for name, options in TRL_MODES.items():
        contenders[name] = partial(in_new_process, measure_trl, corpus, options)
    return take_turns(contenders, runs)


def tuned(runs, scratch):
    """Compare the eager and the tuned path on text. The first two of 12 steps are left out of the speed."""
    losses_by_run = []

    def measure(**train):
        steps = _train(corpora.TEXT, scratch, seq_len=512, max_steps=12, **train)
        losses = [step["loss"] for step in steps]
        losses_by_run.append(losses)
        differences = [abs(loss - eager_loss) for loss, eager_loss in zip(losses, losses_by_run[0], strict=True)]
        timed_steps = steps[2:]
        return {
            "tokens_per_s": _total(timed_steps, "tokens") / _total(timed_steps, "step_s"),
            "largest_loss_difference": max(differences),
            "graphs": steps[-1].get("compiled_graphs", 0),
            "peak_memory_gb": steps[-1]["peak_memory_bytes"] / 1e9,
        }

    contenders = {
        "eager": measure,
        "compiled, selective": partial(measure, compile=True, activation_checkpointing="selective"),
    }
    return take_turns(contenders, runs)
