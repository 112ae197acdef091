import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

import packing
from packing.cli import app
from packing.core.errors import PackingError
from packing.reports import survey
from packing.stream.remarks import announce
from tests.formats.chats import chat_config, exchange, jsonl
from tests.support import config_of, documents_of, epoch_of, sentences, spec_of, write
from tests.training.ranks import job_of

HOSTILE = (
    "<script>document.title='ran'</script></textarea></pre><img src=x onerror=alert(1)> [bold]x[/bold] \x1b[2J $\\x$"
)


def invoke(tmp_path, config, *arguments):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "config.yaml"), *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.usefixtures("cluster")
def test_a_small_corpus_gives_packs_own_manifest(model, corpus, tmp_path, monkeypatch):
    small = {"path": write(tmp_path / "a.parquet", text=[None, *sentences(20)]), "weight": 1}
    config = config_of(
        model, {"path": str(corpus), "weight": 3}, small, block_bytes=2000, overlong="truncate", bad_rows="skip"
    )
    manifest = packing.pack(config, out=tmp_path / "out")
    found = json.loads(invoke(tmp_path, config, "--json"))
    monkeypatch.setattr(survey, "_TEXT_BYTES", 1000)
    for each in (found, packing.inspect(config, full=True)):
        assert not each["estimated"] and {key: each[key] for key in manifest} == manifest
    assert "packs" in manifest._repr_html_()


@pytest.mark.parametrize(("group", "overlong"), [(40, "split"), (40, "truncate"), (None, "split")])
def test_a_sample_is_marked_and_its_error_covers_the_truth(model, tmp_path, monkeypatch, group, overlong):
    for topic in range(4):
        write(tmp_path / f"{topic}.parquet", group, text=sentences(2000, topic, longest=20 * (topic + 1)))
    config = config_of(model, tmp_path, overlong=overlong)
    exact = packing.inspect(config)
    monkeypatch.setattr(survey, "_TEXT_BYTES", 600_000)
    found = packing.inspect(config)
    assert found["estimated"] and found["tokens"] != exact["tokens"]
    for name in ("tokens", "steps_per_epoch", "truncated_tokens"):
        assert abs(found[name] - exact[name]) <= 1.5 * found["errors"][name]
    assert found["steps_per_epoch"] == pytest.approx(exact["steps_per_epoch"], rel=0.03)
    assert "±" in invoke(tmp_path, config)


def test_the_comparisons_are_what_the_other_settings_give(model, corpus):
    config = config_of(model, corpus, overlong="truncate")
    details = packing.inspect(config)["details"]
    for row in details["packers"][:4]:
        assert row["fill"] == pytest.approx(packing.inspect(config, f"data.packing={row['packer']}")["fill"], abs=0.03)
    for row in details["seq_lens"]:
        other = packing.inspect(config, f"data.seq_len={row['seq_len']}")
        assert row["lost_tokens"] == pytest.approx(1 - other["tokens"] / other["input_tokens"])
    dropping = packing.inspect(config, "data.overlong=drop")
    assert (
        details["sources"]["corpus"]["lengths"]["lost_tokens"]["drop"]
        == dropping["dropped_tokens"] / dropping["input_tokens"]
    )


def test_it_marks_targets_and_warns_with_the_key_to_change(model, corpus, tmp_path):
    chats = jsonl(tmp_path / "chats.jsonl", [{"messages": exchange("the cat", "a dog " * n)} for n in (1, 2, 50, 50)])
    config = chat_config(model, {"path": chats, "weight": 1}, "phi3", seq_len=40)
    config["data"]["sources"].append({"path": str(corpus), "weight": 1})
    text = invoke(tmp_path, config)
    assert "<|assistant|>\n⟦a dog " in text and "<|end|>⟧" in text and "messages" in text
    assert "rows of 'chats' are cut off" in text and "Raise data.seq_len" in text and "'chats' is repeated" in text


@pytest.fixture
def hostile(model, tmp_path):
    source = {"path": write(tmp_path / "<b>.parquet", text=[HOSTILE] * 3), "name": HOSTILE}
    return config_of(model, source, seq_len=512)


def test_data_cannot_drive_the_terminal(hostile, tmp_path):
    text = invoke(tmp_path, hostile)
    assert "\x1b" not in text and "[bold]x[/bold] \\x1b[2J" in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def check(self):
        assert "</textarea></pre><img src=x onerror=alert(1)>" in self.text
        assert not {tag for tag, _ in self.tags} & {"script", "textarea", "b", "link", "iframe"}
        assert all(attributes["src"].startswith("data:") for tag, attributes in self.tags if tag == "img")
        assert {"svg", "img", "mark"} <= {tag for tag, _ in self.tags}


def test_data_stays_text_in_a_notebook(hostile):
    Page(packing.inspect(hostile)._repr_html_()).check()


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_data_stays_text_in_a_real_browser(hostile, tmp_path):
    invoke(tmp_path, hostile, "--html", str(tmp_path / "page.html"))
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    quiet += " disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    shown = subprocess.run(
        ["chromium", *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    assert "<title>packing: inspection</title>" in shown
    Page(shown).check()


@pytest.mark.usefixtures("cluster")
def test_tables_in_memory_are_sources_and_are_written_once(model, tmp_path):
    import datasets
    import ray.data

    texts = sentences(30)
    expected = documents_of(config_of(model, write(tmp_path / "a.parquet", text=texts)))
    table = pa.table({"text": texts})
    padded = datasets.Dataset.from_dict({"text": ["left out", *texts]}).select(range(1, 31))
    for source in (pd.DataFrame({"text": texts}), table, padded, ray.data.from_arrow([table[:9], table[9:]])):
        config = config_of(model, {"path": source}, cache_dir=str(tmp_path / "cache"))
        assert documents_of(config) == expected
        written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/tables/*/*")}
        assert packing.inspect(config)["rows"] == 30
        assert written and written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/tables/*/*")}
    with pytest.raises(PackingError, match=r"data\.sources\.0 cannot be written"):
        packing.inspect({"model": {"name": str(model)}, "data": {"sources": pd.DataFrame({"text": ["a", 1]})}})


def test_it_covers_evaluation_and_names_a_file_that_is_trained_on_too(model, corpus, tmp_path, capsys):
    (tmp_path / "link.parquet").symlink_to(corpus / "1.parquet")
    clean = write(tmp_path / "clean.parquet", text=sentences(7), note=["a"] * 7)
    config = config_of(model, corpus, eval=[str(tmp_path / "link.parquet"), clean], holdout=0.1)
    found = packing.inspect(config)
    rows = {name: each["rows"] for name, each in found["eval"]["sources"].items()}
    assert rows == {"link": 100, "clean": 7, "corpus": 300 - found["rows"]}
    (warning,) = [each for each in found["warnings"] if "data.eval" in each]
    assert "link.parquet is in data.eval, and is also trained on" in warning
    assert all(words in invoke(tmp_path, config) for words in ("for evaluation", "Ignored in 'clean': note."))
    job = job_of(config, f"run.dir={tmp_path / 'run'}")
    announce(job.spec, job.evaluation)
    assert capsys.readouterr().err.count(warning) == 1


@pytest.mark.extended
def test_the_errors_cover_the_truth_on_an_uneven_corpus(model, tmp_path, monkeypatch):
    rng, easy = np.random.default_rng(0), " ".join(sentences(2000))
    for file in range(80):  # of very different sizes, a few with text that takes many more tokens
        text = "QZX#9$" * 9999 if file % 9 == 0 else easy
        lengths = rng.lognormal(3 + 3 * rng.random(), 1, int(rng.lognormal(3.5, 1)) + 1)
        write(tmp_path / f"{file}.parquet", 50, text=[text[: int(each) + 1] for each in lengths])
    spec = spec_of(config_of(model, tmp_path, seq_len=256))
    exact = survey.take_survey(spec, full=True).counts[0].tokens
    monkeypatch.setattr(survey, "_TEXT_BYTES", 300_000)
    found = [
        survey.take_survey(replace(spec, config=spec.config.model_copy(update={"seed": e})), False) for e in range(20)
    ]
    misses, errors = np.array([(abs(each.counts[0].tokens - exact), each.errors[0]["tokens"]) for each in found]).T
    assert (misses <= errors).sum() >= 18 and errors.mean() < 0.15 * exact


@pytest.mark.parametrize("descending", [False, True])
def test_a_huge_row_group_that_is_ordered_by_length_is_not_judged_by_its_front(
    model, tmp_path, monkeypatch, descending
):
    lengths, text = np.random.default_rng(0).lognormal(4.5, 0.8, 12_000).astype(int) + 1, " ".join(sentences(200))
    write(tmp_path / "0.parquet", text=[text[:each] for each in sorted(lengths, reverse=descending)])
    spec = spec_of(config_of(model, tmp_path, seq_len=128, overlong="truncate"))
    exact = survey.take_survey(spec, full=True).counts[0].tokens
    monkeypatch.setattr(survey, "_TEXT_BYTES", 200_000)
    found = survey.take_survey(spec, full=False)
    assert abs(found.counts[0].tokens - exact) <= found.errors[0]["tokens"] < 0.5 * exact


def test_passes_and_shares_are_those_of_the_whole_run(model, tmp_path):
    large = {"path": write(tmp_path / "large.parquet", text=sentences(3000)), "weight": 1}
    small = {"path": write(tmp_path / "small.parquet", text=sentences(30)), "weight": [[0, 0.1], [20_000, 1]]}
    short = packing.inspect(config_of(model, large, small, train={"max_tokens": 5000}))
    assert short["run"]["passes"]["small"] < 1 and not any("repeated" in each for each in short["warnings"])
    assert any("20,000 tokens never apply" in each for each in short["warnings"])
    long = packing.inspect(config_of(model, large, small, train={"max_tokens": 100_000}), html=tmp_path / "a.html")
    passes = (20_000 / 11 + 40_000) / epoch_of(config_of(model, small["path"]))[1].tokens
    assert long["run"]["passes"]["small"] == pytest.approx(passes, rel=0.01)
    assert any(f"'small' is repeated {long['run']['passes']['small']:.1f} times" in each for each in long["warnings"])
    assert "share of the tokens, over the run" in (tmp_path / "a.html").read_text()


def test_it_warns_of_steps_that_draw_on_few_files(model, tmp_path):
    for topic in range(64):
        write(tmp_path / f"{topic}.parquet", text=sentences(200, topic))
    wide, narrow = (packing.inspect(config_of(model, tmp_path, block_bytes=8192, shuffle_groups=e)) for e in (64, 4))
    assert wide["details"]["files_per_step"]["mean"] > 8 and not any("draws on" in each for each in wide["warnings"])
    assert narrow["details"]["files_per_step"]["first_steps"] <= 12 and "data.shuffle_groups" in narrow["warnings"][-1]
