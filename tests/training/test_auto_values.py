"""The defaults that a run works out as it begins, and that it keeps."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.stream.settings import Conventions
from packing.stream.startup import make_spec
from tests.checkpoint.stored import enter_copy
from tests.formats.chats import jsonl
from tests.support import config_of, write
from tests.training.ranks import Run, job_of


@pytest.mark.parametrize(
    ("overrides", "lr"),
    [
        ([], 2e-5),
        (["model.lora.rank=4"], 2e-4),
        (["model.from_scratch=true"], 3e-4),
        (["train.objective=dpo"], 1e-6),
        (["train.objective=simpo", "model.lora.rank=4"], 1e-5),
        (["train.objective=dpo", "train.lr=0.5"], 0.5),
    ],
)
def test_the_learning_rate_follows_what_trains_and_the_objective(model, tmp_path, overrides, lr):
    has_pairs = any("objective" in override for override in overrides)
    row = {"prompt": "a", "chosen": " b", "rejected": " c"} if has_pairs else {"text": "a b"}
    job = job_of(config_of(model, jsonl(tmp_path / "a.jsonl", [row]), run={"dir": str(tmp_path / "run")}), *overrides)
    assert job.saved_config["train"]["lr"] == job.schedule.config.lr == lr
    assert job.config.run.checkpoint_every_s == 30 * 60


def test_a_released_run_and_its_branches_keep_the_values_that_it_began_with(tmp_path, monkeypatch):
    enter_copy("released", tmp_path, monkeypatch)
    automatic = ("row_function.yaml", "data.seq_len=auto", "train.lr=auto")
    resumed = job_of(*automatic).saved_config
    assert (resumed["data"]["seq_len"], resumed["train"]["lr"]) == (64, 0.01)
    assert resumed["run"]["checkpoint_every_s"] is None

    branching = (*automatic, "run.dir=new", "run.branch_from=row_function")
    branch = job_of(*branching)
    assert (branch.config.data.seq_len, branch.config.train.lr, branch.spec.is_new) == (64, 0.01, False)
    assert job_of(*branching, "data.seq_len=32").spec.is_new

    added = write(tmp_path / "added.parquet", text=["a b"])
    assert job_of(*branching, f"data.sources=[{added}]").config.data.seq_len == 512  # the model's context
    pairs = jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": " b", "rejected": " c"}])
    assert job_of(*branching, f"data.sources=[{pairs}]", "train.objective=dpo").config.train.lr == 1e-6


def test_a_run_under_auto_is_traced_and_resumes_from_its_resolved_config(model, tmp_path, capsys):
    source = write(tmp_path / "a.parquet", input_ids=[[5] * 9] * 3, labels=[[-100] * 4 + [5] * 5] * 3)
    config = config_of(model, source, seq_len="auto", train={"epochs": 2})
    run = Run(config, tmp_path / "run", stop_at=1)
    assert len(packing.trace(run.folder, 1)["documents"]) == 3

    latest = checkpoints.newest(run.job.folder)
    for given in (config | {"run": {"dir": str(run.folder)}}, run.folder / "resolved.yaml"):
        job = job_of(given)
        assert (job.saved_config, job.spec.is_new) == (run.job.saved_config, False)
        announce_changes(job.config, latest)
    assert "Changed" not in capsys.readouterr().err


def test_a_batches_state_goes_on_with_rows_that_a_new_stream_refuses(model, tmp_path, monkeypatch):
    config = config_of(model, jsonl(tmp_path / "a.jsonl", [{"prompt": "a b", "completion": ""}] * 2))
    with monkeypatch.context() as patch:
        patch.setattr("packing.api.batches.make_spec", partial(make_spec, conventions=Conventions(strict_rows=False)))
        begun = packing.Batches(config)

    resumed = packing.Batches(config)
    with pytest.raises(packing.PackingError, match="empty in all 2 sampled rows"):
        next(iter(resumed))
    resumed.load_state_dict(begun.state_dict())
    assert next(iter(resumed)).digest == next(iter(begun)).digest


def test_a_loop_of_your_own_can_use_the_configs_defaults(model, corpus):
    config = packing.load_config(
        {"model": {"name": str(model), "lora": {"rank": 2}}, "data": {"sources": [str(corpus)]}}
    )
    prepared = packing.prepare_model(AutoModelForCausalLM.from_pretrained(model), config.data.seq_len)
    assert torch.optim.AdamW(prepared.parameters(), config.train.lr).defaults["lr"] == 2e-4
    assert packing.Batches(config).seq_len == min(2048, prepared.config.max_position_embeddings)
    assert packing.load_config(config, ["model.lora=null"]).train.lr == 2e-5
