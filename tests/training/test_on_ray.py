"""What only a run on Ray Train shows of callbacks and model families."""

import pytest
from transformers import AutoModelForCausalLM

import packing
from tests.support import config_of
from tests.training.ranks import Run
from tests.training.scoring import assert_scored_as_alone, lines_of

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_run_that_a_callback_stopped_has_a_model_and_can_go_on(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stopping.py").write_text("def stop(metrics, run):\n    run.stop()\n")
    settings = (f"run.dir={tmp_path / 'run'}", "train.callbacks=stopping:stop", "train.workers=1", "data.actors=1")
    for steps in (1, 2):
        result = packing.train(config, *settings)
        assert result.steps == steps
        assert result.stopped_by is None
        AutoModelForCausalLM.from_pretrained(result.model_dir)


def test_two_ray_workers_under_fsdp_equal_one(family_run_config, tmp_path):
    """Ray treats every family alike. test_families.py holds the others to the same, on forked ranks."""
    config = family_run_config("Qwen3.5")
    config["train"]["max_steps"] = 2
    layout = ("train.workers=2", "train.sharding=fsdp", "data.actors=1")
    result = packing.train(config, f"run.dir={tmp_path / 'ray'}", *layout)
    single = Run(config, tmp_path / "single")
    assert [line["loss"] for line in result.metrics] == pytest.approx(single["loss"], rel=1e-4)


def test_two_ray_workers_score_a_corpus_in_order(model, corpus, tmp_path):
    config = config_of(model, corpus, block_bytes=8000, actors=1)
    result = packing.score(config, "train.workers=2", out=tmp_path / "scores", top_k=2)
    lines = lines_of(tmp_path / "scores")
    rows = [(line["file"], line["row"]) for line in lines if line["segment"] == 0]
    assert rows == [(f"{file}.parquet", row) for file in range(3) for row in range(100)]
    assert_scored_as_alone(lines[::20], AutoModelForCausalLM.from_pretrained(model))
    assert result["scored_rows"] == 300 and result["stopped_by"] is None
    others = {path.name for path in (tmp_path / "scores").iterdir() if path.suffix != ".parquet"}
    assert others == {"_manifest.json", "_scoring.json"}
