"""Training on packs of groups has the losses and gradients of separate documents."""

from dataclasses import dataclass, replace

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from packing.objectives.base import Objective
from tests.stream.pack.test_bundles import answered_prompts
from tests.support import config_of, sentences, steps_of, write
from tests.training.ranks import Run, job_of
from tests.training.reference import plain_loop, summed_losses

pytestmark = pytest.mark.slow

TRAIN = {"packs_per_step": 3, "max_steps": 3, "lr": 1e-3, "eval_steps": 1}


def test_a_run_equals_the_plain_loop_over_a_resume_that_stops_sharing_and_shards(model, tmp_path):
    source = answered_prompts(tmp_path, 40, range(10, 50), range(2, 8))  # the larger groups are divided
    config = config_of(model, source, holdout=0.2, train=TRAIN)
    Run(config, tmp_path / "run", ranks=2, stop_at=2)
    run = Run(config, tmp_path / "run", "train.share_prefixes=false", "train.sharding=fsdp", ranks=2)

    losses, norms, trained = plain_loop(model, steps_of(run.job.spec, 3), run["lr"])
    assert run["loss"] == pytest.approx(losses, abs=1e-5)
    assert run["grad_norm"] == pytest.approx(norms, rel=1e-4)
    totals, counts = zip(*summed_losses(trained, next(run.job.evaluation_set.steps()).packs), strict=True)
    assert run["eval_loss"] == pytest.approx([sum(totals).item() / sum(counts)], abs=1e-4)

    assert max(run["computed_tokens"][:2]) <= 3 * 64 < min(run["tokens"]) / 2
    assert run["computed_tokens"][2] == run["tokens"][2]
    assert all(0.7 < fill <= 1 for fill in run["fill"])


def test_a_branch_goes_on_with_groups_of_strings_that_are_read_as_chats(model, tmp_path):
    questions = [f"{text}?" for text in sentences(20, longest=3) for _ in range(4)]
    source = write(tmp_path / "a.parquet", prompt=questions, completion=["Yes", "No", "Red", "Blue"] * 20)
    config = config_of(model, source, chat_template="chatml", seq_len=256, train={"packs_per_step": 1, "max_steps": 3})
    parent = Run(config, tmp_path / "parent", stop_at=1).job.spec.sources[0]
    assert parent.formats[0].as_chat and parent.group_by == "auto"
    branch = job_of(config, f"run.dir={tmp_path / 'branch'}", f"run.branch_from={tmp_path / 'parent'}")
    assert not branch.differs_from_parent


@dataclass(frozen=True)
class AboveTheGroup(Objective):
    """The square of how far each target's log-probability lies from its group's mean."""

    needs_whole_groups = True
    means: tuple = ()

    def for_step(self, step):
        keys = torch.cat([targets.group for targets in step.targets()])
        log_probs = torch.cat(step.log_probs())
        return replace(self, means=tuple((key, log_probs[keys == key].mean()) for key in keys.unique()))

    def loss(self, log_probs, targets, step):
        means = sum(mean * (targets.group == key) for key, mean in self.means)
        return (log_probs - means).square().sum() / step.target_tokens, {}


def test_an_objective_that_needs_whole_groups_sees_each_in_one_step(model, tmp_path):
    source = answered_prompts(tmp_path, 6, 30, 1, answers=50)  # a group exceeds a pack
    run = Run(config_of(model, source, train=TRAIN | {"objective": AboveTheGroup, "max_steps": 1}), tmp_path / "run")
    assert run["documents"] == [3 * 50] and run["fill"] == [1]

    packs = next(steps_of(run.job.spec, 3)).packs
    questions = torch.tensor(pq.read_table(source)["question"].to_numpy()[packs.origins["row"]])
    losses = torch.stack([total for total, _ in summed_losses(AutoModelForCausalLM.from_pretrained(model), packs)])
    variances = [losses[questions == question].var(correction=0).item() for question in questions.unique()]
    assert run["loss"] == pytest.approx([sum(variances) / 3], rel=1e-4)
