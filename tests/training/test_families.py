"""Each way of keeping documents apart composes with FSDP, resuming, `verify` and the export."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import packing
from benchmarks.families import family_config
from packing.core.errors import PackingError
from packing.engine.loading.blueprint import Blueprint
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel
from packing.training.verification.workers import keep_first_layers
from tests.training.ranks import Run, weights_of

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4", "Nemotron-H", "DeepSeek V4", "Bloom"])
def test_fsdp_equals_one_worker_resumes_under_ddp_and_exports_the_original_class(family_run_config, tmp_path, name):
    """Three packs on two ranks: one has a filler, which makes one short group."""
    config = family_run_config(name)
    fsdp = ("train.sharding=fsdp", "train.activation_checkpointing=selective")
    Run(config, tmp_path / "run", *fsdp, ranks=2, stop_at=1)
    Run(config, tmp_path / "run", "train.sharding=ddp", ranks=2, stop_at=3)
    run = Run(config, tmp_path / "run", *fsdp, ranks=2)
    assert "Resuming after step 3" in run.notices
    assert "Isolation: " in run.notices
    single = Run(config, tmp_path / "single")
    for key in ("loss", "eval_loss", "grad_norm"):
        assert run[key] == pytest.approx(single[key], rel=1e-4), key

    exported = packing.train(config, f"run.dir={run.folder}").model_dir  # the run has finished, so this only exports
    (class_name,) = saved_config(tmp_path / "base")["architectures"]
    loaded, problems = getattr(transformers, class_name).from_pretrained(exported, output_loading_info=True)
    assert not problems["missing_keys"]
    assert not any(problems.values())
    assert loaded.config.architectures == [class_name]


@pytest.mark.slow
def test_sequence_parallelism_is_refused_by_name(family_run_config, tmp_path):
    with pytest.raises(PackingError, match="sequence_parallel is unsupported for Lfm2ForCausalLM: Lfm2ShortConv"):
        Run(family_run_config("LFM2"), tmp_path / "run", "train.sequence_parallel=2", ranks=2)


@pytest.mark.parametrize("name", ["Qwen3.5", "Bloom"])
def test_verify_passes_and_says_how_documents_are_kept_apart(family_run_config, name):
    verified = packing.verify(family_run_config(name))
    assert "on groups" in verified["isolated_by"]
    assert ("gradient" in verified["shared_prefixes"]) == (name != "Bloom")


@pytest.mark.parametrize("name", ["Gemma 4", "Nemotron-H", "Jamba", "DeepSeek V4"])
def test_a_workers_check_builds_the_first_layers_alone(name):
    prepare(PackedModel(Blueprint(keep_first_layers(family_config(name))).skeleton("cpu")), 64, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora"),
    [("Llama 4", None), ("Gemma 3", None), ("Qwen2.5-VL", None), ("Mistral 3", {"rank": 2}), ("SmolVLM", {"rank": 2})],
)
def test_a_vision_language_checkpoint_trains_on_text_and_exports_a_drop_in(family_run_config, tmp_path, name, lora):
    config = family_run_config(name, lora=lora)
    base = tmp_path / "base"
    for file in PROCESSOR_FILES:
        (base / file).write_text(json.dumps({"of": file}))
    run = Run(config, tmp_path / "run")
    saved_towers = [key for key in weights_of(run.folder) if "vis" in key]
    if lora:
        assert saved_towers == []
    else:
        assert saved_towers
        assert not any(key.startswith("optimizer") for key in saved_towers)
        base = shutil.move(base, tmp_path / "moved")  # the export must manage with the checkpoint alone

    out = tmp_path / "out"
    packing.export(run.folder, out=out)
    before = tensors_in(base)
    after = tensors_in(out)
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    towers = {key for key in before if any(word in key for word in ("vis", "project", "connector"))}
    assert len(changed) > 10
    assert len(towers) > 10
    assert not changed & towers
    for file in PROCESSOR_FILES:
        assert (out / file).read_text() == (base / file).read_text()
    for key in ("architectures", "model_type"):
        assert saved_config(out)[key] == saved_config(base)[key]
