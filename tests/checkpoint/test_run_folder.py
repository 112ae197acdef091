"""A run's folder is never mistaken for another run's, and nothing of the user's is deleted from it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from tests.formats.chats import jsonl
from tests.support import config_of, sentences
from tests.training.ranks import Run, job_of, weights_of


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setattr("ray.init", None)


@pytest.fixture(scope="module")
def other(model, tmp_path_factory):
    """Of the same shape, and with the same embeddings."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("other") / "model")
    changed = AutoModelForCausalLM.from_pretrained(model)
    changed.model.layers[0].mlp.up_proj.weight.data *= 2
    changed.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def finished(model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    config = config_of(
        {"name": str(model), "lora": {"rank": 4}}, corpus, train={"max_steps": 2}, run={"dir": str(folder)}
    )
    Run(config, folder)
    return config


@pytest.mark.parametrize("limit", [2, 9], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    "change",
    [
        "model.name={other}",
        "model.lora.rank=8",
        "model.lora.alpha=1",
        "model.lora.targets=[q_proj]",
        "model.lora=null",
        "model.overrides.rms_norm_eps=0.1",
        "model.init_untrained_tokens=true",
        "run.branch_from={other}",
    ],
)
def test_another_model_is_refused_and_the_key_is_named(finished, other, limit, change):
    with pytest.raises(PackingError, match=rf"{change.partition('=')[0]} was .* another run\.dir"):
        packing.train(finished, change.format(other=other), f"train.max_steps={limit}")


@pytest.mark.parametrize("change", ["train.lr=0.5", "train.loss_weighting=document", "train.max_steps=1"])
def test_a_finished_run_refuses_what_would_have_no_effect(finished, change):
    with pytest.raises(PackingError, match=rf"no effect: {change.partition('=')[0]} was .* another run\.dir"):
        packing.train(finished, change)


def test_any_other_change_is_announced(finished, model, tmp_path, capsys):
    moved = shutil.copytree(model, tmp_path / "moved")
    packing.train(finished, f"model.name={moved}", "train.workers=1", "model.lora.alpha=8")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Changed")]
    assert (
        line == f"Changed since step 2: model.name was {model} and is now {moved}; train.workers was auto and is now 1."
    )


def test_a_branch_of_a_lora_run_needs_the_same_base(finished, other, tmp_path):
    branch = (f"run.branch_from={finished['run']['dir']}", f"run.dir={tmp_path}", "train.max_steps=4")
    assert job_of(finished, *branch).parent
    with pytest.raises(PackingError, match=r"parent's model, but model\.name was"):
        job_of(finished, *branch, f"model.name={other}")


def test_a_hub_model_stays_at_the_commit_that_the_run_began_with(model, other, corpus, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--tiny"
    first = "a" * 40
    second = "b" * 40
    for commit, folder in ((first, model), (second, other)):
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()

    def offline(hub=str(tmp_path / "hub"), set_value=setattr):
        from huggingface_hub import constants

        set_value(constants, "HF_HUB_CACHE", hub)
        set_value(constants, "HF_HUB_OFFLINE", True)

    offline(set_value=monkeypatch.setattr)
    config = config_of({"name": "org/tiny", "lora": {"rank": 4}}, corpus, train={"max_steps": 4, "lr": 1e-2})
    (repository / "refs/main").write_text(first)
    whole = Run(config, tmp_path / "whole", before=offline)
    Run(config, tmp_path / "parts", before=offline, stop_at=2)
    (repository / "refs/main").write_text(second)
    with pytest.raises(PackingError, match=f"model.revision was main, at {first}"):
        job_of(config, f"run.dir={tmp_path / 'parts'}", f"model.revision={second}")
    resolved = tmp_path / "parts/resolved.yaml"
    assert job_of(resolved, f"run.dir={tmp_path / 'again'}").model.source.revision == first
    assert job_of(resolved).config.model.revision is None  # so that its own config still resumes the run
    assert Run(config, tmp_path / "parts", before=offline)["loss"] == whole["loss"]
    packing.train(config, f"run.dir={tmp_path / 'parts'}")
    assert json.loads((tmp_path / "parts/adapter/adapter_config.json").read_text())["revision"] == first


@pytest.mark.parametrize("stamp", [None, '{"step": 2}'], ids=["whole stamp", "stamp with only a step"])
def test_a_new_run_replaces_the_old_model_and_nothing_else(model, corpus, tmp_path, stamp):
    config = config_of(model, corpus, train={"max_steps": 2}, run={"dir": str(tmp_path)})
    Run(config, tmp_path)
    packing.train(config)
    if stamp:
        (tmp_path / "model/packing.json").write_text(stamp)
    (tmp_path / "model/README.md").write_text("mine")
    shutil.rmtree(tmp_path / "checkpoints")
    Run(config, tmp_path, "train.lr=0.1")
    saved = AutoModelForCausalLM.from_pretrained(packing.train(config, "train.lr=0.1").model_dir)
    assert torch.equal(saved.model.norm.weight, weights_of(tmp_path)["model/model.norm.weight"])
    assert (tmp_path / "model/README.md").read_text() == "mine"

    shutil.rmtree(tmp_path / "checkpoints")
    for key in ("model.name", "model.tokenizer"):
        with pytest.raises(PackingError, match=f"{key}=.* would be overwritten"):
            packing.train(config, f"{key}={tmp_path / 'model'}")
    shutil.copytree(model, tmp_path / "best")
    with pytest.raises(PackingError, match=r"best/config\.json was not written by this run"):
        packing.train(config, "run.keep_best=true", "data.holdout=0.1")


def test_weights_with_no_stamp_are_the_users_also_when_the_run_resumes(finished, tmp_path):
    folder = shutil.copytree(finished["run"]["dir"], tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    (folder / "model").mkdir()
    (folder / "model/model.safetensors").write_text("mine")
    with pytest.raises(PackingError, match=r"model/model\.safetensors was not written by this run"):
        packing.train(finished, f"run.dir={folder}")
    assert (folder / "model/model.safetensors").read_text() == "mine"


def test_a_checkpoint_that_holds_a_file_of_the_users_is_not_pruned(model, corpus, tmp_path):
    config = config_of(model, corpus, train={"max_steps": 3}, run={"checkpoint_every": 1, "keep_checkpoints": 1})
    Run(config, tmp_path, stop_at=1)
    (tmp_path / "checkpoints/step-00000001/notes.txt").write_text("mine")
    assert Run(config, tmp_path).kept() == ["step-00000001", "step-00000003"]


@pytest.mark.parametrize("where", ["sources", "eval"])
def test_a_bad_row_loses_no_step(model, tmp_path, monkeypatch, where):
    monkeypatch.setattr("packing.stream.read.sample._TOKENIZED_ROWS", 5)  # so that the sample misses it
    rows = [{"text": text} for text in sentences(100)]
    good = jsonl(tmp_path / "good.jsonl", rows)
    bad = jsonl(tmp_path / "bad.jsonl", [*rows, {"text": None}])
    config = config_of(model, good, block_bytes=900, shuffle=False, train={"packs_per_step": 4})
    config["data"][where] = [bad]
    if where == "eval":
        config["train"]["eval_every"] = 3
    with pytest.raises(PackingError, match=r"bad\.jsonl, row 100: .* has been saved"):
        Run(config, tmp_path / "run", ranks=2)
    done = len((tmp_path / "run/metrics.jsonl").read_text().splitlines())
    run = Run(config, tmp_path / "run", "data.bad_rows=skip")
    assert done >= 3 and f"Resuming after step {done}," in run.notices
    assert run["batch_digest"] == Run(config, tmp_path / "whole", "data.bad_rows=skip")["batch_digest"]
