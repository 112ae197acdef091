"""A step of a reward model and of KTO on the CPU, beside TRL's trainers, on pairs with few-shot prompts.

Every prompt begins with the same solved problems. Neither contender recomputes activations.
"""

import copy
from functools import partial

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import corpora, peer
from benchmarks.common import MODEL, read_json_lines
from benchmarks.steps import _first_step, _load_smollm, _one_rank, _start_engine, _time_in_turns, _train
from packing.engine.loading.blueprint import Blueprint
from packing.objectives.kto import Kto
from packing.objectives.reward import Reward

_PAIRS = 2
_SHOTS = 3
_ON_THE_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "activation_checkpointing": False, "max_length": None}


def reward(runs, scratch):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    source = corpora.gsm8k_pairs(scratch, count=_PAIRS, shots=_SHOTS, same_shots=True)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.float32, num_labels=1)
    model.config.architectures = [type(model).__name__]
    trainer = RewardTrainer(
        model=copy.deepcopy(model),
        args=RewardConfig(str(scratch), **_ON_THE_CPU),
        train_dataset=Dataset.from_list(read_json_lines(source)),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
    )
    return _beside_trl(
        runs, source, Blueprint(model.config).apply_to(model), "reward", Reward(), trainer, rows_of_pair=1
    )


def kto(runs, scratch):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    source = corpora.gsm8k_pairs(scratch, count=_PAIRS, shots=_SHOTS, same_shots=True)
    trainer = KTOTrainer(
        model=_load_smollm(),
        ref_model=_load_smollm(),
        args=KTOConfig(str(scratch), per_device_train_batch_size=2 * _PAIRS, **_ON_THE_CPU),
        train_dataset=Dataset.from_list(read_json_lines(source)),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
    )
    return _beside_trl(runs, source, _load_smollm(), "kto", Kto(), trainer, rows_of_pair=2)


def _beside_trl(runs, source, model, name, objective, trainer, rows_of_pair):
    """TRL takes a pair's worth of rows in a pass, its smallest batch, which has the least padding."""
    optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0, fused=True)
    rows = list(trainer.train_dataset)
    trl_step = partial(peer.take_step, trainer, optimizer, batch_size=rows_of_pair)

    with _one_rank():
        step = _first_step(str(source), packs_per_step=8, objective=name)
        engine = _start_engine(model, share_prefixes=True)
        if objective.holds_reference:
            engine.keep_reference()
        our_step = partial(_train, engine, objective, step, share=True)
        our_step()  # each side makes its optimizer's state
        trl_step(rows[:rows_of_pair])
        return _time_in_turns({"packing": our_step, "TRL": partial(trl_step, rows)}, runs)
