"""Every family of the docs' table is exact, and the ways of keeping documents apart compose with all the rest."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoTokenizer

import packing
from benchmarks.families import (
    FAMILIES,
    LENGTHS,
    VOCAB,
    family_config,
    family_model,
    gradient_error,
    loss_alone,
    way_of,
)
from packing.core.errors import PackingError
from packing.engine.build import Blueprint
from packing.engine.warm_up import random_packs
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel, make_batch
from packing.model.weights.adapter import Adapter
from packing.model.weights.towers import parked_tensors
from packing.stream.batching.steps import RankStep
from packing.training.verification import shallow
from tests.engine.steps import figures_of, step_of
from tests.model.tiny import CPU
from tests.support import ROOT, config_of, in_ci
from tests.training.ranks import Run, weights_of

SHAPES = ([5, 9, 3], [64], [1], [2, 2], [20, 19, 1], [4] * 15)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_trainers_step_and_an_own_loop_equal_each_document_alone(alone, name):
    model, packs = family_model(name), random_packs(LENGTHS, VOCAB - 1)
    reference, targets = copy.deepcopy(model), sum(LENGTHS) - len(LENGTHS)
    expected = loss_alone(reference, packs.ids, LENGTHS) / targets
    expected.backward()

    def same_weights(own):
        own.load_state_dict(model.state_dict(), strict=False)

    step = step_of(family_config(name), before=same_weights, activation_checkpointing=True)
    step.packed.router_coefficient = 0
    assert step.backward(RankStep.made_up([packs])).loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(step.packed.model, reference) < 1e-4
    (row,) = [
        each for each in (ROOT / "docs/models.md").read_text().splitlines() if f"| {way_of(step.packed)} |" in each
    ]
    assert name in row.split(" | ")[1].split(", ")

    inputs = make_batch(packs.ids, packs.labels, packs.lengths, CPU).inputs()
    labels = torch.tensor(packs.labels[None]).long()
    loss = packing.prepare_model(model, 64)(**inputs, labels=labels, num_items_in_batch=2 * targets).loss * 2
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and gradient_error(model, reference) < 1e-4


@pytest.fixture
def config(model, corpus, tmp_path):
    def config(name, **settings):
        family_model(name).save_pretrained(tmp_path / "base")
        AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "base")
        train = {"packs_per_step": 3, "max_steps": 4, "lr": 1e-3, "eval_steps": 1}
        base = {"name": str(tmp_path / "base"), "dtype": "float32", **settings}
        return config_of(base, corpus, packing="in_order", holdout=0.1, train=train)

    return config


def assert_same_run(run, single):
    for key in ("loss", "eval_loss", "grad_norm"):
        assert run[key] == pytest.approx(single[key], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", in_ci(["Qwen3.5", "Gemma 4", "Nemotron-H", "DeepSeek V4", "Bloom"], "Qwen3.5", "Bloom")
)
def test_fsdp_equals_one_worker_resumes_under_ddp_and_exports_the_original_class(config, tmp_path, name):
    """Three packs on two ranks: one has a filler, which makes one short group."""
    config, fsdp = config(name), ("train.sharding=fsdp", "train.activation_checkpointing=selective")
    single = Run(config, tmp_path / "single")
    Run(config, tmp_path / "run", *fsdp, ranks=2, stop_at=1)
    Run(config, tmp_path / "run", ranks=2, stop_at=3)
    run = Run(config, tmp_path / "run", *fsdp, ranks=2)
    assert "Resuming after step 3" in run.notices and "Isolation: " in run.notices
    assert_same_run(run, single)
    exported = packing.train(config, f"run.dir={run.folder}").model_dir
    (kind,) = json.loads((tmp_path / "base/config.json").read_text())["architectures"]
    loaded, report = getattr(transformers, kind).from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()) and loaded.config.architectures == [kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "adapter"),
    in_ci(
        [("Qwen3.5", Adapter(4)), ("Nemotron-H", None), ("Gemma 4", None), ("Bloom", None)],
        ("Qwen3.5", Adapter(4)),
        ("Bloom", None),
    ),
)
def test_compiled_steps_equal_eager_ones_and_no_shape_compiles_again(alone, name, adapter):
    said, settings = [], {"adapter": adapter, "activation_checkpointing": "selective"}
    step = step_of(family_config(name), compile=True, log=said.append, **settings)
    graphs, figures = step.compiler.graphs, figures_of(step, SHAPES)
    assert figures == pytest.approx(figures_of(step_of(family_config(name), **settings), SHAPES), rel=1e-4)
    assert step.compiler.graphs == graphs > (name != "Bloom") and not said


@pytest.mark.extended
@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4", "Nemotron-H", "DeepSeek V4"])
def test_two_ray_workers_under_fsdp_equal_one(cluster, config, tmp_path, name):
    result = packing.train(
        config := config(name), f"run.dir={tmp_path / 'ray'}", "train.workers=2", "train.sharding=fsdp"
    )
    assert [line["loss"] for line in result.metrics] == pytest.approx(Run(config, tmp_path / "one")["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["Nemotron-H", "Mamba 2", "Jamba"])
def test_lora_trains_every_adapter_of_a_model_with_scans(alone, name):
    step = step_of(family_config(name), adapter=Adapter(2))
    step.backward(RankStep.made_up([random_packs(LENGTHS, VOCAB - 1)]))
    adapters = {key: each for key, each in step.packed.named_parameters() if "lora_B" in key}
    assert adapters and [key for key, each in adapters.items() if each.grad is None or not each.grad.any()] == []


@pytest.mark.slow
def test_sequence_parallelism_is_refused_by_name(config, tmp_path):
    with pytest.raises(PackingError, match="sequence_parallel is unsupported for Lfm2ForCausalLM: Lfm2ShortConv"):
        Run(config("LFM2"), tmp_path / "run", "train.sequence_parallel=2", ranks=2)


@pytest.mark.parametrize("name", ["Qwen3.5", "Bloom"])
def test_verify_passes_and_says_how_documents_are_kept_apart(config, name):
    assert "on groups" in packing.verify(config(name))["isolated_by"]


@pytest.mark.parametrize("name", ["Gemma 4", "Nemotron-H", "Jamba", "DeepSeek V4"])
def test_a_workers_check_builds_the_first_layers_alone(name):
    prepare(PackedModel(Blueprint(shallow(family_config(name))).skeleton("cpu")), 64, torch.float32)


def tensors_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora"),
    [("Llama 4", None), ("Gemma 3", None), ("Qwen2.5-VL", None), ("Mistral 3", {"rank": 2}), ("SmolVLM", {"rank": 2})],
)
def test_a_vision_language_checkpoint_trains_on_text_and_exports_a_drop_in(config, tmp_path, name, lora):
    config, base = config(name, lora=lora), tmp_path / "base"
    for file in ("preprocessor_config.json", "processor_config.json"):
        (base / file).write_text(json.dumps({"of": file}))
    run, before = Run(config, tmp_path / "run"), tensors_in(base)
    if not lora:
        shutil.move(base, base := tmp_path / "moved")  # the checkpoint has the towers too
    out = tmp_path / packing.export(run.folder, out=tmp_path / "out")
    after = tensors_in(out)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    towers = {key for key in before if any(word in key for word in ("vis", "project", "connector"))}
    assert before.keys() == after.keys() and len(towers) > 10 and len(changed) > 10 and not changed & towers
    assert not [key for key in weights_of(run.folder) if "vis" in key and (lora or key.startswith("optimizer"))]
    for file in ("preprocessor_config.json", "processor_config.json"):
        assert (out / file).read_text() == (base / file).read_text()
    was, now = (json.loads((each / "config.json").read_text()) for each in (base, out))
    assert (now["architectures"], now["model_type"]) == (was["architectures"], was["model_type"])


def test_the_towers_reach_no_device():
    model = Blueprint(family_config("Qwen3-VL")).skeleton("cpu").to("meta")
    assert not [name for name, _ in model.named_parameters() if "visual" in name]
    assert {each.device for each in parked_tensors(model).values()} == {CPU}
