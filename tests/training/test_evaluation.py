"""Evaluation during a run: the hold-out, its figures against plain transformers, and the best checkpoint."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from packing.core.tokens import IGNORE, Packs
from tests.support import config_of, epoch_of, segments_of, sentences, steps_of, write
from tests.training.ranks import Run, job_of, weights_of
from tests.training.reference import mean_loss

pytestmark = pytest.mark.slow


def rows_of(spec):
    return {origin for step in steps_of(spec, epochs=2) for origin in step.packs.origins.tolist()}


def test_held_out_rows_are_never_trained_on(config):
    job = job_of(config, "data.holdout=0.2", "data.block_bytes=700")
    trained = rows_of(job.spec)
    held_out = rows_of(job.evaluation)
    assert not trained & held_out
    assert len(trained | held_out) == 300
    assert 40 < len(held_out) < 80


def test_the_best_checkpoint_is_kept_and_evaluation_can_be_capped(config, tmp_path):
    config["data"]["holdout"] = 0.3
    config["train"] |= {"eval_every": 1, "eval_steps": 1}
    config["run"] |= {"keep_best": True, "keep_checkpoints": 1}
    Run(config, tmp_path, "train.max_steps=2")
    run = Run(config, tmp_path, "train.lr=5")  # which ruins the model after step 2
    assert min(run["eval_loss"]) == run["eval_loss"][1]
    assert run.kept() == ["step-00000002", "step-00000004"]
    assert 200 < run["eval_target_tokens"][0] < 4 * 64


@torch.no_grad()
def test_evaluation_equals_a_plain_loop_and_leaves_training_alone(config, model, tmp_path):
    files = {
        "a": write(tmp_path / "a.parquet", text=sentences(9, seed=9)),
        "b": write(tmp_path / "b.parquet", text=sentences(14, seed=14)),
    }
    config["train"]["max_steps"] = 5
    run = Run(config, tmp_path / "run", f"data.eval=[{files['a']}, {files['b']}]", "train.eval_every=2")
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == [2, 4, 5]
    assert run["loss"] == Run(config, tmp_path / "without")["loss"]

    trained = AutoModelForCausalLM.from_pretrained(model)
    saved = weights_of(run.folder)
    trained.load_state_dict({name: saved[f"model/{name}"] for name in trained.state_dict()})
    packs = {name: epoch_of(config_of(model, file))[0] for name, file in files.items()}
    loss = mean_loss(trained, Packs.join(list(packs.values()))).item()
    assert run["eval_loss"][-1] == pytest.approx(loss, rel=1e-5)
    assert run["eval_perplexity"][-1] == pytest.approx(math.exp(loss), rel=1e-5)
    source_losses = {name: mean_loss(trained, packs[name]).item() for name in files}
    assert run["eval_source_loss"][-1] == pytest.approx(source_losses, abs=1e-5)


@pytest.fixture(scope="module")
def trained(model, corpus, tmp_path_factory):
    """The folder of a model that has learnt enough to guess some tokens."""
    folder = tmp_path_factory.mktemp("trained")
    Run(config_of(model, corpus, train={"packs_per_step": 2, "max_steps": 20, "lr": 1e-2}), folder / "run")
    return packing.export(folder / "run", out=folder / "model")


@torch.no_grad()
def token_accuracy(model, packs):
    hits = 0
    for _, ids, labels in segments_of(packs):
        guesses = model(torch.tensor([ids])).logits[0, :-1].argmax(-1)
        hits += (guesses == torch.tensor(labels[1:])).sum().item()
    return hits / (packs.labels != IGNORE).sum()


@pytest.mark.parametrize(
    "layout",
    [[], ["train.sharding=fsdp", "train.sequence_parallel=2", "train.share_prefixes=true"]],
    ids=["ddp", "fsdp, sequence parallelism and shared prefixes"],
)
def test_accuracy_samples_and_the_first_evaluation_are_those_of_the_plain_model(
    trained, corpus, tokenizer, tmp_path, layout
):
    train = {"packs_per_step": 2, "max_steps": 2, "lr": 0, "token_accuracy": True}
    train |= {"eval_every": 2, "eval_steps": 1, "eval_on_start": True, "eval_samples": 2}
    run = Run(config_of(trained, corpus, holdout=0.1, train=train), tmp_path, *layout, ranks=2)
    plain = AutoModelForCausalLM.from_pretrained(trained)

    assert run["initial_eval_loss"] == [run.metrics[0]["initial_eval_loss"]] == [run.metrics[1]["eval_loss"]]
    first_step = next(steps_of(run.job.spec, 2))
    assert run["token_accuracy"][0] == pytest.approx(token_accuracy(plain, first_step.packs))
    assert run["token_accuracy"][0] > 0
    held_out = Packs.join([step.packs for step in run.job.evaluation_set.steps()])
    assert run["eval_token_accuracy"] == pytest.approx([token_accuracy(plain, held_out)])

    (samples,) = run["eval_samples"]
    assert len(samples) == 2
    for sample, (_, ids, _) in zip(samples, segments_of(held_out)[:2], strict=True):
        prompt = torch.tensor([ids[: min(16, len(ids) // 2)]])
        whole = plain.generate(prompt, attention_mask=torch.ones_like(prompt), max_length=64, do_sample=False)
        assert sample["prompt"] + sample["completion"] == tokenizer.decode(whole[0])
