"""Runs on rows with images: what trains, resuming, DPO, the export, `verify` and `plan`."""

import json

import pytest
import torch

import packing
from packing.api.verify import measure
from packing.core.errors import PackingError
from tests.formats.chats import jsonl
from tests.pictures import TRAIN_VISION, chats, loaded, loss_of_each_row_alone, picture, picture_config, processor_of
from tests.support import config_of, steps_of
from tests.training.ranks import Run, assert_identical, job_of

pytestmark = pytest.mark.slow


def test_verify_compares_rows_with_images(vlm, tmp_path):
    result = measure(picture_config(vlm("Gemma 3"), tmp_path, chats(8)), *TRAIN_VISION)
    assert result["failures"] == []
    assert result["images"]["images"] >= 6
    assert 0 < result["images"]["gradient"] < 1e-4


def part_of(weight_name):
    if any(word in weight_name for word in ("merger", "projector", "connector", "embed_vision")):
        return "projector"
    if "vision" in weight_name or "visual" in weight_name:
        return "tower"
    return "decoder"


def changed_parts(before, after):
    return {
        part_of(name)
        for name, weight in before.named_parameters()
        if not torch.equal(weight, after.get_parameter(name))
    }


@pytest.mark.parametrize(
    ("family", "tower", "projector", "decoder"),
    [
        ("SmolVLM", "frozen", "frozen", "full"),
        ("Qwen3-VL", "frozen", "full", "full"),
        ("Qwen3-VL", "full", "lora", "lora"),
        ("Gemma 3", "lora", "lora", "lora"),
        ("Gemma 4", "lora", "full", "lora"),
        ("LLaVA", "lora", "frozen", "lora"),
        ("SmolVLM", "frozen", "frozen", "lora"),
    ],
)
def test_the_tower_and_the_projector_train_as_asked_and_the_export_has_that(
    vlm, tmp_path, family, tower, projector, decoder
):
    rows = chats(8)
    config = picture_config(vlm(family), tmp_path, rows, lr=1e-2, warmup=0, epochs=3, weight_decay=0, sharding="fsdp")
    config["model"] |= {"vision_tower": tower, "projector": projector}
    if decoder == "lora":
        config["model"]["lora"] = {"rank": 2}
    Run(config, tmp_path / "run", ranks=2, stop_at=2)
    packing.export(tmp_path / "run", out=tmp_path / "out", dtype="float32")
    exported = loaded(tmp_path / "out")
    asked = {"tower": tower, "projector": projector, "decoder": decoder}
    assert changed_parts(loaded(vlm(family)), exported) == {part for part, how in asked.items() if how != "frozen"}

    # Every step has all the rows, so the loss of step 3 is that of the model that was exported.
    run = Run(config, tmp_path / "run")
    assert run["images"] == [8, 8, 8]
    packs = next(steps_of(run.job.spec, 64)).packs
    expected = loss_of_each_row_alone(exported, processor_of(tmp_path / "out"), rows, packs)
    assert run["loss"][2] == pytest.approx(expected.item(), abs=1e-4)


def test_a_run_resumes_exactly_evaluates_and_can_be_traced(vlm, tmp_path):
    config = picture_config(vlm("Qwen2.5-VL"), tmp_path, chats(40), packs_per_step=2, max_steps=4, eval_samples=2)
    config["data"] |= {"holdout": 0.2, "processor_kwargs": {"max_pixels": 512}, "cache_dir": str(tmp_path / "cache")}
    whole = Run(config, tmp_path / "whole", *TRAIN_VISION)
    Run(config, tmp_path / "resumed", *TRAIN_VISION, stop_at=2)
    resumed = Run(config, tmp_path / "resumed", *TRAIN_VISION)
    assert_identical(whole.folder, resumed.folder)
    assert resumed["eval_loss"] == whole["eval_loss"]
    assert len(whole["eval_samples"][0]) == 2

    traced_images = [
        document["images"] for document in packing.trace(resumed.folder, 3)["documents"] if "images" in document
    ]
    assert sum(traced_images) == whole["images"][2] > 0

    packing.export(whole.folder, out=tmp_path / "out")
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text())["size"]["longest_edge"] == 512
    larger = ("data.processor_kwargs.max_pixels=768", "train.max_steps=5")
    with pytest.raises(PackingError, match=r"data\.processor_kwargs"):
        job_of(config, f"run.dir={resumed.folder}", *TRAIN_VISION, *larger)


def test_dpo_starts_at_log_2_and_learns_on_pairs_with_images(vlm, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    rows = [
        {"question": f"<image>Is it {number}?", "chosen": "yes", "rejected": "no", "image": "a.png"}
        for number in range(4)
    ]
    train = {"objective": "dpo", "epochs": 3, "lr": 1e-3, "warmup": 0}
    config = config_of(vlm("Gemma 3"), jsonl(tmp_path / "pairs.jsonl", rows), seq_len=224, train=train)
    run = Run(config, tmp_path / "run", *TRAIN_VISION)
    assert run["loss"][0] == pytest.approx(0.693147, abs=1e-5)
    assert run["loss"][2] < 0.68
    assert run["images"] == [8, 8, 8]


def test_plan_counts_the_tower(vlm, tmp_path, forked_planner):
    train = {"packs_per_step": 2, "compile": False, "activation_checkpointing": False}
    config = picture_config(vlm("SmolVLM"), tmp_path, chats(40), **train)
    frozen = packing.plan(config, "model.dtype=auto", gpus=2)
    trained = packing.plan(config, "model.dtype=auto", *TRAIN_VISION, gpus=2)
    assert trained["counts"]["flops"] > 1.1 * frozen["counts"]["flops"]
    assert trained["counts"]["collective_bytes"] > frozen["counts"]["collective_bytes"]
    assert trained["peak_memory_bytes"] > frozen["peak_memory_bytes"]


def test_a_tower_cannot_train_without_images(vlm, corpus):
    with pytest.raises(PackingError, match=r"model\.projector=full needs images"):
        job_of(config_of(vlm("LLaVA"), corpus), "model.projector=full")
