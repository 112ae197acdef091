"""`packing inspect` counts what `pack` and `train` will get, and warns of what they will lose."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import packing
from packing.core.errors import PackingError
from packing.reports import survey
from packing.stream.remarks import announce
from tests.formats.chats import chat_config, exchange, jsonl
from tests.reports.command import run_inspect
from tests.support import config_of, documents_of, epoch_of, sentences, write
from tests.training.ranks import job_of


@pytest.mark.usefixtures("cluster")
def test_a_small_corpus_gives_packs_own_manifest(model, corpus, tmp_path, monkeypatch):
    small = {"path": write(tmp_path / "a.parquet", text=[None, *sentences(20)]), "weight": 1}
    config = config_of(
        model, {"path": str(corpus), "weight": 3}, small, block_bytes=2000, overlong="truncate", bad_rows="skip"
    )
    manifest = packing.pack(config, out=tmp_path / "out")
    from_command = json.loads(run_inspect(tmp_path, config, "--json"))
    monkeypatch.setattr(survey, "_TEXT_BYTES", 1000)
    for inspection in (from_command, packing.inspect(config, full=True)):
        assert not inspection["estimated"]
        assert {key: inspection[key] for key in manifest} == manifest
    assert "packs" in manifest._repr_html_()


def test_it_marks_targets_and_warns_with_the_key_to_change(model, corpus, tmp_path):
    chats = jsonl(tmp_path / "chats.jsonl", [{"messages": exchange("the cat", "a dog " * n)} for n in (1, 2, 50, 50)])
    config = chat_config(model, {"path": chats, "weight": 1}, "phi3", seq_len=40)
    config["data"]["sources"].append({"path": str(corpus), "weight": 1})
    text = run_inspect(tmp_path, config)
    assert "<|assistant|>\n⟦a dog " in text and "<|end|>⟧" in text and "messages" in text
    assert "rows of 'chats' are cut off" in text and "Raise data.seq_len" in text and "'chats' is repeated" in text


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
    backwards = datasets.Dataset.from_dict({"text": [text[::-1] for text in texts]})
    assert documents_of(config_of(model, {"path": backwards})) != expected
    backwards.set_transform(lambda columns: {"text": [text[::-1] for text in columns["text"]]})
    assert documents_of(config_of(model, {"path": backwards})) == expected
    with pytest.raises(PackingError, match=r"data\.sources\.0 cannot be written"):
        packing.inspect({"model": {"name": str(model)}, "data": {"sources": pd.DataFrame({"text": ["a", 1]})}})


def test_it_covers_evaluation_and_names_a_file_that_is_trained_on_too(model, corpus, tmp_path, capsys):
    clean = write(tmp_path / "clean.parquet", text=sentences(7), note=["a"] * 7)
    config = config_of(model, corpus, eval=[{"path": str(corpus), "name": "same"}, clean], holdout=0.1)
    inspection = packing.inspect(config)
    rows = {name: counts["rows"] for name, counts in inspection["eval"]["sources"].items()}
    assert rows == {"same": 300, "clean": 7, "corpus": 300 - inspection["rows"]}
    (warning,) = [text for text in inspection["warnings"] if "1.parquet" in text]
    assert "1.parquet is in data.eval, and is also trained on" in warning
    assert all(words in run_inspect(tmp_path, config) for words in ("for evaluation", "Ignored in 'clean': note."))
    job = job_of(config, f"run.dir={tmp_path / 'run'}")
    announce(job.spec, job.evaluation)
    assert capsys.readouterr().err.count(warning) == 1


def test_passes_and_shares_are_those_of_the_whole_run(model, tmp_path):
    large = {"path": write(tmp_path / "large.parquet", text=sentences(3000)), "weight": 1}
    small = {"path": write(tmp_path / "small.parquet", text=sentences(30)), "weight": [[0, 0.1], [20_000, 1]]}
    short = packing.inspect(config_of(model, large, small, train={"max_tokens": 5000}))
    assert short["run"]["passes"]["small"] < 1 and not any("repeated" in warning for warning in short["warnings"])
    assert any("20,000 tokens never apply" in warning for warning in short["warnings"])
    long = packing.inspect(config_of(model, large, small, train={"max_tokens": 100_000}), html=tmp_path / "a.html")
    passes = (20_000 / 11 + 40_000) / epoch_of(config_of(model, small["path"]))[1].tokens
    assert long["run"]["passes"]["small"] == pytest.approx(passes, rel=0.01)
    assert any(
        f"'small' is repeated {long['run']['passes']['small']:.1f} times" in warning for warning in long["warnings"]
    )
    assert "share of the tokens, over the run" in (tmp_path / "a.html").read_text()


def test_it_warns_of_steps_that_draw_on_few_files(model, tmp_path):
    for topic in range(64):
        write(tmp_path / f"{topic}.parquet", text=sentences(200, topic))
    wide = packing.inspect(config_of(model, tmp_path, block_bytes=8192, shuffle_groups=64))
    narrow = packing.inspect(config_of(model, tmp_path, block_bytes=8192, shuffle_groups=4))
    assert wide["details"]["files_per_step"]["mean"] > 8 and not any(
        "draws on" in warning for warning in wide["warnings"]
    )
    assert narrow["details"]["files_per_step"]["first_steps"] <= 12 and "data.shuffle_groups" in narrow["warnings"][-1]
