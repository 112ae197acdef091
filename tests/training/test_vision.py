"""Packed images against plain transformers, which gets each row alone from the model's own processor."""

import json
import random
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText, AutoProcessor

import packing
from packing.api.verify import measure
from packing.core.errors import PackingError
from packing.engine.build import WholeModel, build
from packing.engine.engine import TrainStep
from packing.engine.parallel import ParallelLayout
from packing.engine.settings import StepSettings
from packing.engine.warm_up import warm_up
from packing.model import vision
from packing.model.isolation import vision_check
from packing.stream.batching.steps import rank_steps
from tests.engine.steps import without_cpp
from tests.model.tiny import CPU
from tests.pictures import VLMS, chats, inputs_of, loaded, picture, processor_of, write_chats
from tests.support import ROOT, config_of, in_ci, segments_of, steps_of
from tests.training.ranks import Run, assert_identical, job_of, on_ranks

WHOLE = ("model.vision_tower=full", "model.projector=full")


def tree_of(folder, tmp_path, rows, **train):
    source = write_chats(tmp_path / "rows.parquet", rows)
    return config_of(
        folder, source, seq_len=224, train={"packs_per_step": 64, **train}, run={"dir": str(tmp_path / "run")}
    )


def alone(folder, rows, packs):
    """The mean loss and its gradient. Only the targets are taken from the packs."""
    model, processor, total = loaded(folder), processor_of(folder), 0
    for (*_, row), ids, labels in segments_of(packs):
        inputs = inputs_of(processor, *rows[row])
        assert inputs["input_ids"][0].tolist() == ids
        total += F.cross_entropy(model(**inputs).logits[0, :-1], torch.tensor(labels[1:]), reduction="sum")
    (loss := total / packs.segment_targets.sum()).backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def _backward(job):
    without_cpp()
    settings = StepSettings.of(job.config, job.spec.remarks.shared, job.images).untuned()
    layout = ParallelLayout.of(settings, CPU)
    built = build(job, settings, layout, CPU, torch.float32, WholeModel(job, print, None, CPU))
    step = TrainStep(settings, built.packed, layout, CPU, torch.float32)
    step.packed.router_coefficient = 0
    warm_up(step, trial=False)
    first = next(steps_of(job.spec, job.config.train.packs_per_step))
    own = rank_steps(first, layout.data_ranks, job.cost, settings.batching(step.sharing))[layout.data_rank]
    result = step.backward(own)
    assert not (step.compiler and step.compiler.recompiled())
    gradients = {name: each.grad for name, each in step.packed.model.named_parameters() if each.grad is not None}
    gradients = {name: getattr(each, "full_tensor", each.clone)().numpy() for name, each in gradients.items()}
    return result, gradients, [int(each.image_counts.sum()) for each in own.micro_batches]


def packed(job, ranks):
    """The first step's loss and gradient, and how many images each micro-batch of each rank had."""

    results = on_ranks(ranks, lambda: _backward(job))
    return *results[0][:2], [each[2] for each in results]


def assert_exact(folder, tmp_path, rows, ranks, *overrides):
    job = job_of(tree_of(folder, tmp_path, rows), *WHOLE, *overrides)
    result, gradients, images = packed(job, ranks)
    packs = next(steps_of(job.spec, 64)).packs
    loss, expected = alone(folder, rows, packs)
    assert len(packs.lengths) == len(rows) and result.loss == pytest.approx(loss, abs=1e-4)
    assert gradients.keys() == expected.keys()
    least = 1e-3 * max(each.norm() for each in expected.values())
    for name, each in expected.items():
        assert (torch.from_numpy(gradients[name]) - each).norm() <= 1e-4 * max(each.norm(), least), name
    return result, images


@pytest.mark.parametrize("family", VLMS)
def test_a_pack_gives_the_loss_and_gradient_of_each_row_alone(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(8), 1, "train.share_prefixes=false")


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci(list(VLMS), "SmolVLM", "LLaVA", "Qwen3-VL", "Gemma 3", "Gemma 4"))
def test_so_do_two_workers_under_fsdp_with_recomputation(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(8), 2, "train.sharding=fsdp", "train.activation_checkpointing=true")


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_rank_with_no_image_holds_up_no_other(vlm, tmp_path, sharding):
    rows = [chats(8)[each] for each in (0, 3, 4)]
    settings = (f"train.sharding={sharding}", "data.packing=none", "train.share_prefixes=false")
    _, images = assert_exact(vlm("LLaVA"), tmp_path, rows, 2, *settings)
    assert sorted(images) == [[0, 0], [2]]


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci(["Qwen3-VL", "Gemma 3", "SmolVLM", "Gemma 4"], "Qwen3-VL", "Gemma 3"))
def test_an_image_may_straddle_the_slices_of_sequence_parallelism(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(12), 2, "train.sequence_parallel=2", "data.packing=none")


@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3"])
def test_prefixes_are_shared_through_one_image_and_never_through_two(vlm, tmp_path, family):
    asked = [each[0] for each in chats(12)[1::4]]
    same, other = picture(1, (32, 32)), picture(2, (32, 32))
    rows = [(asked[0], [same]), (asked[1], [same]), (asked[0], [other])]
    result, _ = assert_exact(vlm(family), tmp_path, rows, 1, "train.share_prefixes=true")
    lengths = [inputs_of(processor_of(vlm(family)), *row)["input_ids"].shape[1] for row in rows]
    assert 16 < sum(lengths) - result.computed_tokens < 2 * 16 + 16


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci(["Gemma 3", "Qwen3-VL"], "Gemma 3"))
def test_one_compiled_graph_serves_packs_with_any_images(vlm, tmp_path, family):
    settings = ("train.compile=true", "data.packing=none", "train.share_prefixes=false")
    assert_exact(vlm(family), tmp_path, chats(4), 1, *settings)


@pytest.mark.parametrize(
    ("family", "owner", "name", "fault"),
    [
        ("Qwen2.5-VL", vision, "_positions", lambda _model, _images, plain, _tokens: plain),
        ("Gemma 3", vision_check, "looking_ahead", lambda *_: set()),
    ],
)
def test_the_check_refuses_what_would_be_silently_wrong(vlm, tmp_path, monkeypatch, family, owner, name, fault):
    images = packing.Batches(tree_of(vlm(family), tmp_path, chats(4))).images
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(PackingError, match="refused by the isolation check on images: a document's logits"):
        packing.prepare_model(loaded(vlm(family)), 224, images=images)


def test_a_decoder_that_runs_on_groups_of_documents_is_refused_images(vlm, tmp_path, monkeypatch):
    images, model = packing.Batches(tree_of(vlm("LLaVA"), tmp_path, chats(4))).images, loaded(vlm("LLaVA"))
    monkeypatch.setattr(model, "_can_set_attn_implementation", lambda: False)
    with pytest.raises(PackingError, match="cannot be packed with images, because its attention does not go through"):
        packing.prepare_model(model, 224, images=images)


def test_an_own_loop_gets_the_images_with_its_batches(vlm, tmp_path):
    folder, rows = vlm("Qwen2.5-VL"), chats(8)
    batches = packing.Batches(tree := tree_of(folder, tmp_path, rows))
    (step,) = batches
    with pytest.raises(PackingError, match=r"images=batches\.images"):
        [packing.prepare_model(loaded(folder), 224)(**each) for each in step.batches]
    model = packing.prepare_model(loaded(folder), 224, images=batches.images)
    expected = alone(folder, rows, next(steps_of(job_of(tree).spec, 64)).packs)[0]
    assert sum(model(**each).loss.item() for each in step.batches) == pytest.approx(expected, abs=1e-4)


def test_verify_compares_rows_with_images(vlm, tmp_path):
    result = measure(tree_of(vlm("Gemma 3"), tmp_path, chats(8)), *WHOLE)
    assert not result["failures"] and result["images"]["images"] >= 6 and 0 < result["images"]["gradient"] < 1e-4


def _changed(folder, exported):
    before, after = (dict(loaded(each).named_parameters()) for each in (folder, exported))
    names = [name for name in before if not torch.equal(before[name], after[name])]
    projector = [
        name for name in names if any(each in name for each in ("merger", "projector", "connector", "embed_vision"))
    ]
    tower = [name for name in names if ("vision" in name or "visual" in name) and name not in projector]
    return bool(tower), bool(projector), len(names) > len(tower) + len(projector)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tower", "projector", "lora"),
    in_ci(
        [
            ("SmolVLM", "frozen", "frozen", False),
            ("Qwen3-VL", "frozen", "full", False),
            ("Qwen3-VL", "full", "lora", True),
            ("Gemma 3", "lora", "lora", True),
            ("Gemma 4", "lora", "full", True),
            ("LLaVA", "lora", "frozen", True),
            ("SmolVLM", "frozen", "frozen", True),
        ],
        ("Qwen3-VL", "frozen", "full", False),
        ("Qwen3-VL", "full", "lora", True),
        ("Gemma 3", "lora", "lora", True),
    ),
)
def test_the_tower_and_the_projector_train_as_asked_and_the_export_has_that(
    vlm, tmp_path, family, tower, projector, lora
):
    folder, rows = vlm(family), chats(8)
    settings = [f"model.vision_tower={tower}", f"model.projector={projector}", *["model.lora.rank=2"] * lora]
    tree = tree_of(folder, tmp_path, rows, lr=1e-2, warmup=0, epochs=3, weight_decay=0, sharding="fsdp")
    Run(tree, tmp_path / "run", *settings, ranks=2, stop_at=2)
    packing.export(tmp_path / "run", out=tmp_path / "out", dtype="float32")
    assert _changed(folder, tmp_path / "out") == (tower != "frozen", projector != "frozen", True)
    run = Run(tree, tmp_path / "run", *settings)
    merged = alone(tmp_path / "out", rows, next(steps_of(run.job.spec, 64)).packs)[0]
    assert run["loss"][2] == pytest.approx(merged, abs=1e-4) and run["images"] == [8] * 3


@pytest.mark.slow
def test_a_run_resumes_exactly_evaluates_and_can_be_traced(vlm, tmp_path):
    tree = tree_of(vlm("Qwen2.5-VL"), tmp_path, chats(40), packs_per_step=2, max_steps=4, eval_samples=2)
    settings = (*WHOLE, "data.holdout=0.2", "data.processor_kwargs.max_pixels=512", f"data.cache_dir={tmp_path}/cache")
    whole = Run(tree, tmp_path / "whole", *settings)
    Run(tree, tmp_path / "cut", *settings, stop_at=2)
    resumed = Run(tree, tmp_path / "cut", *settings)
    assert_identical(whole.folder, resumed.folder)
    assert resumed["eval_loss"] == whole["eval_loss"] and len(whole["eval_samples"][0]) == 2
    documents = packing.trace(resumed.folder, 3)["documents"]
    assert sum(each.get("images", 0) for each in documents) == whole["images"][2] > 0
    packing.export(whole.folder, out=tmp_path / "out")
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text())["size"]["longest_edge"] == 512
    with pytest.raises(PackingError, match=r"data\.processor_kwargs"):
        job_of(
            tree, f"run.dir={resumed.folder}", *settings, "data.processor_kwargs.max_pixels=768", "train.max_steps=5"
        )


@pytest.mark.slow
def test_dpo_starts_at_log_2_and_learns_on_pairs_with_images(vlm, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    rows = [
        {"question": f"<image>Is it {each}?", "chosen": "yes", "rejected": "no", "image": "a.png"} for each in range(4)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train = {"objective": "dpo", "epochs": 3, "lr": 1e-3, "warmup": 0}
    run = Run(config_of(vlm("Gemma 3"), tmp_path / "pairs.jsonl", seq_len=224, train=train), tmp_path / "run", *WHOLE)
    assert run["loss"][0] == pytest.approx(0.693147, abs=1e-5) and run["loss"][2] < 0.68 and run["images"] == [8] * 3


@pytest.mark.slow
@pytest.mark.extended
def test_plan_counts_the_tower(vlm, tmp_path):
    tree = tree_of(vlm("SmolVLM"), tmp_path, chats(40), packs_per_step=2, compile=False, activation_checkpointing=False)
    frozen, trained = (packing.plan(tree, "model.dtype=auto", *each, gpus=2) for each in ((), WHOLE))
    assert trained["counts"]["flops"] > 1.1 * frozen["counts"]["flops"]
    assert trained["peak_memory_bytes"] > frozen["peak_memory_bytes"]
    assert trained["counts"]["collective_bytes"] > frozen["counts"]["collective_bytes"]


def test_a_tower_cannot_train_without_images(vlm, corpus):
    with pytest.raises(PackingError, match=r"model\.projector=full needs images"):
        job_of(config_of(vlm("LLaVA"), corpus), "model.projector=full")


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_the_recipe_teaches_the_real_smolvlm_and_its_export_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, recipe = ROOT / "jobs/vision_data.py", ROOT / "jobs/vision.yaml"
    subprocess.run([sys.executable, script, "runs/demo-data/shapes"], check=True)
    assert packing.plan(recipe, gpu="L40S", gpus=1)["fits"]
    packing.train(recipe)
    lines = list(map(json.loads, (tmp_path / "runs/vision/metrics.jsonl").read_text().splitlines()))
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] / 10
    shown = runpy.run_path(str(script))["draw"](random.Random(99), tmp_path / "picture.png")
    processor, model = (e.from_pretrained("runs/vision/model") for e in (AutoProcessor, AutoModelForImageTextToText))
    question = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "What do you see?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": question}], **options)
    assert processor.decode(model.generate(**inputs, max_new_tokens=30)[0]).endswith(f"{shown}<end_of_utterance>")
