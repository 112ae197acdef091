"""A user's own objective, given as a function."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from packing.core.errors import PackingError
from tests.formats.chats import jsonl
from tests.model.tiny import gradient
from tests.support import ROOT, config_of, sentences, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.reference import summed_losses

pytestmark = pytest.mark.slow

ROWS = [
    {"prompt": "the cat", "completion": f" {text}", "advantage": row % 5 - 2}
    for row, text in enumerate(sentences(60, longest=6))
]


def weighted(log_probs, targets, step):
    advantages = targets.columns["advantage"]
    by_example = advantages.new_zeros(targets.num_examples).index_put((targets.example,), advantages)
    return -(advantages * log_probs).sum() / step.target_tokens, {"advantage": by_example.sum() / step.examples}


@pytest.fixture
def config(model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    train = {"objective": f"{__name__}:weighted", "packs_per_step": 1, "max_steps": 1}
    return config_of(model, jsonl(tmp_path / "a.jsonl", ROWS), keep_columns=["advantage"], train=train)


def test_a_users_objective_gets_the_rows_columns_and_the_steps_counts(config, model, tmp_path):
    run = Run(config, tmp_path / "run", "train.sharding=fsdp", ranks=2)  # one rank has no pack

    reference = AutoModelForCausalLM.from_pretrained(model)
    packs = next(steps_of(spec_of(config), packs_per_step=1)).packs
    advantages = torch.tensor([float(ROWS[row]["advantage"]) for row in packs.origins["row"]])
    totals = torch.stack([total for total, _ in summed_losses(reference, packs)])
    loss = advantages @ totals / packs.segment_targets.sum()
    loss.backward()
    assert run["loss"] == pytest.approx([loss.item()], rel=1e-5)
    assert run["grad_norm"] == pytest.approx([gradient(reference).norm().item()], rel=1e-5)
    assert run["advantage"] == pytest.approx([advantages.mean().item()])
    assert run.job.saved_config["train"]["objective"] == f"{__name__}:weighted"
    assert not run.job.spec.remarks.ignored


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda log_probs, targets, step: targets.columns["score"], "KeyError.*Its columns are: advantage"),
        (lambda log_probs, targets, step: log_probs, "should return one number"),
        (lambda log_probs, targets, step: (log_probs.sum(), {"loss": 1}), "gives a metric 'loss'"),
        ("nowhere:loss", "Cannot import the objective"),
    ],
)
def test_a_fault_in_a_users_objective_is_named(config, tmp_path, objective, message):
    config["train"]["objective"] = objective
    with pytest.raises(PackingError, match=message):
        Run(config, tmp_path / "run")
