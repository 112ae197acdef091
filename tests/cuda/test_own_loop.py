"""`packing.Engine` with one worker on a GPU, real or a stand-in. It needs pydantic, but no Ray and no network."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import packing
from tests.cuda import standin
from tests.model.tiny import tiny_model
from tests.training.own_loop.plain import (
    assert_same_log_probs,
    gradient_norm,
    plain_log_probs,
    plain_loss,
    plain_model,
    rollouts,
)

pytest.importorskip("pydantic")
pytestmark = pytest.mark.gpu
SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
BFLOAT16_TOLERANCE = 0.05  # of a log-probability near -6


def test_an_engine_trains_saves_and_exports_in_bfloat16_and_gives_the_gpu_back(tmp_path):
    tiny_model("llama", **SIZES).save_pretrained(tmp_path / "base")
    words = models.WordLevel({"</s>": 0, **{f"w{number}": number for number in range(1, 320)}}, unk_token="</s>")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="</s>").save_pretrained(tmp_path / "base")
    rows = rollouts()
    plain = plain_model(tmp_path / "base")
    loss = plain_loss(plain, rows)
    loss.backward()
    config = {"model": {"name": str(tmp_path / "base"), "dtype": "bfloat16"}, "data": {"seq_len": 64}}
    if standin.is_active():  # there, compiling takes minutes
        config["train"] = {"compile": False}

    torch.cuda.manual_seed(7)
    random_state = torch.cuda.get_rng_state()
    with packing.Engine(config) as engine:
        before = engine.log_probs(rows)
        assert_same_log_probs(before, [plain_log_probs(plain, row) for row in rows], BFLOAT16_TOLERANCE)
        for _ in range(2):
            result = engine.forward_backward(rows)
        assert result["loss"] == pytest.approx(loss.item(), rel=5e-3)
        assert result["computed_tokens"] < result["tokens"] / 2
        assert engine.optim_step(lr=1e-3)["grad_norm"] == pytest.approx(2 * gradient_norm(plain), rel=5e-2)
        trained = engine.log_probs(rows)
        assert np.concatenate(trained).mean() > np.concatenate(before).mean() + 2 * BFLOAT16_TOLERANCE

        engine.save(tmp_path / "save")
        rows = [row | {"old_log_probs": old} for row, old in zip(rows, trained, strict=True)]
        assert engine.forward_backward(rows, objective="grpo", beta=0.1)["kl"] == pytest.approx(0, abs=1e-3)
        assert not engine.optim_step(lr=1e-2)["skipped"]
        engine.load(tmp_path / "save")
        exported = plain_model(engine.export(tmp_path / "export"))
        assert_same_log_probs(trained, [plain_log_probs(exported, row) for row in rows], BFLOAT16_TOLERANCE)
        held = torch.cuda.memory_allocated()

    weight_bytes = sum(weight.nbytes for weight in plain.parameters())
    assert held - torch.cuda.memory_allocated() >= 3 * weight_bytes  # the weights, and the optimizer's two moments
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
