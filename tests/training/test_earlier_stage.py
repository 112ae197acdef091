"""A run that starts from an earlier run's export has that run's update, exactly once."""

import json
import re
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

import packing
from packing.core.errors import PackingError
from packing.model.weights.nf4_grid import lies_near_nf4_levels
from packing.model.weights.quantized import NF4, quantize
from tests.exporting.test_export import loss_of
from tests.training.ranks import Run, job_of
from tests.training.test_adapters import IDS, config_for


@pytest.fixture(scope="module")
def first(model, corpus, tmp_path_factory):
    """A QLoRA run whose update is small beside the gaps between NF4's levels, as a real one's is."""
    folder = tmp_path_factory.mktemp("first")
    train = {"lr": 2e-3, "warmup": 0, "eval_on_start": True}
    config = config_for("llama", model, corpus, folder, train=train, quantize="nf4", lora={"rank": 4})
    run = Run(config, folder / "run", "run.export_every=2")
    packing.export(run.folder, out=run.folder / "model")
    packing.export(run.folder, out=run.folder / "adapter", adapter=True)
    run.config = config
    run.base = folder / "base"
    return run


def adapter_of(first, tmp_path, name, *overrides):
    return job_of(first.config, f"run.dir={tmp_path / 'next'}", f"model.name={name}", *overrides).model.adapter


def copy_with_stamp(folder, to, keys):
    """Copy an export, with only these keys of its stamp."""
    shutil.copytree(folder, to)
    stamp = json.loads((to / "packing.json").read_text())
    (to / "packing.json").unlink()
    if keys:
        (to / "packing.json").write_text(json.dumps({key: stamp[key] for key in keys}))
    return to


OLD_STAMP = ("step", "checkpoint", "adapter", "files")


def test_qlora_on_a_qlora_merge_starts_where_the_first_stage_ended(first, tmp_path):
    overrides = [f"model.name={first.folder / 'model'}", "train.sharding=fsdp"]
    second = Run(first.config, tmp_path / "second", *overrides, "train.max_steps=1", ranks=2)
    gain = first["initial_eval_loss"][0] - first["eval_loss"][-1]
    assert gain > 0.01
    counts = [re.search("Trainable parameters: .*", run.notices)[0] for run in (first, second)]
    assert counts[0] == counts[1]  # whole or sharded, in one pass of 4 bits or in two
    assert second["initial_eval_loss"][0] == pytest.approx(first["eval_loss"][-1], abs=0.03 * gain)
    merged = packing.export(second.folder, out=tmp_path / "merged")
    assert loss_of(merged, second) == pytest.approx(second["eval_loss"][-1], abs=1e-5)


def test_a_merge_is_known_by_its_weights_where_its_stamp_does_not_tell(first, tmp_path):
    in_bfloat16 = tmp_path / "bfloat16"
    packing.export(first.folder, out=in_bfloat16, dtype="bfloat16")
    old = copy_with_stamp(first.folder / "model", tmp_path / "old", OLD_STAMP)
    bare = copy_with_stamp(in_bfloat16, tmp_path / "bare", ())
    assert [adapter_of(first, tmp_path, name)["nf4_passes"] for name in (old, bare, first.base)] == [2, 2, 1]


def test_a_merge_on_the_hub_is_known_too(first, tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "cache/models--me--tuned"
    copy_with_stamp(first.folder / "model", repository / "snapshots" / commit, OLD_STAMP)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert adapter_of(first, tmp_path, "me/tuned")["nf4_passes"] == 2
    with pytest.raises(PackingError, match="applied twice"):
        adapter_of(first, tmp_path, "me/tuned", f"model.lora.init_from={first.folder}")


@torch.no_grad()
def test_a_merge_into_the_original_is_pefts_own_and_takes_one_pass(first, tmp_path):
    out = packing.export(first.folder, out=tmp_path / "out", into_original=True)
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(first.base), first.folder / "adapter")
    logits = AutoModelForCausalLM.from_pretrained(out)(IDS).logits
    torch.testing.assert_close(logits, expected(IDS).logits, atol=1e-5, rtol=0)
    assert adapter_of(first, tmp_path, out)["nf4_passes"] == 1
    with pytest.raises(PackingError, match="cannot be combined with --into-original"):
        packing.export(first.folder, out=tmp_path / "both", into_original=True, adapter=True)


def test_an_adapter_is_refused_on_top_of_its_own_merge(first, tmp_path):
    (snapshot, *_) = sorted((first.folder / "snapshots").iterdir())
    moved = shutil.copytree(first.folder / "model", tmp_path / "moved")
    old = copy_with_stamp(first.folder / "model", tmp_path / "old", OLD_STAMP)
    old_run = tmp_path / "old_run"
    copy_with_stamp(first.folder / "model", old_run / "best", OLD_STAMP)
    copy_with_stamp(snapshot, old_run / "adapter", OLD_STAMP)
    shutil.copy(first.folder / "run.json", old_run)
    for name, init_from in [(moved, snapshot), (old, first.folder), (old_run / "best", old_run)]:
        with pytest.raises(PackingError, match=r"already merged into model\.name"):
            adapter_of(first, tmp_path, name, f"model.lora.init_from={init_from}")


def test_a_later_stage_remembers_the_adapters_before_it(first, tmp_path):
    merge = first.folder / "model"
    continued = Run(first.config, tmp_path / "continued", f"model.lora.init_from={first.folder}", "train.max_steps=1")
    stacked = Run(first.config, tmp_path / "stacked", f"model.name={merge}", "train.max_steps=1")
    for run in (continued, stacked):
        packing.export(run.folder, out=run.folder / "model")
        packing.export(run.folder, out=run.folder / "adapter", adapter=True)
        with pytest.raises(PackingError, match="applied twice"):
            adapter_of(first, tmp_path, run.folder / "model", f"model.lora.init_from={first.folder}")
    with pytest.raises(PackingError, match="applied twice"):
        adapter_of(first, tmp_path, merge, f"model.lora.init_from={continued.folder}")
    assert adapter_of(first, tmp_path, merge, f"model.lora.init_from={stacked.folder}")["nf4_passes"] == 2


def test_the_trainable_parameters_are_counted_as_transformers_and_peft_do(first):
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(first.base), first.folder / "adapter", is_trainable=True
    )
    trainable, total = adapted.get_nb_trainable_parameters()
    assert f"Trainable parameters: {trainable:,} of {total:,} " in first.notices


def rounded(weight):
    return dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("start", "update_size"),
    [("normal", 0.01), ("outliers", 0.01), ("4 bits", 0.01), ("4 bits", 0.07), ("4 bits", 0.5)],
)
def test_weights_are_flagged_where_bitsandbytes_would_lose_their_update(tmp_path, start, update_size, transposed):
    torch.manual_seed(0)
    before = torch.randn(1024, 512)
    if start == "outliers":
        before[:, ::64] *= 20
    if start == "4 bits":
        before = rounded(before)
    update = update_size * torch.randn_like(before)
    kept = ((rounded(before + update) - rounded(before)) * update).sum() / update.square().sum()
    after = (before + update).T if transposed else before + update
    save_file({"layers.0.q_proj.weight": after.contiguous()}, tmp_path / "model.safetensors")
    assert lies_near_nf4_levels(str(tmp_path / "model.safetensors")) == bool(kept < 0.8)


@pytest.mark.parametrize("shape", [(64, 128), (7, 33)])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernel for the odd shape
def test_a_second_pass_holds_what_the_first_rounds_away(shape):
    torch.manual_seed(0)
    layer = nn.Linear(*shape, bias=False).requires_grad_(False)
    weight = layer.weight.clone()
    quantize(layer, {"": NF4._replace(passes=2)})
    assert (layer.weight - weight).norm() < 0.012 * weight.norm()
    states = torch.eye(shape[0], requires_grad=True)
    output = layer(states)
    output.sum().backward()
    torch.testing.assert_close(output, layer.weight.T)
    torch.testing.assert_close(states.grad[0], layer.weight.sum(dim=0))
