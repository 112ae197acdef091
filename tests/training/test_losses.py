"""What a run's loss is made of: the weighting, the router's loss, and ranks that have nothing to add."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.model.tiny import gradient, tiny_model
from tests.support import config_of, spec_of, steps_of, write
from tests.training.ranks import Run
from tests.training.reference import mean_loss, plain_loop, summed_losses

pytestmark = pytest.mark.slow


def test_document_weighting_is_the_mean_of_each_documents_mean(config, model, tmp_path):
    run = Run(config, tmp_path, "train.loss_weighting=document", "train.max_steps=1", ranks=3)
    reference = AutoModelForCausalLM.from_pretrained(model)
    packs = next(steps_of(spec_of(config))).packs
    loss = torch.stack([total / count for total, count in summed_losses(reference, packs) if count]).mean()
    loss.backward()
    assert run["loss"] == pytest.approx([loss.item()], abs=1e-5)
    assert run["grad_norm"] == pytest.approx([gradient(reference).norm().item()], rel=1e-4)
    # A source's loss stays a mean over tokens.
    assert run["source_loss"][0]["corpus"] == pytest.approx(mean_loss(reference, packs).item(), abs=1e-5)


def test_experts_keep_their_auxiliary_loss_and_fillers_do_not_count(config, model, tmp_path):
    tiny_model("mixtral", vocab_size=320, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    config["model"] |= {"name": str(tmp_path / "model"), "tokenizer": str(model)}
    config["train"] |= {"packs_per_step": 1, "max_steps": 1}
    single = Run(config, tmp_path / "single")
    assert single["aux_loss"][0] > 0.9

    with_a_filler = Run(config, tmp_path / "filler", ranks=2)
    assert with_a_filler["aux_loss"] == pytest.approx(single["aux_loss"])
    assert with_a_filler["grad_norm"] == pytest.approx(single["grad_norm"])

    without = Run(config, tmp_path / "without", "model.overrides.router_aux_loss_coef=0.0")
    assert "aux_loss" not in without
    assert without["loss"] == pytest.approx(single["loss"])
    assert without["grad_norm"] != pytest.approx(single["grad_norm"])


def test_ranks_without_a_pack_or_a_target_change_nothing(model, tmp_path):
    """Three packs on two ranks, two at a time: the first has no target, and the last step leaves a rank idle."""
    file = write(tmp_path / "a.parquet", input_ids=[[5], [6, 7, 8, 9], [9, 8, 7]])
    train = {"packs_per_step": 2, "epochs": 2, "lr": 3e-3}
    config = config_of(model, file, packing="none", shuffle=False, train=train)
    run = Run(config, tmp_path / "run", ranks=2)
    assert run["epoch"] == [1, 1, 2, 2]
    assert run["tokens"] == [5, 3, 5, 3]
    losses, norms, _ = plain_loop(model, steps_of(spec_of(config), packs_per_step=2, epochs=2), run["lr"])
    assert run["loss"] == pytest.approx(losses, abs=1e-5)
    assert run["grad_norm"] == pytest.approx(norms, rel=1e-4)
