"""Object storage, against moto's S3 server on loopback."""

import itertools
import json
import math
import types

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoModelForCausalLM

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.run_folder import MetricsLog, read_metrics
from packing.core.errors import PackingError
from packing.runtime.embedded import EmbeddedRay
from packing.storage.location import Location
from packing.storage.outages import PROCESS, Outage, patiently
from packing.stream.cursor import Address
from tests.bucket import Fault, serving
from tests.support import config_of, epoch_of, spec_of, steps_of, write
from tests.training.ranks import Run


@pytest.fixture
def bucket():
    """Gives the URI of a name in a new bucket."""
    with serving() as served:
        yield served


@pytest.mark.slow
def test_a_run_reads_caches_packs_and_resumes_on_s3(bucket, model, corpus, tmp_path):
    for file in corpus.iterdir():
        Location.of(bucket(f"corpus/{file.name}")).write(file.read_bytes())
    train, run = (
        {"workers": 2, "max_steps": 3},
        {"dir": bucket("run"), "checkpoint_every": 1, "keep_checkpoints": 1, "max_failures": 0},
    )
    config = config_of(model, bucket("corpus/*.parquet"), cache_dir=bucket("cache"), train=train, run=run)
    local = config_of(model, corpus)
    with EmbeddedRay() as ray:
        ray.start(6)
        packing.train(config)
        result = packing.train(config, "train.max_steps=5", "train.workers=1")
        manifest = packing.pack(config, out=bucket("packed"))
        checked = packing.verify(config, cluster=True)
    assert [line["batch_digest"] for line in result.metrics] == [
        step.info.digest for step in steps_of(spec_of(local), 8)
    ][:5]
    assert manifest["cache"] == {"hits": 300, "misses": 0}
    assert json.loads(Location.of(bucket("packed/_manifest.json")).read()) == manifest
    assert epoch_of(config_of(model, bucket("packed"), shuffle=False))[0].digest() == epoch_of(local)[0].digest()
    assert [each["attention"] for each in checked["workers"]] == ["sdpa"] * 2
    assert checked["all_reduce_bytes_per_s"] > 0 < checked["cpu_all_reduce_bytes_per_s"]

    folder = Location.of(bucket("run"))
    assert folder.children() == [
        "checkpoints",
        "index",
        "metrics.jsonl",
        "model",
        "resolved.yaml",
        "run.json",
        "tensorboard",
    ]
    assert {name.partition("/")[0] for name in (folder / "checkpoints").files() if "/" in name} == {"step-00000005"}
    AutoModelForCausalLM.from_pretrained(packing.export(bucket("run"), out=tmp_path / "out"))


@pytest.fixture
def remote(bucket, model, corpus):
    """A config whose data and run are in the bucket, and its digests."""
    for file in corpus.iterdir():
        Location.of(bucket(f"corpus/{file.name}")).write(file.read_bytes())
    run = {"dir": bucket("run"), "checkpoint_every": 2, "max_failures": 0}
    config = config_of(model, bucket("corpus/*.parquet"), train={"workers": 2, "max_steps": 6}, run=run)
    return config, [step.info.digest for step in steps_of(spec_of(config_of(model, corpus)), 8)][:6]


def outages(seconds):
    begun = "PUT .*resolved.yaml|POST .*resolved.yaml"
    return [Fault(each, seconds, begun) for each in ("/corpus/", "distcp", "(PUT|POST) .*metrics.jsonl")]


@pytest.mark.slow
def test_reading_saving_and_the_metrics_wait_out_an_outage(bucket, remote):
    bucket.faults = outages(9)  # longer than pyarrow's own tries
    run = Run(remote[0], bucket("run"), ranks=2)
    assert run["batch_digest"] == remote[1] and all(each.refused > 1 for each in bucket.faults)
    assert "does not answer, and is waited for" in run.notices and "could not" not in run.notices
    assert [each.fault(slice(None)) for each in checkpoints.saved(run.job.folder)] == [None] * 3


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_run_on_ray_outlasts_a_minutes_outage_of_each_kind(bucket, remote, capsys):
    bucket.faults = [*outages(60), Fault("/run/model/", 15), Fault(r"\.lock", 20, "distcp")]
    result = packing.train(remote[0])
    assert [line["batch_digest"] for line in result.metrics] == remote[1] and result.model_dir
    assert all(each.refused > 1 for each in bucket.faults) and "does not answer" in capsys.readouterr().err


@pytest.mark.slow
def test_a_periodic_save_or_the_metrics_may_fail_and_the_last_save_may_not(bucket, remote):
    refusing = {"seconds": math.inf, "status": "403 Forbidden"}
    bucket.faults = [Fault("(PUT|POST) .*(step-00000002/.*distcp|metrics.jsonl)", **refusing)]
    run = Run(remote[0], bucket("run"), ranks=2)
    assert "Step 2 could not be saved" in run.notices and "metrics.jsonl could not be uploaded" in run.notices
    assert [each.step for each in checkpoints.whole(run.job.folder)] == [6, 4]
    bucket.faults = [Fault("step-00000007/.*distcp", **refusing)]
    with pytest.raises(PackingError, match=r"Step 7 could not be saved .* The checkpoints before it are intact"):
        Run(remote[0], bucket("run"), "train.max_steps=7", ranks=2)


def test_an_outage_that_lasts_is_an_error_and_a_mistyped_address_is_one_at_once(monkeypatch):
    tries, clock = [], itertools.count(1, 10)
    monkeypatch.setattr(
        "packing.storage.outages.time", types.SimpleNamespace(monotonic=clock.__next__, sleep=tries.append)
    )
    monkeypatch.setattr(PROCESS, "in_job", False)

    def failing(words, **headers):
        error = OSError(words)
        error.response = types.SimpleNamespace(headers=headers)
        raise error

    for words in ("AWS Error NETWORK_CONNECTION", "AWS Error ACCESS_DENIED"):
        with pytest.raises(OSError, match=words):
            patiently("s3://never", lambda words=words: failing(words))
    assert not tries
    with pytest.raises(Outage, match="has not answered for 360 s"):
        patiently("hf://datasets", lambda: failing("429 Too Many Requests", **{"Retry-After": "17"}))
    assert set(tries) == {17}


def test_a_large_file_goes_to_object_storage_through_the_disk(bucket, monkeypatch):
    monkeypatch.setattr("packing.storage.location._UPLOAD_BYTES", 1 << 20)
    with (file := Location.of(bucket("large"))).create() as sink:
        for number in range(12):
            sink.write(bytes([number]) * (1 << 20))
        assert sink._rolled and not file.exists()
    assert file.read() == b"".join(bytes([number]) * (1 << 20) for number in range(12))


def test_an_epoch_fetches_little_more_than_the_columns_that_it_needs(model, tmp_path, monkeypatch):
    rng, rows = np.random.default_rng(0), 50_000
    letters = rng.integers(97, 123, (2, rows, 2000), np.uint8)
    columns = {
        name: pa.array(each.view("S2000").ravel()).cast(pa.string())
        for name, each in zip(("text", "other"), letters, strict=True)
    }
    file = write(tmp_path / "a.parquet", options={"compression": "none"}, **columns)  # one row group, 100 MB a column
    fetched = []

    class Counting:
        def __init__(self, location):
            self.file = open(location.path, "rb", buffering=0)  # noqa: SIM115

        def read(self, size):
            fetched.append(len(data := self.file.read(size)))
            return data

        def __getattr__(self, name):
            return getattr(self.file, name)

    monkeypatch.setattr(Location, "open", lambda location: pa.PythonFile(Counting(location), "r"))
    plan = spec_of(config_of(model, file)).plan
    blocks = list(plan.blocks(Address(), 1))
    assert sum(len(chunk.kept) for block in blocks for chunk in block.chunks) == rows
    assert 1 <= sum(fetched) / (rows * 2000) <= 1.5


def test_the_metrics_are_not_uploaded_whole_each_time(bucket, monkeypatch):
    folder, sent, upload = Location.of(bucket("run")), [], Location.upload
    monkeypatch.setattr(Location, "upload", lambda self, file: sent.append(file.seek(0, 2)) or upload(self, file))
    log = MetricsLog(folder, folder, 0, lambda: None, print)
    for step in range(1, 51):
        log.append({"step": step, "loss": 1.0})
        log.secure()
    assert [line["step"] for line in read_metrics(folder)] == list(range(1, 51)) and sum(sent) < 3 * log.size
    log = MetricsLog(folder, folder, 40, lambda: None, print)
    log.append({"step": 41, "loss": 2.0})
    log.secure(whole=True)
    assert list(folder.files()) == ["metrics.jsonl"] and len(list(read_metrics(folder))) == 41
