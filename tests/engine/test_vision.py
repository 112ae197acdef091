"""Packed images against plain transformers, which gets each row alone from the model's own processor."""

from dataclasses import dataclass

import pytest
import torch
from torch.distributed.tensor import DTensor

import packing
from packing.core.columns import IMAGE_KEYS
from packing.core.errors import PackingError
from packing.core.image_spans import spans_of
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.generation.sampling import Prompt, Sampling
from packing.engine.loading.build import build
from packing.engine.loading.initial_weights import LazyModel
from packing.engine.results import StepResult
from packing.engine.warm_up import warm_up
from packing.model import vision
from packing.model.isolation import vision_check
from packing.stream.batching.steps import split_step
from packing.training.worker.settings import engine_settings, initial_weights
from tests.engine.steps import SFT, without_cpp
from tests.model.tiny import CPU
from tests.pictures import (
    IMAGE,
    TRAIN_VISION,
    VLMS,
    chats,
    inputs_of,
    loaded,
    loss_of_each_row_alone,
    picture,
    picture_config,
    processor_of,
)
from tests.support import segments_of, spec_of, steps_of
from tests.training.ranks import job_of, on_ranks

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class RankResult:
    result: StepResult
    gradients: dict[str, torch.Tensor]  # whole, also under FSDP
    images: list[int]  # in each of the rank's micro-batches


def start_engine(job):
    settings = engine_settings(job.config, job.spec.remarks.shared, job.images).untuned()
    layout = ParallelLayout.of(settings, CPU)
    built = build(LazyModel(initial_weights(job), print, CPU), settings, layout, CPU, torch.float32)
    return Engine.start(built.packed, settings, layout, CPU, torch.float32)


def run_first_step(job):
    """Run on every rank: the forward and backward passes of the job's first step."""
    without_cpp()
    engine = start_engine(job)
    layout = engine.layout
    engine.packed.router_coefficient = 0
    warm_up(engine, SFT, trial=False)

    step = next(steps_of(job.spec, job.config.train.packs_per_step))
    work = split_step(step, layout.data_ranks, job.cost, engine.settings.batching(engine.sharing))[layout.data_rank]
    result = engine.forward_backward(work, SFT)
    if job.config.train.compile is True:
        assert engine.compiler.graphs > 1
        assert not engine.compiler.recompiled()
    gradients = {
        name: weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad.clone()
        for name, weight in engine.model.named_parameters()
        if weight.grad is not None
    }
    return RankResult(result, gradients, [int(packs.image_counts.sum()) for packs in work.micro_batches])


def assert_exact(folder, tmp_path, rows, *overrides, ranks=1):
    """Check the loss and every gradient of one step with all the rows. Return each rank's `RankResult`."""
    job = job_of(picture_config(folder, tmp_path, rows), *TRAIN_VISION, *overrides)
    of_ranks = on_ranks(ranks, lambda: run_first_step(job))

    packs = next(steps_of(job.spec, 64)).packs
    assert len(packs.lengths) == len(rows)
    model = loaded(folder)
    loss = loss_of_each_row_alone(model, processor_of(folder), rows, packs)
    loss.backward()
    assert of_ranks[0].result.loss == pytest.approx(loss.item(), abs=1e-4)

    gradients = of_ranks[0].gradients
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert gradients.keys() == expected.keys()
    # A gradient that is next to nothing is measured against the largest.
    least_norm = 1e-3 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 1e-4 * max(gradient.norm(), least_norm), name
    return of_ranks


@pytest.mark.parametrize("family", VLMS)
def test_a_pack_gives_the_loss_and_gradient_of_each_row_alone(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(8), "train.share_prefixes=false")


@pytest.mark.parametrize("family", VLMS)
def test_a_batch_of_prompts_with_images_gets_the_answers_of_each_alone(alone, vlm, tmp_path, family):
    rows = [chats(4)[row] for row in (0, 1, 3)]  # with no, one and two images
    job = job_of(picture_config(vlm(family), tmp_path, rows))
    packs = next(steps_of(job.spec, 64)).packs
    prompts = {}
    for number, ((_, _, row), ids, _) in enumerate(segments_of(packs)):
        keys = spans_of(packs.column(IMAGE_KEYS)[packs.offsets[number] : packs.offsets[number + 1]]).keys
        prompts[row] = Prompt(list(ids), [packs.images[key] for key in keys])
    answers = start_engine(job).generate([prompts[row] for row in range(len(rows))], Sampling(4))

    model = loaded(vlm(family))
    for (messages, images), (answer,) in zip(rows, answers, strict=True):
        inputs = inputs_of(processor_of(vlm(family)), messages, images)
        whole = model.generate(**inputs, max_new_tokens=len(answer.ids), do_sample=False, suppress_tokens=[IMAGE])
        assert answer.ids == whole[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", VLMS)
def test_two_workers_under_fsdp_with_recomputation_are_exact(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(8), "train.sharding=fsdp", "train.activation_checkpointing=true", ranks=2)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_rank_with_no_image_holds_up_no_other(vlm, tmp_path, sharding):
    rows = [chats(8)[row] for row in (0, 3, 4)]  # only the second has images
    settings = (f"train.sharding={sharding}", "data.packing=none", "train.share_prefixes=false")
    of_ranks = assert_exact(vlm("LLaVA"), tmp_path, rows, *settings, ranks=2)
    assert sorted(rank.images for rank in of_ranks) == [[0, 0], [2]]


@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3", "SmolVLM", "Gemma 4"])
def test_an_image_may_straddle_the_slices_of_sequence_parallelism(vlm, tmp_path, family):
    assert_exact(vlm(family), tmp_path, chats(12), "train.sequence_parallel=2", "data.packing=none", ranks=2)


@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3", "Qwen3.5"])
def test_prefixes_are_shared_through_one_image_and_never_through_two(vlm, tmp_path, family):
    first_chat, second_chat, _ = (messages for messages, _ in chats(12)[1::4])
    same = picture(1, (32, 32))  # 16 tokens
    other = picture(2, (32, 32))
    rows = [(first_chat, [same]), (second_chat, [same]), (first_chat, [other])]
    (rank,) = assert_exact(vlm(family), tmp_path, rows, "train.share_prefixes=true")
    processor = processor_of(vlm(family))
    tokens = sum(inputs_of(processor, *row)["input_ids"].shape[1] for row in rows)
    assert 16 < tokens - rank.result.computed_tokens < 2 * 16 + 16


@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3-VL"])
def test_one_compiled_graph_serves_packs_with_any_images(vlm, tmp_path, family):
    settings = ("train.compile=true", "data.packing=none", "train.share_prefixes=false")
    assert_exact(vlm(family), tmp_path, chats(4), *settings)


@pytest.mark.parametrize(
    ("family", "owner", "name", "fault"),
    [
        ("Qwen2.5-VL", vision, "_positions", lambda _model, _images, plain, _tokens: plain),
        ("Gemma 3", vision_check, "looking_ahead", lambda *_: set()),
    ],
    ids=["an image has the positions of text", "an image does not see itself both ways"],
)
def test_the_check_refuses_what_would_be_silently_wrong(vlm, tmp_path, monkeypatch, family, owner, name, fault):
    images = packing.Batches(picture_config(vlm(family), tmp_path, chats(4))).images
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(PackingError, match="refused by the isolation check on images: a document's logits"):
        packing.prepare_model(loaded(vlm(family)), 224, images=images)


def test_a_decoder_that_runs_on_groups_of_documents_is_refused_images(vlm, tmp_path, monkeypatch):
    images = packing.Batches(picture_config(vlm("LLaVA"), tmp_path, chats(4))).images
    model = loaded(vlm("LLaVA"))
    monkeypatch.setattr(model, "_can_set_attn_implementation", lambda: False)
    with pytest.raises(PackingError, match="cannot be packed with images, because its attention does not go through"):
        packing.prepare_model(model, 224, images=images)


def test_an_own_loop_gets_the_images_with_its_batches(vlm, tmp_path):
    folder = vlm("Qwen2.5-VL")
    rows = chats(8)
    config = picture_config(folder, tmp_path, rows)
    batches = packing.Batches(config)
    (step,) = batches

    text_only = packing.prepare_model(loaded(folder), 224)
    with pytest.raises(PackingError, match=r"images=batches\.images"):
        for batch in step.batches:
            text_only(**batch)

    model = packing.prepare_model(loaded(folder), 224, images=batches.images)
    packs = next(steps_of(spec_of(config), 64)).packs
    expected = loss_of_each_row_alone(loaded(folder), processor_of(folder), rows, packs)
    assert sum(model(**batch).loss.item() for batch in step.batches) == pytest.approx(expected.item(), abs=1e-4)


def test_offloading_is_exact_with_images(vlm, tmp_path):
    assert_exact(vlm(next(iter(VLMS))), tmp_path, chats(8), "train.offload=true")
