"""Counts that are estimated from a sample come with errors that cover the truth."""

from dataclasses import replace

import numpy as np
import pytest

import packing
from packing.reports import survey
from tests.reports.command import run_inspect
from tests.support import config_of, sentences, spec_of, write


@pytest.mark.parametrize(("group", "overlong"), [(40, "split"), (40, "truncate"), (None, "split")])
def test_a_sample_is_marked_and_its_error_covers_the_truth(model, tmp_path, monkeypatch, group, overlong):
    for topic in range(4):
        write(tmp_path / f"{topic}.parquet", group, text=sentences(2000, topic, longest=20 * (topic + 1)))
    config = config_of(model, tmp_path, overlong=overlong)
    exact = packing.inspect(config)
    monkeypatch.setattr(survey, "_TEXT_BYTES", 600_000)
    sampled = packing.inspect(config)
    assert sampled["estimated"] and sampled["tokens"] != exact["tokens"]
    for name in ("tokens", "steps_per_epoch", "truncated_tokens"):
        assert abs(sampled[name] - exact[name]) <= 1.5 * sampled["errors"][name]
    assert sampled["steps_per_epoch"] == pytest.approx(exact["steps_per_epoch"], rel=0.03)
    assert "±" in run_inspect(tmp_path, config)


def test_the_errors_cover_the_truth_on_an_uneven_corpus(model, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    easy = " ".join(sentences(2000))
    for file in range(80):  # of very different sizes, a few with text that takes many more tokens
        text = "QZX#9$" * 9999 if file % 9 == 0 else easy
        lengths = rng.lognormal(3 + 3 * rng.random(), 1, int(rng.lognormal(3.5, 1)) + 1)
        write(tmp_path / f"{file}.parquet", 50, text=[text[: int(length) + 1] for length in lengths])
    spec = spec_of(config_of(model, tmp_path, seq_len=256))
    exact = survey.take_survey(spec, full=True).counts[0].tokens
    monkeypatch.setattr(survey, "_TEXT_BYTES", 300_000)
    reseeded = [replace(spec, reading=replace(spec.reading, seed=seed)) for seed in range(20)]
    samples = [survey.take_survey(seeded_spec, full=False) for seeded_spec in reseeded]
    misses = np.array([abs(sample.counts[0].tokens - exact) for sample in samples])
    errors = np.array([sample.errors[0]["tokens"] for sample in samples])
    assert len(set(misses)) > 10  # the seed does change the sample
    assert (misses <= errors).sum() >= 18 and errors.mean() < 0.15 * exact


@pytest.mark.parametrize("descending", [False, True])
def test_a_huge_row_group_that_is_ordered_by_length_is_not_judged_by_its_front(
    model, tmp_path, monkeypatch, descending
):
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 12_000).astype(int) + 1
    text = " ".join(sentences(200))
    write(tmp_path / "0.parquet", text=[text[:length] for length in sorted(lengths, reverse=descending)])
    spec = spec_of(config_of(model, tmp_path, seq_len=128, overlong="truncate"))
    exact = survey.take_survey(spec, full=True).counts[0].tokens
    monkeypatch.setattr(survey, "_TEXT_BYTES", 200_000)
    sample = survey.take_survey(spec, full=False)
    assert abs(sample.counts[0].tokens - exact) <= sample.errors[0]["tokens"] < 0.5 * exact
