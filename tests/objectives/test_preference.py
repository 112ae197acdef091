"""The preference objectives, against TRL and against their formulas on plain transformers."""

import math
import shutil
from dataclasses import dataclass

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE
from packing.objectives.preference import Dpo, Ipo, Orpo, Simpo
from packing.stream.batching.steps import RankStep
from packing.stream.pack.output import packs_table
from tests.engine.steps import engine_of
from tests.formats.chats import jsonl
from tests.model.tiny import gradient
from tests.support import config_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run, weights_of
from tests.training.reference import summed_losses

pytestmark = pytest.mark.slow

LOG_2 = math.log(2)  # DPO's loss while the policy equals the reference
BETA = 0.3


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    rows = [
        {"prompt": prompt, "chosen": " the cat" + " sat" * (row % 3), "rejected": " a dog" + " ran" * (row % 4)}
        for row, prompt in enumerate(sentences(200, longest=8))
    ]
    train = {"objective": "dpo", "packs_per_step": 3, "max_steps": 4, "lr": 1e-3, "eval_steps": 2, "warmup": 0}
    source = jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
    return config_of(model, source, seq_len=128, holdout=0.15, train=train)


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    """A DPO run on one worker."""
    return Run(config, tmp_path_factory.mktemp("single"), "run.checkpoint_every=2")


@pytest.fixture(scope="module")
def third_step(config):
    """The packs of that run's step 3."""
    return list(steps_of(spec_of(config), packs_per_step=3))[2].packs


@pytest.fixture(scope="module")
def after_two_steps(single, tmp_path_factory):
    return packing.export(single.folder / "checkpoints/step-00000002", out=tmp_path_factory.mktemp("policy") / "model")


@pytest.fixture
def policy(after_two_steps):
    """That run's model before step 3. It has moved away from the reference."""
    return AutoModelForCausalLM.from_pretrained(after_two_steps)


@pytest.fixture
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model)


def engine_like(policy, reference, objective, **settings):
    """Make an engine that began with the weights of `reference`, and now has those of `policy`."""

    def start_from_the_reference(skeleton):
        skeleton.load_state_dict(reference.state_dict())

    engine = engine_of(policy.config, objective=objective, seq_len=128, before=start_from_the_reference, **settings)
    engine.model.load_state_dict(policy.state_dict())
    return engine


def gradient_error(engine, policy):
    return (gradient(engine.packed) - gradient(policy)).norm() / gradient(policy).norm()


def test_dpo_has_the_loss_and_gradient_of_trl(alone, single, third_step, policy, reference, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    options = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    unused_rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = DPOTrainer(policy, reference, options, train_dataset=unused_rows)
    segments = segments_of(third_step)
    pairs = []
    for (_, chosen, labels), (_, rejected, _) in zip(segments[::2], segments[1::2], strict=True):
        prompt = labels.count(IGNORE)
        pairs.append({"prompt_ids": chosen[:prompt], "chosen_ids": chosen[prompt:], "rejected_ids": rejected[prompt:]})
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(pairs))
    loss.backward()

    engine = engine_like(policy, reference, Dpo(), share_prefixes=True)
    result = engine.forward_backward(RankStep.made_up([third_step]), Dpo())
    assert abs(result.loss - LOG_2) > 0.01
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    assert gradient_error(engine, policy) < 1e-5
    assert single["loss"][2] == pytest.approx(result.loss, abs=1e-5)


@dataclass(frozen=True)
class Side:
    """The chosen or the rejected answers of a step. Each tensor is [pairs]."""

    log_prob: torch.Tensor  # summed over the answer's targets
    log_ratio: torch.Tensor  # the same, less the reference model's
    length: torch.Tensor

    @property
    def mean_log_prob(self):
        return self.log_prob / self.length

    @property
    def odds(self):
        return self.mean_log_prob.exp() / (1 - self.mean_log_prob.exp())


def sides_of(policy, reference, packs):
    """Return the chosen and the rejected `Side`, from plain transformers."""
    log_probs = -torch.stack([total for total, _ in summed_losses(policy, packs)])
    with torch.no_grad():
        reference_log_probs = -torch.stack([total for total, _ in summed_losses(reference, packs)])
    log_ratios = log_probs - reference_log_probs
    lengths = torch.tensor(packs.segment_targets)
    return [Side(log_probs[first::2], log_ratios[first::2], lengths[first::2]) for first in (0, 1)]


def dpo_losses(chosen, rejected):
    margin = BETA * (chosen.log_ratio - rejected.log_ratio)
    return -0.9 * F.logsigmoid(margin) - 0.1 * F.logsigmoid(-margin) - 0.5 * chosen.mean_log_prob


def ipo_losses(chosen, rejected):
    return (chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length - 1 / (2 * BETA)) ** 2


def orpo_losses(chosen, rejected):
    return -chosen.mean_log_prob - BETA * F.logsigmoid((chosen.odds / rejected.odds).log())


def simpo_losses(chosen, rejected):
    return -F.logsigmoid(BETA * (chosen.mean_log_prob - rejected.mean_log_prob) - 0.5)


@pytest.mark.parametrize(
    ("objective", "formula", "rewarded"),
    [
        (Dpo(beta=BETA, label_smoothing=0.1, sft_weight=0.5), dpo_losses, "log_ratio"),
        (Ipo(beta=BETA), ipo_losses, "log_ratio"),
        (Orpo(beta=BETA), orpo_losses, "mean_log_prob"),
        (Simpo(beta=BETA), simpo_losses, "mean_log_prob"),
    ],
    ids=["dpo", "ipo", "orpo", "simpo"],
)
def test_each_objective_is_the_mean_of_its_formula_over_the_steps_pairs(
    alone, third_step, policy, reference, objective, formula, rewarded
):
    chosen, rejected = sides_of(policy, reference, third_step)
    loss = formula(chosen, rejected).mean()
    loss.backward()

    engine = engine_like(policy, reference, objective)
    uneven_micro_batches = [third_step.slice(0, 1), third_step.slice(1, 3)]
    result = engine.forward_backward(RankStep.made_up(uneven_micro_batches), objective)
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert gradient_error(engine, policy) < 1e-4

    chosen_rewards = BETA * getattr(chosen, rewarded)
    rejected_rewards = BETA * getattr(rejected, rewarded)
    expected = {
        "reward_accuracy": (chosen_rewards > rejected_rewards).float().mean().item(),
        "reward_margin": (chosen_rewards - rejected_rewards).mean().item(),
        "reward_chosen": chosen_rewards.mean().item(),
        "reward_rejected": rejected_rewards.mean().item(),
    }
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def assert_same_run(run, expected):
    # Not the training steps' `reward_accuracy`: in step 1 every margin is zero, so rounding decides it.
    rewards = ("reward_margin", "reward_chosen", "reward_rejected")
    evaluated = [f"eval_{key}" for key in ("loss", "reward_accuracy", *rewards)]
    for key in ("loss", "grad_norm", *rewards, *evaluated):
        assert run[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-5), key


def test_dpo_starts_at_log_2_and_learns_the_preference(single):
    assert single["loss"][0] == pytest.approx(LOG_2)
    assert single["eval_reward_accuracy"] == pytest.approx([1])


@pytest.mark.parametrize(
    "settings",
    [
        ["train.sharding=ddp", "train.share_prefixes=false"],
        ["train.sharding=fsdp", "train.activation_checkpointing=true"],
        ["train.sequence_parallel=2", "train.forward_tokens=256"],
    ],
    ids=["ddp", "fsdp", "sequence"],
)
def test_two_workers_agree_with_one(config, single, tmp_path, settings):
    assert_same_run(Run(config, tmp_path, *settings, ranks=2), single)


def test_a_resumed_run_and_a_branch_have_the_same_reference_and_lora_copies_only_its_adapter(config, tmp_path):
    unbroken = Run(config, tmp_path / "unbroken", "model.lora.rank=2")
    Run(config, tmp_path / "resumed", "model.lora.rank=2", "train.sharding=fsdp", ranks=2, stop_at=2)
    resumed = Run(config, tmp_path / "resumed", "model.lora.rank=2")
    assert_same_run(resumed, unbroken)
    copied = [name for name in weights_of(resumed.folder) if name.startswith("reference/")]
    assert copied
    assert all("lora_" in name for name in copied)

    parent = resumed.folder / "checkpoints/step-00000002"
    assert unbroken["loss"][2] != pytest.approx(LOG_2, rel=1e-4)  # which a new reference would give
    assert_same_run(Run(config, tmp_path / "branch", "model.lora.rank=2", f"run.branch_from={parent}"), unbroken)


def test_a_branchs_reference_is_its_parents_weights_also_when_the_parent_has_gone(config, corpus, model, tmp_path):
    Run(config_of(model, corpus, holdout=0.15, train={"max_steps": 2, "lr": 1e-2}), tmp_path / "sft")
    branch = (f"run.branch_from={tmp_path / 'sft'}", "train.max_steps=6")
    unbroken = Run(config, tmp_path / "unbroken", *branch)
    assert unbroken["loss"][2] == pytest.approx(LOG_2)
    assert unbroken["loss"][3] != pytest.approx(LOG_2)

    Run(config, tmp_path / "resumed", *branch, stop_at=4)
    shutil.rmtree(tmp_path / "sft")
    assert_same_run(Run(config, tmp_path / "resumed", *branch), unbroken)


def test_a_branch_with_its_parents_config_goes_on_as_its_parent(config, single, tmp_path):
    assert_same_run(Run(config, tmp_path, f"run.branch_from={single.folder / 'checkpoints/step-00000002'}"), single)


def test_the_reference_stays_the_base_through_changes_of_what_is_frozen(config, reference, tmp_path):
    """Step 3 freezes weights that have trained, and step 4 trains some that were not in the reference."""
    Run(config, tmp_path, "model.freeze=[embed_tokens]", stop_at=2)
    shutil.copytree(tmp_path, tmp_path.with_suffix(".unchanged"))
    unchanged = Run(config, tmp_path.with_suffix(".unchanged"), "model.freeze=[embed_tokens]", stop_at=3)
    Run(config, tmp_path, "model.freeze=[embed_tokens, mlp]", "train.sharding=fsdp", ranks=2, stop_at=3)
    run = Run(config, tmp_path)
    assert run["loss"][2] == pytest.approx(unchanged["loss"][2], abs=1e-5)
    saved = weights_of(tmp_path)
    assert all(torch.equal(saved[f"reference/{name}"], weight) for name, weight in reference.named_parameters())


def test_a_run_that_kept_no_reference_cannot_resume_as_dpo(config, tmp_path):
    Run(config, tmp_path, "train.objective=orpo", stop_at=1)
    with pytest.raises(PackingError, match="needs a reference model"):
        Run(config, tmp_path)


def test_packed_pairs_are_read_back_as_pairs(config, model, tmp_path):
    packs, _ = epoch_of(config)
    pq.write_table(packs_table(packs, spec_of(config).sources), tmp_path / "a.parquet")
    again = config_of(model, tmp_path / "a.parquet", seq_len=128, shuffle=False)
    read_back, _ = epoch_of(again | {"train": {"objective": "dpo"}})
    assert read_back.digest() == packs.digest()
    with pytest.raises(PackingError, match="holds packed preference pairs"):
        epoch_of(again)


def test_a_trace_names_the_sides(single, third_step):
    sides = [document["side"] for document in packing.trace(single.folder, 3)["documents"]]
    assert sides == ["chosen", "rejected"] * (len(third_step.lengths) // 2)


def test_plan_counts_the_references_memory_and_its_pass(config, forked_planner):
    dpo = packing.plan(config, "train.compile=false")
    simpo = packing.plan(config, "train.compile=false", "train.objective=simpo")
    assert 1.2 < dpo["counts"]["flops"] / simpo["counts"]["flops"] < 1.4
    assert dpo["peak_memory_bytes"] > simpo["peak_memory_bytes"]
