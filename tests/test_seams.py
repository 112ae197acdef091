"""The seams, used from outside the package: an objective with its option, row format and column; a head; a callback."""

import shutil
import sys
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.formats import FORMATS
from packing.model.heads.base import Head
from packing.objectives.base import Objective
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import assign_to_ranks
from packing.stream.pack.output import packs_table
from packing.training.callbacks.builtin import WorkerCallback
from packing.training.loop import CALLBACKS
from tests.formats.chats import jsonl
from tests.support import ROOT, config_of, epoch_of, segments_of, sentences, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.reference import summed_losses


@pytest.fixture
def graded(model, tmp_path, monkeypatch):
    """Rows of two or three graded answers, and a config for them. Only the working directory has the objective."""
    shutil.copy(ROOT / "tests/outside/ranking.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    texts = iter(sentences(150, 1, 5))
    rows = []
    for number in range(60):
        grades = [1 + number / 64, -1, 0.25][: 2 + number % 2]
        rows.append({"answers": [next(texts) for _ in grades], "grades": grades})
    train = {"objective": "ranking:Ranking", "sharpness": 0.05, "packs_per_step": 3, "max_steps": 1}
    built_in_formats = list(FORMATS)
    yield rows, config_of(model, jsonl(tmp_path / "graded.jsonl", rows), block_bytes=900, train=train)
    FORMATS[:] = built_in_formats
    sys.modules.pop("ranking", None)


def gradient_norm(model, loss):
    loss.backward()
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


def expected_metrics(model, rows, config):
    """Compute the first step of `Ranking` with plain transformers, one answer at a time."""
    reference = AutoModelForCausalLM.from_pretrained(model)
    packs = next(steps_of(spec_of(config), 3)).packs
    answer_losses = iter(loss for loss, _ in summed_losses(reference, packs))
    leads = []
    for row in dict.fromkeys(packs.origins["row"].tolist()):
        leads.append(sum(-grade * next(answer_losses) for grade in rows[row]["grades"]))
    leads = torch.stack(leads)
    loss = -F.logsigmoid(0.05 * leads).mean()
    wins = (leads > 0).float().mean().item()
    assert 0 < wins < 1
    return {"loss": loss.item(), "grad_norm": gradient_norm(reference, loss), "wins": wins}


@pytest.mark.parametrize("packer", ["fair", "best_fit", "in_order", "wrap", "none"])
def test_a_new_formats_examples_stay_whole_and_keep_their_column(graded, tokenizer, tmp_path, packer):
    rows, config = graded
    config["data"] |= {"packing": packer, "cache_dir": str(tmp_path / "cache")}
    cold, _ = epoch_of(config)
    warm, counts = epoch_of(config)
    assert counts.cache_hits == 60 and warm.digest() == cold.digest()

    spec = spec_of(config)
    seen = []
    for steps in assign_to_ranks(list(steps_of(spec)), 2, Cost(1, 1)):
        for packs in (packs for step in steps for packs in step.micro_batches):
            (pack,) = packs_table(packs, spec.sources).to_pylist()
            texts = [tokenizer.decode(ids, skip_special_tokens=True) for _, ids, _ in segments_of(packs)]
            for first in np.flatnonzero(~np.array(pack["continues"])):
                row = rows[pack["rows"][first]]
                example = slice(first, first + len(row["answers"]))
                assert texts[example] == row["answers"]
                assert pack["grade"][example] == row["grades"]
                seen.append(pack["rows"][first])
    assert sorted(seen) == list(range(60))


def test_an_example_is_never_cut(graded):
    rows, config = graded
    config["data"]["seq_len"] = 16
    with pytest.raises(PackingError, match=r"graded.jsonl, row \d+: .* data.overlong=drop"):
        epoch_of(config)
    config["data"]["overlong"] = "drop"
    packs, counts = epoch_of(config)
    kept = set(packs.origins["row"].tolist())
    assert 0 < counts.dropped_rows == 60 - len(kept) < 60
    assert len(packs.lengths) == sum(len(rows[row]["answers"]) for row in kept)


def test_an_edit_to_a_new_format_misses_the_cache_and_refuses_a_resume(graded, tmp_path):
    _, config = graded
    config["data"] |= {"cache_dir": str(tmp_path / "cache"), "seq_len": 128}
    before, _ = epoch_of(config)
    Run(config, tmp_path / "run")

    code = tmp_path / "ranking.py"
    code.write_text(code.read_text().replace("token_ids(text)", "token_ids(text.upper())"))
    del sys.modules["ranking"]
    after, counts = epoch_of(config)
    assert counts.cache_hits == 0 and len(after.ids) > len(before.ids)
    with pytest.raises(PackingError, match="the format or columns differ"):
        Run(config, tmp_path / "run", "train.max_steps=2")


def test_a_new_objectives_option_is_checked(graded):
    _, config = graded
    with pytest.raises(PackingError, match=r"train\.sharpness"):
        packing.load_config(config, ["train.sharpness=0"])
    with pytest.raises(PackingError, match=r"train\.beta"):
        packing.load_config(config, ["train.beta=0.2"])


def test_a_new_objective_has_the_loss_and_gradient_of_its_examples_alone(graded, model, tmp_path):
    rows, config = graded
    run = Run(config, tmp_path / "run", "train.sharding=fsdp", "train.sequence_parallel=2", ranks=4)
    for name, expected in expected_metrics(model, rows, config).items():
        assert run[name] == pytest.approx([expected], rel=1e-5)


def test_a_new_objective_reaches_ray_workers_that_cannot_import_it(graded, model, tmp_path, cluster):
    rows, config = graded
    (metrics,) = packing.train(config, f"run.dir={tmp_path}/run").metrics
    for name, expected in expected_metrics(model, rows, config).items():
        assert metrics[name] == pytest.approx(expected, rel=1e-5)

    packing.pack(config, out=tmp_path / "packed")
    packs = pq.read_table(tmp_path / "packed").to_pylist()
    grades = [grade for pack in packs for grade in pack["grade"]]
    assert sorted(grades) == sorted(grade for row in rows for grade in row["grades"])


@dataclass(frozen=True)
class WithEntropy(Head):
    def values(self, logits, targets):
        log_probs = logits.log_softmax(-1)
        entropies = -(log_probs.exp() * log_probs).sum(-1)
        return torch.stack([log_probs.gather(-1, targets[:, None])[:, 0], entropies], -1)


@dataclass(frozen=True)
class Centred(Objective):
    """It needs a head of its own, and the mean log-probability of the whole step."""

    head = WithEntropy()
    mean: float = 0

    def for_step(self, step):
        local_sum = sum((values.sum() for values in step.log_probs()), torch.zeros(()))
        return replace(self, mean=step.sum_over_ranks(local_sum).item() / step.counts.target_tokens)

    def loss(self, values, targets, step):
        log_probs, entropies = values.T
        return ((log_probs - self.mean).square() + entropies).sum() / step.target_tokens, {}


def test_a_new_head_and_a_pass_over_the_whole_step_give_the_plain_loss_and_gradient(model, corpus, tmp_path):
    config = config_of(model, corpus, train={"objective": Centred, "packs_per_step": 3, "max_steps": 1})
    run = Run(config, tmp_path, ranks=2)

    reference = AutoModelForCausalLM.from_pretrained(model)
    log_probs = []
    entropies = []
    for _, ids, _ in segments_of(next(steps_of(spec_of(config), 3)).packs):
        if len(ids) > 1:
            ids = torch.tensor(ids)
            tokens = torch.distributions.Categorical(logits=reference(ids[None]).logits[0, :-1])
            log_probs.append(tokens.log_prob(ids[1:]))
            entropies.append(tokens.entropy())
    log_probs = torch.cat(log_probs)
    loss = (log_probs - log_probs.mean().detach()).square().mean() + torch.cat(entropies).mean()
    assert run["loss"] + run["grad_norm"] == pytest.approx([loss.item(), gradient_norm(reference, loss)], rel=1e-5)


class Watcher(WorkerCallback):
    """It notes every event, adds a metric, and stops the run from the last rank alone."""

    def note(self, *event):
        with open(f"{self.state.job.folder}/events-{dist.get_rank()}", "a") as file:
            print(*event, file=file)

    def on_evaluate(self, metrics):
        self.note("evaluate", metrics["step"])
        self.state.stop = metrics["step"] == 4 and dist.get_rank() == 1

    def on_step(self, metrics):
        self.note("step", metrics["step"])
        metrics["twice"] = 2 * metrics["loss"]

    def on_save(self, checkpoint):
        self.note("save", checkpoint.step)

    def on_end(self):
        self.note("end")


def add_callback():
    CALLBACKS.append(Watcher)


def test_a_new_callback_sees_every_event_adds_a_metric_and_stops_all_ranks(model, corpus, tmp_path):
    train = {"packs_per_step": 2, "max_steps": 9, "eval_every": 2, "eval_steps": 1}
    run = Run(config_of(model, corpus, holdout=0.1, train=train), tmp_path, ranks=2, before=add_callback)
    expected = ["step 1", "evaluate 2", "step 2", "step 3", "evaluate 4", "step 4", "save 4", "end"]
    assert [(tmp_path / f"events-{rank}").read_text().splitlines() for rank in (0, 1)] == [expected] * 2
    assert run["twice"] == [2 * loss for loss in run["loss"]] and run.kept() == ["step-00000004"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.objective=ppo", "train.objective should be one of sft"),
        ("data.sources.0.format=csv", "should be auto or one of text"),
    ],
)
def test_a_name_that_no_table_has_is_refused(model, corpus, tmp_path, override, message):
    with pytest.raises(PackingError, match=message):
        packing.train(config_of(model, corpus, run={"dir": str(tmp_path)}), override)
