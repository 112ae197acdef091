"""How evenly the ranks are loaded: long text mixed with GSM8K at 32,768, 8 ranks, 64 packs a step, an 8B model."""

import numpy as np

from benchmarks.common import DATA, spec_for, spread
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import split_step
from packing.stream.pack.block_packer import steps_from

COST = Cost(4.5e10, 786_432)


def measure(seed=0):
    maths = {"path": DATA / "sft/gsm8k_train.jsonl", "columns": {"prompt": "question", "completion": "answer"}}
    model = {"overrides": {"max_position_embeddings": 32768}}
    spec = spec_for(DATA / "text", maths, model=model, seq_len=32768, seed=seed)
    ours, plain = [], []
    for step in steps_from(spec, spec.start(), 64, 1):
        if step.info.packs == 64:
            loads = [
                sum(COST.of(packs.lengths).sum() for packs in share.micro_batches)
                for share in split_step(step, 8, COST)
            ]
            in_turn = np.add.reduceat(COST.of(step.packs.lengths), step.packs.bounds[:-1]).reshape(8, 8).sum(axis=0)
            ours.append(max(loads) / np.mean(loads))
            plain.append(in_turn.max() / in_turn.mean())
    return {"by cost": float(np.mean(ours)), "round-robin": float(np.mean(plain))}


def balance(runs, _scratch):
    found = [measure(seed) for seed in range(runs)]
    return {name: {"slowest_over_mean": spread([each[name] for each in found])} for name in found[0]}
