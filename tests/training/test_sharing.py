"""Shared prefixes in a run, and in what `inspect`, `verify` and `plan` say of it."""

import functools

import numpy as np
import pytest

import packing
from benchmarks.families import family_model
from packing.core.errors import PackingError
from tests.engine.steps import without_cpp
from tests.formats.chats import jsonl
from tests.model.tiny import random_tree, tiny_model
from tests.support import config_of, sentences
from tests.training.ranks import Run, assert_same_training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    """Rows that branch off each other, for a Mistral whose window of 4 is shorter than their prefixes."""
    folder = tmp_path_factory.mktemp("trees")
    tiny_model("mistral", vocab_size=320).save_pretrained(folder / "base")
    rows = [{"input_ids": ids} for seed in range(30) for ids in random_tree(10, longest=40, seed=seed, vocab=320)]
    base = {"name": str(folder / "base"), "tokenizer": str(model), "dtype": "float32"}
    train = {"packs_per_step": 5, "max_steps": 6, "lr": 1e-3, "eval_steps": 1}
    return config_of(base, jsonl(folder / "a.jsonl", rows), packing="in_order", shuffle=False, holdout=0.1, train=train)


@pytest.fixture(scope="module")
def run_with(config, tmp_path_factory):
    @functools.cache
    def run(*settings, ranks=1):
        return Run(config, tmp_path_factory.mktemp("run"), *settings, ranks=ranks, before=without_cpp)

    return run


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, []),
        (2, ["train.sharding=ddp"]),
        (2, ["train.sharding=fsdp", "train.activation_checkpointing=selective"]),
        (2, ["train.sequence_parallel=2"]),
        (2, ["train.sharding=fsdp", "train.compile=true"]),
    ],
    ids=["one worker", "ddp", "fsdp", "sequence", "compiled"],
)
def test_a_run_agrees_with_sharing_and_without(run_with, ranks, settings):
    shared = run_with(*settings, ranks=ranks)
    plain = run_with("train.share_prefixes=false")
    assert_same_training(shared, plain)
    assert shared["tokens"] == plain["computed_tokens"]
    assert sum(shared["computed_tokens"]) < 0.6 * sum(shared["tokens"])
    assert "Prefix sharing: on" in shared.notices
    assert "Warning" not in shared.notices
    if "train.compile=true" in settings:
        assert set(shared["compiled_graphs"]) == {2}


@pytest.mark.parametrize(
    ("name", "sharding", "way"),
    [
        ("Qwen3.5", "fsdp", "Qwen3_5GatedDeltaNet passes a prefix's state to its branches"),
        ("Mamba 2", "ddp", "Mamba2Mixer passes a prefix's state to its branches"),
        ("RecurrentGemma", "fsdp", "RecurrentGemmaRecurrentBlock sees each path whole"),
    ],
    ids=["delta rule", "Mamba 2", "whole paths"],
)
def test_dpo_on_a_hybrid_agrees_with_sharing_and_without(model, tmp_path, name, sharding, way):
    family_model(name).save_pretrained(tmp_path / "base")
    texts = sentences(60, longest=5)
    rows = [{"prompt": text * 2, "chosen": " the cat" + text[:9], "rejected": " the dog"} for text in texts]
    base = {"name": str(tmp_path / "base"), "tokenizer": str(model), "dtype": "float32"}
    train = {"objective": "dpo", "packs_per_step": 3, "max_steps": 2, "lr": 1e-4}
    config = config_of(base, jsonl(tmp_path / "a.jsonl", rows), seq_len=128, train=train)
    settings = (f"train.sharding={sharding}", "train.activation_checkpointing=selective")
    shared = Run(config, tmp_path / "shared", *settings, ranks=2)
    plain = Run(config, tmp_path / "plain", "train.share_prefixes=false")
    assert f"Prefix sharing: on; {way}." in shared.notices
    assert sum(shared["computed_tokens"]) < 0.8 * sum(shared["tokens"])
    for key in ("loss", "grad_norm"):
        assert shared[key] == pytest.approx(plain[key], rel=1e-4), key


def test_a_run_may_resume_with_sharing_turned_off(config, run_with, tmp_path):
    unbroken = run_with(ranks=1)
    Run(config, tmp_path, stop_at=3)
    resumed = Run(config, tmp_path, "train.share_prefixes=false")
    assert resumed["computed_tokens"] == unbroken["computed_tokens"][:3] + unbroken["tokens"][3:]
    assert resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-4)


def test_auto_leaves_it_off_for_text_with_nothing_to_share(model, tmp_path):
    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(3, 320, (50, 30)).tolist()]
    run = Run(config_of(model, jsonl(tmp_path / "a.jsonl", rows), train={"max_steps": 2}), tmp_path / "run")
    assert run["computed_tokens"] == run["tokens"]
    assert "sharing" not in run.notices


def test_inspect_foretells_the_saving(config, run_with):
    inspection = packing.inspect(config)
    first_step = run_with(ranks=1).metrics[0]
    assert inspection["prefix_sharing"] == {key: first_step[key] for key in ("tokens", "computed_tokens")}
    assert any("times less work" in note for note in inspection["details"]["notes"])


def test_verify_tries_a_branching_pack(config):
    assert 0 <= packing.verify(config)["shared_prefixes"]["gradient"] < 1e-4


def test_an_own_loop_cannot_ask_for_it(config):
    with pytest.raises(PackingError, match="share_prefixes cannot be true"):
        packing.Batches(config, "train.share_prefixes=true")


def test_plan_costs_only_what_is_computed(config, forked_planner):
    def flops_per_token(plan):
        return plan["counts"]["flops"] / plan["step_tokens"]

    shared = packing.plan(config, "train.compile=false")
    plain = packing.plan(config, "train.compile=false", "train.share_prefixes=false")
    assert shared["prefix_sharing"] == "on"
    assert shared["time_s"]["shared_keys"] > plain["time_s"]["shared_keys"] == 0
    assert shared["shared_keys_memory_bytes"] > plain["shared_keys_memory_bytes"] == 0
    assert shared["computed_tokens"] < 0.6 * shared["step_tokens"]
    assert plain["computed_tokens"] == plain["step_tokens"]
    assert flops_per_token(shared) < 0.7 * flops_per_token(plain)
