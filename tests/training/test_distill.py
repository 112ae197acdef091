"""Distillation as a run: the teacher's layouts, resuming, its refusals, and `plan`."""

import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from benchmarks.shapes import shape
from packing.core.errors import PackingError
from tests.formats.chats import jsonl
from tests.model.tiny import tiny_config
from tests.pictures import chats, picture_config
from tests.support import config_of, sentences, write
from tests.training.ranks import Run, assert_same_training, job_of, weights_of
from tests.training.scoring import score

pytestmark = pytest.mark.slow


def save_teacher(folder, tokenizer, seed=0, **changes):
    """Save a mixture that is wider than the student, and whose embedding is padded further."""
    torch.manual_seed(seed)
    config = tiny_config("mixtral", **{"vocab_size": 384, "hidden_size": 48, **changes})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tree(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    rows = [{"prompt": prompt, "completions": [" the cat sat", " the dog"]} for prompt in sentences(40, longest=8)]
    source = {"path": jsonl(folder / "rows.jsonl", rows), "as_chat": False}
    train = {
        "objective": "distill",
        "teacher": save_teacher(folder / "teacher", tokenizer),
        "sft_weight": 0.5,
        "packs_per_step": 3,
        "max_steps": 3,
        "lr": 1e-2,
        "eval_on_start": True,
    }
    return config_of(model, source, train=train, holdout=0.2)


@pytest.fixture(scope="module")
def plain(tree, tmp_path_factory):
    return Run(tree, tmp_path_factory.mktemp("run"), "train.share_prefixes=false")


def test_a_run_lowers_the_held_out_divergence_and_saves_nothing_of_its_teacher(plain):
    (after,) = plain["eval_divergence"]
    assert after < plain["initial_eval_divergence"][0]
    assert plain["eval_loss"][-1] == pytest.approx(after + 0.5 * plain["eval_cross_entropy"][-1])
    assert plain["eval_perplexity"][-1] == pytest.approx(torch.e ** plain["eval_cross_entropy"][-1], rel=1e-5)
    assert not any(384 in tensor.shape for tensor in weights_of(plain.folder).values())


def test_a_sharded_teacher_with_shared_prefixes_resumes_in_another_layout_and_notices_another_teacher(
    tree, plain, tokenizer, tmp_path
):
    folder = tmp_path / "run"
    first = Run(tree, folder, "train.sharding=fsdp", ranks=2, stop_at=2)
    assert "frozen weights, sharded" in first.notices
    assert "Prefix sharing: on" in first.notices

    moved = shutil.copytree(tree["train"]["teacher"], tmp_path / "moved")
    resumed = Run(tree, folder, f"train.teacher={moved}", "train.sequence_parallel=2", ranks=2)
    assert_same_training(resumed, plain)
    assert resumed["divergence"] == pytest.approx(plain["divergence"], abs=1e-4)

    save_teacher(moved, tokenizer, seed=1)
    with pytest.raises(PackingError, match=r"cannot resume, because train.teacher, .* is not the model that it began"):
        job_of(tree, f"run.dir={folder}", f"train.teacher={moved}", "train.max_steps=9")


def test_the_teachers_stored_top_k_trains_alike_in_any_layout(tree, tmp_path):
    teacher = tree["train"]["teacher"]
    scores = tmp_path / "scores"
    # Some of the top k only pad its embedding. The config is one for the stored rows already.
    score(tree, f"model.name={teacher}", "train.teacher=null", out=scores, top_k=8)
    stored = ("train.teacher=null", f"data.sources=[{scores}]")
    alone = Run(tree, tmp_path / "alone", *stored, "train.share_prefixes=false")
    sliced = Run(tree, tmp_path / "sliced", *stored, "train.sequence_parallel=2", "train.sharding=fsdp", ranks=2)
    assert "Prefix sharing: on" in sliced.notices
    assert_same_training(sliced, alone)
    assert alone["eval_divergence"][0] < alone["initial_eval_divergence"][0]


def test_a_qlora_run_is_a_teacher_that_agrees_with_itself(tree, tmp_path):
    pytest.importorskip("bitsandbytes")
    qlora = ("model.lora.rank=4", "model.quantize=nf4")
    first = Run(tree, tmp_path / "first", *qlora, "train.max_steps=2", "train.lr=0.05")
    assert first["eval_divergence"][-1] < first["initial_eval_divergence"][0]
    overrides = (f"train.teacher={first.folder}", f"run.branch_from={first.folder}", "train.sharding=fsdp")
    second = Run(tree, tmp_path / "second", *qlora, *overrides, ranks=2)
    assert second["divergence"][-1] == pytest.approx(0, abs=1e-6)

    exported = second.folder / ".teacher"  # it can take the place of a checkpoint that has been deleted since
    job = job_of(tree, f"run.dir={second.folder}", *qlora, *overrides, f"train.teacher={exported}")
    assert job.teacher.adapter_digest == second.job.teacher.adapter_digest


def test_a_teacher_that_does_not_fit_the_student_is_refused_on_the_driver(tree, model, tokenizer, tmp_path):
    def refusal(teacher, *overrides):
        with pytest.raises(PackingError, match=r"^train.teacher: ") as error:
            job_of(tree, f"run.dir={tmp_path / 'run'}", f"train.teacher={teacher}", *overrides)
        with pytest.raises(PackingError, match=re.escape(str(error.value))):
            packing.inspect(tree, f"train.teacher={teacher}", *overrides)
        return str(error.value)

    longer = AutoTokenizer.from_pretrained(model)
    longer.add_tokens(["<think>"])
    assert "'<think>' to the teacher, and no token to the student" in refusal(save_teacher(tmp_path / "a", longer))
    assert "fine-tune the teacher with it" in refusal(tree["train"]["teacher"], "model.add_tokens=[<new>]")
    assert "embeddings for 97 tokens" in refusal(save_teacher(tmp_path / "b", tokenizer, vocab_size=97))
    assert "32 positions" in refusal(save_teacher(tmp_path / "c", tokenizer, max_position_embeddings=32))
    assert "does not exist" in refusal(tmp_path / "nothing")


def test_a_teacher_sees_the_images_too(vlm, tmp_path):
    student = vlm("Gemma 3")
    distill = ("train.objective=distill", f"train.teacher={student}", "train.max_steps=1")
    run = Run(picture_config(student, tmp_path, chats(6)), tmp_path / "run", *distill)
    assert run["images"][0] > 0
    assert run["divergence"] == pytest.approx([0], abs=1e-6)


def test_verify_checks_the_teacher_too(tree, monkeypatch):
    monkeypatch.setattr("packing.training.verification.passes._MOST_TIMINGS", 1)
    assert "no gradient reaches another document" in packing.verify(tree)["teacher"]


def test_plan_counts_the_teachers_weights_and_its_pass(model, tmp_path, forked_planner):
    """A student of 135M learns from Llama 3 8B on 8 H100s. No expected value comes from the plan."""
    shape("SmolLM2-135M", vocab_size=128256).save_pretrained(tmp_path / "student")
    shape("Llama-3-8B").save_pretrained(tmp_path / "teacher")
    rows = write(tmp_path / "rows.parquet", input_ids=[[3 + row] * 2048 for row in range(8)])
    train = {"compile": False, "activation_checkpointing": False, "forward_tokens": None, "sharding": "ddp"}
    config = config_of({"name": str(tmp_path / "student"), "tokenizer": str(model)}, rows, seq_len=2048, train=train)
    distill = ("train.objective=distill", f"train.teacher={tmp_path / 'teacher'}")
    alone = packing.plan(config, gpus=8)
    sharded = packing.plan(config, *distill, "train.sharding=fsdp", gpus=8)

    shard_bytes = 2 * 8.03e9 / 8
    gathered_bytes = 2 * 2 * 128256 * 4096  # its embedding and its output layer
    student_savings = 16 * 0.18e9  # at most, by being sharded itself
    added_bytes = sharded["peak_memory_bytes"] - alone["peak_memory_bytes"]
    assert -student_savings < added_bytes - shard_bytes - gathered_bytes < 1e9
    assert sharded["counts"]["flops"] - alone["counts"]["flops"] == pytest.approx(2 * 7.505e9 * 2048, rel=0.05)
