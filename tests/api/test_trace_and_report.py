"""Tracing a step, and the report."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import packing
from packing.cli import app
from packing.core.errors import PackingError
from packing.stream.pack.block_packer import BlockPacker
from tests.support import config_of, sentences, steps_of, write
from tests.training.ranks import Run


@pytest.fixture(scope="module")
def run(model, corpus, tmp_path_factory):
    config = config_of(model, corpus, block_bytes=2000, train={"packs_per_step": 6, "epochs": 2, "unpacked_steps": 2})
    return Run(config, tmp_path_factory.mktemp("run"))


def test_a_step_is_traced_without_replaying_the_run(run, monkeypatch):
    steps = list(steps_of(run.job.spec, 6, 2, run.job.start))
    blocks = []
    pack = BlockPacker.pack

    def record_and_pack(self, block, *arguments):
        blocks.append(block)
        return pack(self, block, *arguments)

    monkeypatch.setattr(BlockPacker, "pack", record_and_pack)
    for number in (2, 3, run["epoch"].count(1), len(steps) - 3):
        blocks.clear()
        traced = packing.trace(run.folder, number)
        origins = [(f"{file}.parquet", row) for _, file, row in steps[number - 1].packs.origins.tolist()]
        assert [(document["file"], document["row"]) for document in traced["documents"]] == origins
        assert 1 <= len(blocks) <= 2
    shown = CliRunner().invoke(app, ["trace", str(run.folder), str(number)]).stdout
    assert f"corpus: {origins[0][0]}, row {origins[0][1]}" in shown and "<mark>" in traced._repr_html_()


def test_a_trace_that_cannot_be_right_is_refused(run, tmp_path):
    with pytest.raises(PackingError, match="no step 9999"):
        packing.trace(run.folder, 9999)
    with pytest.raises(PackingError, match="changed"):
        packing.trace(run.folder, 1, f"data.sources.0.path={write(tmp_path / 'a.parquet', text=sentences(9))}")


@pytest.mark.parametrize(("wait", "words"), [(0.001, "The data kept up"), (0.5, "Raise data.actors")])
def test_the_report_says_whether_the_data_kept_up(run, tmp_path, wait, words):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    lines = [line | {"step_s": 1.0, "data_wait_s": 1.0 if line["step"] == 1 else wait} for line in run.metrics]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert words in CliRunner().invoke(app, ["report", str(folder), "--html", str(tmp_path / "a.html")]).stdout
    assert (tmp_path / "a.html").read_text().count("data:image/png") == 6
    assert packing.report(folder)["data_wait_share"] == pytest.approx(wait)
