"""Preference objectives and a user's own, against plain transformers and TRL."""

import functools
import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.stream.batching.steps import RankStep
from packing.stream.pack.output import packs_table
from tests.engine.steps import step_of
from tests.formats.chats import jsonl
from tests.model.tiny import gradient
from tests.support import ROOT, config_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run, weights_of
from tests.training.reference import summed_losses

REWARDS = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    rows = [
        {"prompt": prompt, "chosen": " the cat" + " sat" * (i % 3), "rejected": " a dog" + " ran" * (i % 4)}
        for i, prompt in enumerate(sentences(200, longest=8))
    ]
    train = {"objective": "dpo", "packs_per_step": 3, "max_steps": 4, "lr": 1e-3, "eval_steps": 2, "warmup": 0}
    source = jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
    return config_of(model, source, seq_len=128, holdout=0.15, train=train)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    @functools.cache
    def run(*settings, ranks=1):
        return Run(config, tmp_path_factory.mktemp("run"), *settings, ranks=ranks)

    return run


@pytest.fixture(scope="module")
def moved(run, tmp_path_factory):
    """A run that stopped after step 2, and its model then."""
    folder = run("run.checkpoint_every=2").folder / "checkpoints/step-00000002"
    return packing.export(folder, out=tmp_path_factory.mktemp("moved") / "model")


def third_step(config):
    return list(steps_of(spec_of(config), 3))[2].packs


def test_dpo_has_the_loss_and_gradient_of_trl(alone, config, run, model, moved, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    policy, reference = (AutoModelForCausalLM.from_pretrained(each) for each in (moved, model))
    options = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = DPOTrainer(policy, reference, options, train_dataset=rows)
    sides = [
        (ids[: labels.count(-100)], ids[labels.count(-100) :]) for _, ids, labels in segments_of(third_step(config))
    ]
    pairs = [
        {"prompt_ids": c[0], "chosen_ids": c[1], "rejected_ids": r[1]}
        for c, r in zip(sides[::2], sides[1::2], strict=True)
    ]
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(pairs))
    loss.backward()

    step = step_of(
        policy.config,
        objective="dpo",
        seq_len=128,
        share_prefixes=True,
        before=lambda own: own.load_state_dict(reference.state_dict()),
    )
    step.packed.model.load_state_dict(policy.state_dict())
    result = step.backward(RankStep.made_up([third_step(config)]))
    assert result.loss == pytest.approx(loss.item(), abs=1e-5) and abs(result.loss - 0.693) > 0.01
    assert (gradient(step.packed) - gradient(policy)).norm() < 1e-5 * gradient(policy).norm()
    assert run("run.checkpoint_every=2")["loss"][2] == pytest.approx(result.loss, abs=1e-5)


def odds(score):
    return score.exp() / (1 - score.exp())


FORMULAS = {  # of [2, pairs]: the sums of log-probabilities, the reference's, and the numbers of targets
    "dpo": lambda s, r, n: (
        -0.9 * F.logsigmoid(h := 0.3 * ((s - r)[0] - (s - r)[1])) - 0.1 * F.logsigmoid(-h) - 0.5 * (s / n)[0]
    ),
    "ipo": lambda s, r, n: (((s - r) / n)[0] - ((s - r) / n)[1] - 1 / 0.6) ** 2,
    "orpo": lambda s, r, n: -(s / n)[0] - 0.3 * F.logsigmoid((odds((s / n)[0]) / odds((s / n)[1])).log()),
    "simpo": lambda s, r, n: -F.logsigmoid(0.3 * ((s / n)[0] - (s / n)[1]) - 0.5),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_each_objective_is_the_mean_of_its_formula_over_the_steps_pairs(alone, config, model, moved, name):
    policy, reference = (AutoModelForCausalLM.from_pretrained(each) for each in (moved, model))
    packs, own = third_step(config), {"label_smoothing": 0.1, "sft_weight": 0.5} if name == "dpo" else {}
    sums, before = (
        -torch.stack([e for e, _ in summed_losses(each, packs)]).view(-1, 2).T for each in (policy, reference)
    )
    sizes = torch.tensor(packs.segment_targets).view(-1, 2).T
    loss = FORMULAS[name](sums, before.detach(), sizes).mean()
    loss.backward()

    step = step_of(
        policy.config,
        objective=name,
        beta=0.3,
        seq_len=128,
        before=lambda m: m.load_state_dict(reference.state_dict()),
        **own,
    )
    step.packed.model.load_state_dict(policy.state_dict())
    result = step.backward(RankStep.made_up([packs.slice(0, 1), packs.slice(1, 3)]))
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert (gradient(step.packed) - gradient(policy)).norm() < 1e-4 * gradient(policy).norm()
    chosen, rejected = 0.3 * (sums - before if name in ("dpo", "ipo") else sums / sizes).detach()
    expected = [each.float().mean().item() for each in (chosen > rejected, chosen - rejected, chosen, rejected)]
    assert [result.metrics[key] for key in REWARDS] == pytest.approx(expected, abs=1e-5)


def assert_same_run(found, expected):
    for key in ("loss", "grad_norm", "eval_loss", *REWARDS[1:], *(f"eval_{each}" for each in REWARDS)):
        assert found[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-5), key


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.sharding=ddp", "train.share_prefixes=false"],
        ["train.sharding=fsdp", "train.activation_checkpointing=true"],
        ["train.sequence_parallel=2", "train.forward_tokens=256"],
    ],
)
def test_two_workers_agree_with_one(run, settings):
    single = run("run.checkpoint_every=2")
    assert_same_run(run(*settings, ranks=2), single)
    assert single["loss"][0] == pytest.approx(0.693147) and single["eval_reward_accuracy"] == [pytest.approx(1)]


@pytest.mark.slow
def test_a_resumed_run_has_the_same_reference_and_lora_copies_only_its_adapter(config, run, tmp_path):
    Run(config, tmp_path, "model.lora.rank=2", "train.sharding=fsdp", ranks=2, stop_at=2)
    assert_same_run(Run(config, tmp_path, "model.lora.rank=2"), run("model.lora.rank=2"))
    copied = [name for name in weights_of(tmp_path) if name.startswith("reference/")]
    assert copied and all("lora_" in name for name in copied)


@pytest.mark.slow
def test_a_branchs_reference_is_its_parents_weights_also_when_the_parent_has_gone(config, corpus, model, tmp_path):
    Run(config_of(model, corpus, holdout=0.15, train={"max_steps": 2, "lr": 1e-2}), tmp_path / "sft")
    branch = (f"run.branch_from={tmp_path / 'sft'}", "train.max_steps=6")
    unbroken = Run(config, tmp_path / "unbroken", *branch)
    Run(config, tmp_path / "run", *branch, stop_at=4)
    shutil.rmtree(tmp_path / "sft")
    assert unbroken["loss"][2] == pytest.approx(0.693147) != unbroken["loss"][3]
    assert_same_run(Run(config, tmp_path / "run", *branch), unbroken)


def test_a_run_that_kept_no_reference_cannot_resume_as_dpo(config, tmp_path):
    Run(config, tmp_path, "train.objective=orpo", stop_at=1)
    with pytest.raises(PackingError, match="needs a reference model"):
        Run(config, tmp_path)


def test_packed_pairs_are_read_back_as_pairs_and_a_trace_names_their_sides(config, run, model, tmp_path):
    packs = epoch_of(config)[0]
    pq.write_table(packs_table(packs, spec_of(config).sources), tmp_path / "a.parquet")
    again = config_of(model, tmp_path / "a.parquet", seq_len=128, shuffle=False)
    assert epoch_of(again | {"train": {"objective": "dpo"}})[0].digest() == packs.digest()
    with pytest.raises(PackingError, match="holds packed preference pairs"):
        epoch_of(again)
    sides = [each["side"] for each in packing.trace(run("run.checkpoint_every=2").folder, 3)["documents"]]
    assert sides == ["chosen", "rejected"] * (len(third_step(config).lengths) // 2)


@pytest.mark.extended
def test_plan_counts_the_references_memory_and_its_pass(config):
    dpo, simpo = (packing.plan(config, "train.compile=false", f"train.objective={each}") for each in ("dpo", "simpo"))
    assert 1.2 < dpo["counts"]["flops"] / simpo["counts"]["flops"] < 1.4
    assert dpo["peak_memory_bytes"] > simpo["peak_memory_bytes"]


@pytest.fixture
def scored(model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = [
        {"prompt": "the cat", "completion": f" {e}", "advantage": i % 5 - 2} for i, e in enumerate(sentences(60, 0, 6))
    ]
    train = {"objective": "jobs.advantage:weighted", "packs_per_step": 3, "max_steps": 1}
    return rows, config_of(model, jsonl(tmp_path / "a.jsonl", rows), keep_columns=["advantage"], train=train)


def test_a_users_objective_gets_the_rows_columns_and_the_steps_counts(scored, model, tmp_path):
    rows, config = scored
    run = Run(config, tmp_path / "run", "train.sharding=fsdp", "train.packs_per_step=1", ranks=2)  # one rank has none
    reference, packs = AutoModelForCausalLM.from_pretrained(model), next(steps_of(spec_of(config), 1)).packs
    advantages = torch.tensor([float(rows[row]["advantage"]) for row in packs.origins["row"]])
    loss = advantages @ torch.stack([each for each, _ in summed_losses(reference, packs)]) / packs.segment_targets.sum()
    loss.backward()
    assert run["loss"] + run["grad_norm"] == pytest.approx([loss.item(), gradient(reference).norm().item()], rel=1e-5)
    assert run["advantage"] == pytest.approx([advantages.mean().item()])
    assert "jobs.advantage:weighted" in json.dumps(run.job.saved_config) and not run.job.spec.remarks.ignored


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda log_probs, targets, step: targets.columns["score"], "KeyError.*Its columns are: advantage"),
        (lambda log_probs, targets, step: log_probs, "should return one number"),
        (lambda log_probs, targets, step: (log_probs.sum(), {"loss": 1}), "gives a metric 'loss'"),
        ("nowhere:loss", "Cannot import the objective"),
    ],
)
def test_a_fault_in_a_users_objective_is_named(scored, tmp_path, objective, message):
    scored[1]["train"]["objective"] = objective
    with pytest.raises(PackingError, match=message):
        Run(scored[1], tmp_path / "run")
