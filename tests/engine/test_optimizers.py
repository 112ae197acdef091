import bitsandbytes
import pytest
import torch

from packing.engine.optimizer import make_optimizer
from packing.engine.settings import StepSettings
from tests.model.tiny import tiny_model
from tests.support import config_of, in_ci
from tests.training.ranks import Run, assert_identical, weights_of

SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}


def theirs(name, model):
    named = dict(model.named_parameters())
    hidden = [each for key, each in named.items() if each.ndim == 2 and "layers" in key]
    norms = {"params": [each for each in named.values() if each.ndim == 1], "weight_decay": 0}
    ends = [model.lm_head.weight, model.model.embed_tokens.weight]
    if name == "adamw_8bit":
        return [bitsandbytes.optim.AdamW8bit([{"params": hidden + ends}, norms], **SETTINGS)]
    return [
        torch.optim.Muon(hidden, **SETTINGS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": ends}, norms], **SETTINGS),
    ]


@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
def test_the_first_steps_are_the_librarys_own(name):
    models = [tiny_model("llama", hidden_size=64, intermediate_size=100) for _ in range(2)]
    optimizers = [make_optimizer(models[0], StepSettings(0, optimizer=name, **SETTINGS)), *theirs(name, models[1])]
    for _ in range(3):
        for ours, other in zip(*(each.parameters() for each in models), strict=True):
            ours.grad = torch.randn_like(ours)
            other.grad = ours.grad.clone()
        for each in optimizers:
            each.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["adamw_8bit", "muon"], "muon"))
def test_any_layout_agrees_with_one_worker_and_resumes_under_another(model, corpus, tmp_path, name):
    tiny_model(
        "mixtral", vocab_size=320, hidden_size=72, router_aux_loss_coef=0.0, initializer_range=0.05
    ).save_pretrained(tmp_path / "base")
    base = {"name": str(tmp_path / "base"), "tokenizer": str(model), "dtype": "float32"}
    config = config_of(base, corpus, train={"optimizer": name, "max_steps": 6, "lr": 3e-3, "packs_per_step": 6})
    alone = Run(config, tmp_path / "alone")
    for ranks, sharding, stop in ((3, "fsdp", 2), (2, "ddp", 4), (2, "fsdp", None)):
        moved = Run(config, tmp_path / "moved", f"train.sharding={sharding}", ranks=ranks, stop_at=stop)
    assert moved["loss"] == pytest.approx(alone["loss"], rel=1e-4) and alone["loss"][-1] < alone["loss"][0] - 0.1
    states = [{key: each.shape for key, each in weights_of(run.folder).items()} for run in (alone, moved)]
    assert states[0] == states[1] and any(
        key.endswith("gate_up_proj/" + ("momentum_buffer" if name == "muon" else "state1")) for key in states[0]
    )

    Run(config, tmp_path / "whole", "train.sharding=fsdp", "train.max_steps=3", ranks=2)
    for stop in (2, None):
        Run(config, tmp_path / "broken", "train.sharding=fsdp", "train.max_steps=3", ranks=2, stop_at=stop)
    assert_identical(tmp_path / "whole", tmp_path / "broken")
