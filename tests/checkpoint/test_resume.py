import json
import os
import resource
import shutil
import signal
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from packing.checkpoint import folders as checkpoints
from packing.core.errors import PackingError
from packing.exporting import model_folder as export
from packing.storage.location import Location
from packing.stream.cursor import Cursor
from packing.training.worker import saver
from tests.model.tiny import tiny_model
from tests.support import config_of, sentences, write
from tests.training.ranks import Run, assert_identical, job_of, weights_of

STREAM = ("step", "epoch", "batch_digest", "consumed_tokens", "source_tokens", "lr")


@pytest.fixture(scope="module")
def config(model, corpus):
    train = {"packs_per_step": 5, "max_steps": 20, "lr": 3e-3}
    return config_of(model, corpus / "0.parquet", block_bytes=900, train=train, run={"checkpoint_every": 4})


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("unbroken"), "run.export_every=epoch", ranks=2)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def assert_same_stream(run, other):
    assert [run[key] for key in STREAM] == [other[key] for key in STREAM]


def test_the_last_checkpoints_and_every_snapshot_are_kept(unbroken):
    assert unbroken.kept() == ["step-00000014", "step-00000016", "step-00000020"]
    assert unbroken["epoch"][13:15] == [1, 2]
    assert len(list((unbroken.folder / "checkpoints/step-00000020").glob("*.distcp"))) == 2
    AutoModelForCausalLM.from_pretrained(unbroken.folder / "snapshots/epoch-0001")


@pytest.mark.slow
def test_another_number_of_workers_gives_the_same_steps(config, unbroken, tmp_path):
    assert Run(config, tmp_path, ranks=2, stop_at=7).kept() == ["step-00000004", "step-00000007"]
    Run(config, tmp_path, ranks=1, stop_at=15)
    run = Run(config, tmp_path, ranks=3)
    assert_same_stream(run, unbroken)
    assert run["loss"] == pytest.approx(unbroken["loss"], abs=1e-4)


def test_the_same_workers_give_the_same_bits_with_dropout(config, model, unbroken, tmp_path):
    tiny_model("gpt2", vocab_size=320, attn_pdrop=0.2, resid_pdrop=0.2).save_pretrained(tmp_path / "model")
    settings = (f"model.name={tmp_path / 'model'}", f"model.tokenizer={model}", "train.max_steps=8")
    whole = Run(config, tmp_path / "whole", *settings, ranks=2)
    Run(config, tmp_path / "parts", *settings, ranks=2, stop_at=3)
    assert Run(config, tmp_path / "parts", *settings, ranks=2)["loss"] == whole["loss"]
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip(folder / "__1_0.distcp"),
        lambda folder: os.truncate(folder / "__0_0.distcp", 100),
        lambda folder: flip(folder / "checkpoint.json"),
        lambda folder: (folder / "checkpoint.json").unlink(),
    ],
    ids=["a flipped bit", "cut off", "a bad record", "no record"],
)
def test_a_damaged_checkpoint_is_skipped_and_kept(config, unbroken, copy, damage):
    damage(copy / "checkpoints/step-00000020")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "lo')
    run = Run(config, copy, "run.keep_checkpoints=1", ranks=2)
    assert "step-00000020 is damaged" in run.notices and "Resuming after step 16" in run.notices
    assert run.kept() == ["step-00000020", "step-00000020-2"]
    assert_same_stream(run, unbroken)
    assert_identical(copy, unbroken.folder)


def test_a_full_disk_is_a_clear_error_and_spares_the_last_checkpoint(config, unbroken, copy):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        delete = saver.delete_if_uncommitted
        saver.delete_if_uncommitted = lambda checkpoint: (time.sleep(0.5), delete(checkpoint))  # a slow one, too

    with pytest.raises(PackingError, match=r"Cannot write to .*step-00000024: File too large. The checkpoints before"):
        Run(config, copy, "train.max_steps=24", ranks=2, before=small_disk)
    assert_identical(copy, unbroken.folder)
    assert not (copy / "checkpoints/step-00000024").exists()


def test_a_higher_limit_keeps_the_warm_up_and_says_how_the_rate_changes(config, copy, capsys):
    job = job_of(config, f"run.dir={copy}", "train.max_steps=200")
    assert (job.schedule.warmup, job.schedule.steps) == (1, 200)
    assert f"step 21 changes from 0.000318 to {job.schedule.rate(Cursor(step=20)):.3g}" in capsys.readouterr().err


def test_a_finished_run_says_so_without_starting_ray(config, copy, capsys, monkeypatch):
    monkeypatch.setattr("ray.init", None)
    assert packing.train(config, f"run.dir={copy}").steps == 20
    assert "already finished" in capsys.readouterr().err
    AutoModelForCausalLM.from_pretrained(copy / "model")


def test_a_folder_with_someone_elses_model_is_refused(config, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(PackingError, match="not a run's"):
        packing.train(config, f"run.dir={tmp_path}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seed=1", "data.seed was 0 and is now 1.*set model.name="),
        ("data.seq_len=32", r"data.seq_len.*set run.branch_from=\S+$"),
        ("train.packs_per_step=2", "train.packs_per_step"),
        ("model.add_tokens=[zzz]", "the tokenizer differs.*set model.name="),
        ("data.sources.0.transform=builtins:dict", "row function"),
        ("data.sources.0.path={corpus}", "the file 1.parquet is new"),
        ("data.sources.0.path={tmp}/0.parquet", "the file 0.parquet has changed.*another `name`"),
    ],
)
def test_a_changed_stream_is_refused_and_named(config, corpus, unbroken, tmp_path, override, message):
    write(tmp_path / "0.parquet", text=sentences(100))
    with pytest.raises(PackingError, match=f"cannot resume.*{message}"):
        job_of(config, f"run.dir={unbroken.folder}", override.format(corpus=corpus, tmp=tmp_path))


def test_the_same_files_elsewhere_are_the_same_data(config, corpus, unbroken, copy, tmp_path):
    (tmp_path / "moved").mkdir()
    shutil.copyfile(corpus / "0.parquet", tmp_path / "moved/0.parquet")
    shutil.rmtree(copy / "checkpoints/step-00000020")
    assert_same_stream(Run(config, copy, f"data.sources.0.path={tmp_path / 'moved'}", "data.bad_rows=skip"), unbroken)


def test_a_branch_with_a_model_of_another_shape_is_refused(config, model, copy, tmp_path):
    tiny_model("llama", vocab_size=320, num_hidden_layers=1).save_pretrained(tmp_path / "model")
    settings = (f"model.name={tmp_path / 'model'}", f"model.tokenizer={model}", "train.max_steps=21")
    with pytest.raises(PackingError, match="of another model"):
        Run(config, tmp_path / "branch", f"run.branch_from={copy}", *settings)


def test_a_branch_keeps_the_optimizer_and_may_skip_steps(config, unbroken, tmp_path):
    parent = f"run.branch_from={unbroken.folder / 'checkpoints/step-00000014'}"
    Run(config, tmp_path / "same", parent, ranks=2)
    assert_identical(tmp_path / "same", unbroken.folder)
    skipped = Run(config, tmp_path / "skipped", parent, "run.skip_steps=3", "train.max_steps=17")
    assert skipped["batch_digest"] == unbroken["batch_digest"][:14] + unbroken["batch_digest"][17:]
    assert skipped["consumed_tokens"][-1] == sum(skipped["tokens"])


def test_a_branch_with_a_new_source_resumes_like_any_run(config, corpus, unbroken, tmp_path):
    sources = [{"path": str(corpus / f"{i}.parquet"), "weight": 1} for i in (1, 0)]
    settings = (f"run.branch_from={unbroken.folder}", f"data.sources={json.dumps(sources)}", "train.max_steps=30")
    whole = Run(config, tmp_path / "whole", *settings)
    Run(config, tmp_path / "parts", *settings, stop_at=23)
    assert_same_stream(Run(config, tmp_path / "parts", *settings), whole)
    assert whole["step"] == list(range(1, 31)) and whole["source_tokens"][-1]["1"] > 0
    assert whole["consumed_tokens"][-1] == sum(whole["tokens"])


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_export_gives_the_trained_weights_under_their_published_names(config, model, tmp_path, kind, monkeypatch):
    from safetensors import safe_open

    monkeypatch.setattr(export, "_SHARD_BYTES", 20_000)
    tiny_model(kind, vocab_size=320).save_pretrained(tmp_path / "model")
    Run(config, tmp_path / "run", f"model.name={tmp_path / 'model'}", f"model.tokenizer={model}", "train.max_steps=1")
    out = packing.export(tmp_path / "run", out=tmp_path / "out", dtype="bfloat16")
    loaded = AutoModelForCausalLM.from_pretrained(out)
    trained = weights_of(tmp_path / "run")
    assert all(torch.equal(weight, trained[f"model/{name}"].bfloat16()) for name, weight in loaded.named_parameters())
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert (
        set(index) == set(safe_open(tmp_path / "model/model.safetensors", "pt").keys()) and len(set(index.values())) > 2
    )
    assert AutoTokenizer.from_pretrained(out).eos_token == "</s>"
    with pytest.raises(PackingError, match="not empty"):
        packing.export(tmp_path / "run", out=out)


def test_a_newer_format_is_refused_not_skipped(copy):
    record = copy / "checkpoints/step-00000020/checkpoint.json"
    record.write_text(record.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(PackingError, match="newer packing"):
        checkpoints.newest(Location.of(copy))
