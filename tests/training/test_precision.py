"""`model.dtype=auto` in a run, on a CPU that passes for one with bfloat16."""

import shutil

import pytest
import torch

from packing.api.verify import measure
from packing.training.worker import precision
from tests.model.tiny import CPU, tiny_model
from tests.support import config_of
from tests.training.ranks import Run, patch_rank


def with_bfloat16(set_attribute=patch_rank):
    set_attribute(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})


@pytest.fixture
def sensitive(model, corpus, tmp_path):
    """The config of a model that bfloat16 ruins.

    Like Pythia's, its queries and keys have a large constant part, beside which bfloat16 loses the rest.
    """
    weights = tiny_model("qwen2", vocab_size=320, rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    with torch.no_grad():
        for layer in weights.model.layers:
            layer.self_attn.q_proj.bias[3::8] = 30
            layer.self_attn.k_proj.bias[3::8] = 300
    folder = shutil.copytree(model, tmp_path / "base")
    weights.save_pretrained(folder)
    return config_of({"name": str(folder)}, corpus, train={"packs_per_step": 2, "max_steps": 2})


@pytest.mark.slow
def test_a_sound_model_trains_in_bfloat16(model, corpus, tmp_path):
    config = config_of({"name": str(model)}, corpus, train={"packs_per_step": 2, "max_steps": 1})
    run = Run(config, tmp_path, before=with_bfloat16)
    assert "Precision: the bfloat16 gradient is" in run.notices
    assert "computing in bfloat16" in run.notices


@pytest.mark.slow
def test_all_ranks_take_float32_where_bfloat16_is_unusable_and_a_resume_keeps_it_unchecked(sensitive, tmp_path):
    def with_a_check_that_would_pass():
        with_bfloat16()
        patch_rank(precision, "bfloat16_gradient_error", lambda *_: 0.0)

    first = Run(sensitive, tmp_path / "auto", "train.sharding=fsdp", ranks=2, stop_at=1, before=with_bfloat16)
    assert "mostly rounding error in bfloat16" in first.notices
    assert "computing in float32" in first.notices

    resumed = Run(sensitive, tmp_path / "auto", before=with_a_check_that_would_pass)
    assert "Resuming after step 1" in resumed.notices
    assert "computing in float32" in resumed.notices
    exact = Run(sensitive, tmp_path / "exact", "model.dtype=float32")
    assert exact["step"] == [1, 2]
    assert resumed["grad_norm"] == pytest.approx(exact["grad_norm"], rel=1e-2)


def test_verify_takes_the_precision_that_train_would(sensitive, monkeypatch):
    with_bfloat16(monkeypatch.setattr)
    assert measure(sensitive)["dtype"] == "float32"


def test_a_precision_that_the_config_names_is_obeyed_unchecked():
    def refuse_to_load():
        pytest.fail("the model was loaded for a check")

    chosen = precision.choose_precision(
        "bfloat16", CPU, refuse_to_load, print, seq_len=64, from_scratch=False, bfloat16_usable=False
    )
    assert chosen.dtype == torch.bfloat16
