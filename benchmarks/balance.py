"""How evenly the ranks are loaded: long text mixed with GSM8K at 32,768, 8 ranks, 64 packs a step, an 8B model."""

import numpy as np

from benchmarks.common import DATA, spec_for, spread
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import split_step
from packing.stream.local import steps_from

COST = Cost(linear=4.5e10, quadratic=786_432)
SEQ_LEN = 32768
RANKS = 8
PACKS_PER_STEP = 64


def _loads_by_cost(step):
    """Return each rank's FLOPs when the product shares out the step."""
    return [
        sum(COST.segment_flops(packs.lengths).sum() for packs in rank_step.micro_batches)
        for rank_step in split_step(step, RANKS, COST)
    ]


def _loads_round_robin(step):
    """Return each rank's FLOPs when the packs are dealt out in turn."""
    pack_flops = np.add.reduceat(COST.segment_flops(step.packs.lengths), step.packs.bounds[:-1])
    return pack_flops.reshape(-1, RANKS).sum(axis=0)


def measure(seed=0):
    """Return the busiest rank's load over the mean load, averaged over the full steps of one epoch."""
    columns = {"prompt": "question", "completion": "answer"}
    maths = {"path": DATA / "sft/gsm8k_train.jsonl", "columns": columns, "as_chat": False}
    model = {"overrides": {"max_position_embeddings": SEQ_LEN}}
    spec = spec_for(DATA / "text", maths, model=model, seq_len=SEQ_LEN, seed=seed)
    imbalances = {"by cost": [], "round-robin": []}
    for step in steps_from(spec, spec.start(), PACKS_PER_STEP, epochs=1):
        if step.info.packs == PACKS_PER_STEP:
            for name, loads in (("by cost", _loads_by_cost(step)), ("round-robin", _loads_round_robin(step))):
                imbalances[name].append(np.max(loads) / np.mean(loads))
    return {name: float(np.mean(values)) for name, values in imbalances.items()}


def balance(runs, _scratch):
    by_seed = [measure(seed) for seed in range(runs)]
    return {name: {"slowest_over_mean": spread([result[name] for result in by_seed])} for name in by_seed[0]}
