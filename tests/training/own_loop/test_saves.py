"""Saving, loading and exporting from `packing.Engine`."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import packing
from packing import PackingError
from packing.checkpoint.folders import Checkpoint
from tests.support import config_of
from tests.training.own_loop.plain import (
    assert_same_log_probs,
    engine_of,
    exported_weights,
    plain_log_probs,
    plain_model,
    rollouts,
)
from tests.training.ranks import job_of

ROWS = rollouts()


def train(engine, steps=1):
    for _ in range(steps):
        engine.forward_backward(ROWS)
        engine.optim_step(lr=1e-2)
    return engine.log_probs(ROWS)


def test_a_save_replaces_the_last_and_training_goes_on_from_it_exactly(engine, tmp_path):
    untrained = engine.save(tmp_path / "untrained")
    train(engine, steps=3)
    folder = engine.save(tmp_path / "step-3")  # a name that a run's checkpoints have
    engine.load(untrained)
    after_one = train(engine)
    engine.save(folder)
    after_two = train(engine)

    engine.forward_backward(ROWS)
    engine.load(folder)
    assert engine.step == 1
    assert_same_log_probs(train(engine), after_two, tolerance=0)
    engine.load(untrained)  # which has no optimizer state
    assert_same_log_probs(train(engine), after_one, tolerance=0)
    assert len(list((tmp_path / "step-3/checkpoints").iterdir())) == 1


def test_a_save_that_fails_leaves_the_last_one(engine, tmp_path, monkeypatch):
    saved = train(engine)
    engine.save(tmp_path)
    train(engine)

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Checkpoint, "commit", disk_is_full)
    with pytest.raises(PackingError, match="No space left"):
        engine.save(tmp_path)
    engine.load(tmp_path)
    assert_same_log_probs(engine.log_probs(ROWS), saved, tolerance=0)


def test_a_damaged_or_missing_save_is_refused_and_changes_nothing(engine, tmp_path):
    engine.save(tmp_path / "save")
    file = next((tmp_path / "save").rglob("*.distcp"))
    file.write_bytes(file.read_bytes()[::-1])
    trained = train(engine)
    for folder in ("save", "missing"):
        with pytest.raises(PackingError, match="has no complete checkpoint"):
            engine.load(tmp_path / folder)
    assert_same_log_probs(engine.log_probs(ROWS), trained, tolerance=0)


def test_neither_a_run_nor_the_base_is_overwritten(engine, model, tmp_path):
    (tmp_path / "checkpoints/step-5").mkdir(parents=True)
    (tmp_path / "checkpoints/step-5/model.pt").write_text("another trainer's")
    with pytest.raises(PackingError, match="which saving would replace"):
        engine.save(tmp_path)
    with pytest.raises(PackingError, match=r"is model\.name"):
        engine.export(model)
    with pytest.raises(PackingError, match=r"needs model\.lora"):
        engine.export(tmp_path / "adapter", adapter=True)


def test_packing_export_takes_a_save_and_a_run_cannot_branch_from_one(engine, model, corpus, tmp_path):
    train(engine)
    save = engine.save(tmp_path / "save")
    from_save = load_file(packing.export(save, out=tmp_path / "from_save") + "/model.safetensors")
    torch.testing.assert_close(from_save, exported_weights(engine, tmp_path / "direct"), atol=0, rtol=0)
    with pytest.raises(PackingError, match=r"was saved by packing\.Engine"):
        job_of(config_of(model, corpus), f"run.dir={tmp_path / 'run'}", f"run.branch_from={save}")


def test_lora_resumes_with_its_dropout_and_exports_at_every_step(engine, model, tmp_path):
    with engine_of(model, "model.lora={rank: 4, dropout: 0.2}") as lora:
        for _ in range(2):
            expected = train(lora)
            adapted = PeftModel.from_pretrained(plain_model(model), lora.export(tmp_path / "adapter", adapter=True))
            assert_same_log_probs(expected, [plain_log_probs(adapted, row) for row in ROWS])
        merged = plain_model(lora.export(tmp_path / "merged"))
        assert_same_log_probs(expected, [plain_log_probs(merged, row) for row in ROWS])

        first, second = (lora.forward_backward(ROWS)["loss"] for _ in range(2))
        assert first != second, "two calls of one step drew the same dropout"
        lora.zero_grad()
        save = lora.save(tmp_path / "save")
        expected = train(lora)
        assert lora.forward_backward(ROWS, "grpo", beta=0.1)["kl"] == pytest.approx(0, abs=1e-9)  # with no dropout
        lora.load(save)
        assert_same_log_probs(train(lora), expected, tolerance=0)
    with pytest.raises(PackingError, match=r"has no model\.lora"):
        engine.load(save)
