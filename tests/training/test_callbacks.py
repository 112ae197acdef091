import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs
from tests.support import config_of, segments_of, steps_of
from tests.training.ranks import Run

OWN = """
import torch

class Recorder:
    def note(self, run, event):
        with open(f"{run.dir}/events-{run.rank}", "a") as file:
            print(event, run.step, file=file)

    def on_step(self, metrics, run):
        metrics["half"], metrics["loss"] = torch.tensor(metrics["step"] / 2), None
        if run.step == 3 and run.rank == 1:
            run.stop()

    def on_evaluate(self, metrics, run):
        self.note(run, "evaluate")

    def on_save(self, checkpoint, run):
        self.note(run, checkpoint.rpartition("/")[2])

    def on_end(self, run):
        self.note(run, "end")

def stop(metrics, run):
    run.stop()
"""


@pytest.fixture
def config(model, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_callbacks.py").write_text(OWN)
    train = {"packs_per_step": 2, "max_steps": 6, "eval_every": 2, "eval_steps": 1}
    return config_of(model, corpus, holdout=0.1, train=train, run={"dir": str(tmp_path / "run")})


def test_a_users_callback_sees_every_event_adds_a_metric_and_stops_all_ranks_at_once(config, tmp_path):
    run = Run(config, tmp_path / "run", "train.callbacks=[own_callbacks:Recorder]", ranks=2)
    assert run["half"] == [0.5, 1, 1.5] and None not in run["loss"] and run.kept() == ["step-00000003"]
    for rank in (0, 1):
        assert (run.folder / f"events-{rank}").read_text().splitlines() == ["evaluate 2", "step-00000003 3", "end 3"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_run_that_a_callback_stopped_has_a_model_and_can_go_on(config):
    for steps in (1, 2):
        result = packing.train(config, "train.callbacks=own_callbacks:stop")
        assert (result.steps, result.stopped_by) == (steps, None) and AutoModelForCausalLM.from_pretrained(
            result.model_dir
        )


@pytest.mark.parametrize(("event", "step"), [("on_step", 1), ("on_evaluate", 2), ("on_save", 6), ("on_end", 6)])
def test_one_that_raises_on_one_rank_gives_its_traceback_and_a_checkpoint(config, tmp_path, event, step):
    def broken(self, *given):
        return 1 / (given[-1].rank - 1)

    config["train"] |= {"callbacks": [type("Own", (), {event: broken})()], "sharding": "fsdp"}
    with pytest.raises(
        PackingError, match=rf"(?s)Own, in {event}, failed on rank 1.*in broken.*ZeroDivision.*Step {step} has been"
    ):
        Run(config, tmp_path / "run", ranks=2)
    assert (tmp_path / f"run/checkpoints/step-{step:08}/checkpoint.json").exists()


def test_a_misspelt_event_is_refused(config):
    config["train"]["callbacks"] = [type("Own", (), {"on_step_end": print})]
    with pytest.raises(PackingError, match="on_step_end, which is no event"):
        packing.train(config)


@torch.no_grad()
def accuracy(model, packs):
    hits = [
        (model(torch.tensor([ids])).logits[0, :-1].argmax(-1) == torch.tensor(labels[1:])).sum()
        for _, ids, labels in segments_of(packs)
    ]
    return sum(hits).item() / (packs.labels != IGNORE).sum()


@pytest.mark.parametrize(
    "layout", [[], ["train.sharding=fsdp", "train.sequence_parallel=2", "train.share_prefixes=true"]]
)
def test_accuracy_samples_and_the_first_evaluation_are_those_of_the_plain_model(
    config, model, tokenizer, tmp_path, layout
):
    Run(config, tmp_path / "first", "train.lr=1e-2", "train.max_steps=20", "train.eval_every=null")
    config["model"]["name"] = packing.export(tmp_path / "first", out=tmp_path / "trained")
    keys = (
        "train.lr=0",
        "train.max_steps=2",
        "train.token_accuracy=true",
        "train.eval_on_start=true",
        "train.eval_samples=2",
    )
    run, plain = (
        Run(config, tmp_path / "run", *keys, *layout, ranks=2),
        AutoModelForCausalLM.from_pretrained(tmp_path / "trained"),
    )
    assert run.metrics[0]["initial_eval_loss"] == run.metrics[1]["eval_loss"] and len(run["initial_eval_loss"]) == 1
    assert run["token_accuracy"][0] == pytest.approx(accuracy(plain, next(steps_of(run.job.spec, 2)).packs)) != 0
    held = Packs.join([step.packs for step in run.job.evaluation_set.steps()])
    assert run["eval_token_accuracy"] == pytest.approx([accuracy(plain, held)])
    for sample, (_, ids, _) in zip(run["eval_samples"][0], segments_of(held)[:2], strict=True):
        prompt = torch.tensor([ids[: min(16, len(ids) // 2)]])
        whole = plain.generate(prompt, attention_mask=torch.ones_like(prompt), max_length=64, do_sample=False)
        assert sample["prompt"] + sample["completion"] == tokenizer.decode(whole[0])
