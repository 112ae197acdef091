"""The defaults that a run works out as it begins, and that it keeps."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from tests.checkpoint.stored import enter_copy
from tests.formats.chats import jsonl
from tests.support import config_of, write
from tests.training.ranks import job_of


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


def test_a_loop_of_your_own_can_use_the_configs_defaults(model, corpus):
    config = packing.load_config(
        {"model": {"name": str(model), "lora": {"rank": 2}}, "data": {"sources": [str(corpus)]}}
    )
    prepared = packing.prepare_model(AutoModelForCausalLM.from_pretrained(model), config.data.seq_len)
    assert torch.optim.AdamW(prepared.parameters(), config.train.lr).defaults["lr"] == 2e-4
    assert packing.Batches(config).seq_len == min(2048, prepared.config.max_position_embeddings)
    assert packing.load_config(config, ["model.lora=null"]).train.lr == 2e-5
