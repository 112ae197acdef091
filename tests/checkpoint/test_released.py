"""What users stored with a released version. The fixtures were written by that version, and are never made again."""

import hashlib
import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from safetensors import safe_open

import packing
from packing.checkpoint import folders as checkpoints
from packing.storage.location import Location
from packing.tokenization.pretrained import ModelSource
from packing.training.job import History
from tests.support import ROOT, config_of, epoch_of, spec_of, steps_of
from tests.training.ranks import Run, job_of

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = json.loads((FIXTURES / "released/expected.json").read_text())
same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="its row function is known by 3.11's bytecode"
)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "released", tmp_path / "released"))
    monkeypatch.delitem(sys.modules, "rows", raising=False)
    return tmp_path / "released"


def test_version_1_of_each_format_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    digests = json.loads((tmp_path / "v1/digests.json").read_text())
    counts = epoch_of("config.yaml")[1]  # before the run, which would fill the cache itself
    assert (counts.cache_hits, counts.cache_misses) == (counts.rows, 0) and counts.rows
    assert epoch_of(packing.load_config("config.yaml", ["data.cache_dir=empty"]))[1].cache_misses == counts.rows

    run = Run("config.yaml", tmp_path / "v1/run")
    assert "Resuming after step 3" in run.notices and run["batch_digest"] == digests
    packed = spec_of(config_of("model", "packed", shuffle=False, seq_len=32))
    assert [step.info.digest for step in steps_of(packed, 2)][: len(digests)] == digests


@pytest.mark.parametrize(
    "name",
    [
        "mixture",
        "branch",
        "lora_dense",
        "lora_moe",
        "vision",
        "vision_llama4",
        pytest.param("row_function", marks=same_bytecode),
    ],
)
def test_a_stopped_run_ends_as_it_would_have_and_exports_the_same_tensors(stored, name):
    expected, run = EXPECTED[name], Run(f"{name}.yaml", stored / name)
    assert f"Resuming after step {expected['stopped_after']}," in run.notices
    assert run["batch_digest"] == expected["batch_digest"]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert run[key] == pytest.approx(expected.get(key, []), rel=1e-5)

    for kind in ("model", "adapter") if "adapter_tensors" in expected else ("model",):
        packing.export(run.folder, out=stored / f"exported-{kind}", adapter=kind == "adapter")
        (file,) = (stored / f"exported-{kind}").glob("*.safetensors")
        assert sorted(safe_open(file, "pt").keys()) == expected[f"{kind}_tensors"]


@pytest.mark.parametrize("name", ["mixture", "branch", "lora_dense"])
def test_a_record_is_written_as_it_was(stored, name):
    checkpoint = checkpoints.newest(Location.of(name))
    saved = checkpoint.record
    record = job_of(f"{name}.yaml").record(checkpoint.cursor, History.from_json(saved["history"]), [], None)
    record = json.loads(json.dumps(record))
    assert not record["stream"].pop("readers")["kept_plan"]
    for key in ("cursor", "history", "positions", "origin", "stream", "schedule"):
        assert record[key] == saved[key]
    assert ModelSource.from_json(saved["model"]["source"]).to_json() == saved["model"]["source"]


def test_stream_version_1_reproduces_a_run_from_its_start(stored):
    run = Run("mixture.yaml", stored / "again", "data.stream_version=1")
    assert run["batch_digest"] == EXPECTED["mixture"]["batch_digest"]
    assert run["loss"] == pytest.approx(EXPECTED["mixture"]["loss"], rel=1e-5)


def test_a_branch_keeps_its_parents_version(stored):
    branch = ("run.dir=twig", "run.branch_from=mixture", "train.packs_per_step=5")
    assert job_of("mixture.yaml", *branch).spec.config.version == 1
    with pytest.raises(packing.PackingError, match=r"cannot change data\.stream_version"):
        job_of("mixture.yaml", *branch, "data.stream_version=2")
    with pytest.raises(packing.PackingError, match=r"max_epochs needs data\.stream_version=2"):
        job_of("mixture.yaml", *branch, "data.sources.0.max_epochs=2")


@same_bytecode
def test_a_changed_row_function_is_still_refused(stored):
    (stored / "rows.py").write_text((stored / "rows.py").read_text() + "\nclean.__defaults__ = (99,)\n")
    with pytest.raises(packing.PackingError, match="row function"):
        job_of("row_function.yaml")


@same_bytecode
@pytest.mark.parametrize("version", [1, 2])
def test_every_entry_of_the_cache_hits(stored, version):
    batches = packing.Batches("cached.yaml", f"data.stream_version={version}")
    assert ([step.digest for step in batches] == EXPECTED["cache"]["batch_digest"]) == (version == 1)
    counts = batches.state_dict()["cursor"]["counts"]
    assert [sum(each[f"cache_{key}"] for each in counts) for key in ("hits", "misses")] == [
        EXPECTED["cache"]["hits"],
        0,
    ]


def test_a_state_of_batches_goes_on(stored):
    batches, state = packing.Batches("mixture.yaml"), json.loads((stored / "batches_state.json").read_text())
    batches.load_state_dict(state)
    again = json.loads(json.dumps(batches.state_dict()))
    assert again["stream"].pop("readers") and again == state
    assert [step.digest for step in batches] == EXPECTED["batches_state"]["batch_digest"]


@pytest.mark.slow
def test_an_unfinished_pack_is_finished_with_the_same_contents(stored, capsys):
    expected = EXPECTED["unfinished"]
    assert packing.pack("pack.yaml", out="unfinished") == expected["manifest"]
    assert "Resuming after" in capsys.readouterr().err
    assert sorted(file.name for file in (stored / "unfinished").iterdir()) == sorted(expected["files"])
    for name, digest in expected["sha256"].items():
        table = pq.read_table(stored / "unfinished" / name).to_pydict()
        assert table.pop("position_ids") == [[i for n in pack for i in range(n)] for pack in table["seq_lengths"]]
        content = json.dumps(table, sort_keys=True)
        assert hashlib.sha256(content.encode()).hexdigest() == digest
