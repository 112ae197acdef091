"""8-bit AdamW and Muon, against the libraries' own and across layouts."""

import bitsandbytes
import pytest
import torch

from packing.engine.optimizer import make_optimizer
from packing.engine.settings import EngineSettings
from tests.model.tiny import tiny_model
from tests.support import config_of
from tests.training.ranks import Run, assert_identical, weights_of

SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}


def library_optimizers(name, model):
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    norms = {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0}
    embeddings = [model.lm_head.weight, model.model.embed_tokens.weight]
    if name == "adamw_8bit":
        return [bitsandbytes.optim.AdamW8bit([{"params": matrices + embeddings}, norms], **SETTINGS)]
    return [
        torch.optim.Muon(matrices, **SETTINGS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": embeddings}, norms], **SETTINGS),
    ]


@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
def test_the_first_steps_are_the_librarys_own(name):
    ours = tiny_model("llama", hidden_size=64, intermediate_size=100)
    theirs = tiny_model("llama", hidden_size=64, intermediate_size=100)
    optimizers = [
        make_optimizer(ours, EngineSettings(0, optimizer=name, **SETTINGS)),
        *library_optimizers(name, theirs),
    ]
    for _ in range(3):
        for our_weight, their_weight in zip(ours.parameters(), theirs.parameters(), strict=True):
            our_weight.grad = torch.randn_like(our_weight)
            their_weight.grad = our_weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def config(model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    changes = {"vocab_size": 320, "hidden_size": 72, "router_aux_loss_coef": 0.0, "initializer_range": 0.05}
    tiny_model("mixtral", **changes).save_pretrained(folder)
    base = {"name": str(folder), "tokenizer": str(model), "dtype": "float32"}
    return config_of(base, corpus, train={"max_steps": 6, "lr": 3e-3, "packs_per_step": 6})


def shapes_of(run):
    return {name: tensor.shape for name, tensor in weights_of(run.folder).items()}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "state"), [("adamw_8bit", "state1"), ("muon", "momentum_buffer")])
def test_any_layout_agrees_with_one_worker_and_resumes_under_another(config, tmp_path, name, state):
    optimizer = f"train.optimizer={name}"
    single = Run(config, tmp_path / "single", optimizer)
    assert single["loss"][-1] < single["loss"][0] - 0.1
    assert any(key.endswith(f"gate_up_proj/{state}") for key in shapes_of(single))

    Run(config, tmp_path / "moved", optimizer, "train.sharding=fsdp", ranks=3, stop_at=2)
    Run(config, tmp_path / "moved", optimizer, "train.sharding=ddp", ranks=2, stop_at=4)
    moved = Run(config, tmp_path / "moved", optimizer, "train.sharding=fsdp", ranks=2)
    assert moved["loss"] == pytest.approx(single["loss"], rel=1e-4)
    assert shapes_of(moved) == shapes_of(single)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
def test_a_resume_under_the_same_layout_gives_the_same_bits(config, tmp_path, name):
    settings = (f"train.optimizer={name}", "train.sharding=fsdp", "train.max_steps=3")
    Run(config, tmp_path / "whole", *settings, ranks=2)
    Run(config, tmp_path / "resumed", *settings, ranks=2, stop_at=2)
    Run(config, tmp_path / "resumed", *settings, ranks=2)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
