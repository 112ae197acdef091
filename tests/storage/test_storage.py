"""Object storage, against moto's S3 server on loopback."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoModelForCausalLM

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.metrics_log import MetricsLog, read_metrics
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.stream.cursor import Address
from tests.bucket import Fault
from tests.storage.clock import use_instant_clock
from tests.support import config_of, epoch_of, spec_of, steps_of, write
from tests.training.ranks import Run


@pytest.fixture(scope="module")
def digests(model, corpus):
    """Those of the first six steps, when the corpus is read from a disk."""
    return [step.info.digest for step in steps_of(spec_of(config_of(model, corpus)), 8)][:6]


@pytest.fixture
def remote(bucket, model, corpus):
    """A config whose data and run are in the bucket."""
    for file in corpus.iterdir():
        Location.of(bucket(f"corpus/{file.name}")).write(file.read_bytes())
    run = {"dir": bucket("run"), "checkpoint_every": 2, "max_failures": 0}
    return config_of(model, bucket("corpus/*.parquet"), train={"workers": 2, "max_steps": 6}, run=run)


def outages(times):
    """One each for reading, saving and the metrics, once the run has begun."""
    begun = "(PUT|POST) .*resolved.yaml"
    return [Fault(pattern, times, after=begun) for pattern in ("/corpus/", "distcp", "(PUT|POST) .*metrics.jsonl")]


def test_a_run_on_ray_outlasts_outages_and_caches_resumes_and_packs_on_s3(
    cluster, bucket, remote, digests, model, corpus, tmp_path, capsys
):
    remote["data"]["cache_dir"] = bucket("cache")
    remote["run"] |= {"checkpoint_every": 1, "keep_checkpoints": 1}
    # Ray's workers have the real clock, so these outages are short. Their length is tested without Ray.
    bucket.faults = [*outages(times=4), Fault("/run/model/", 4, after="distcp"), Fault(r"\.lock", 4, after="distcp")]
    first = packing.train(remote, "train.max_steps=3")
    assert [line["batch_digest"] for line in first.metrics] == digests[:3] and first.model_dir
    assert [fault.refused for fault in bucket.faults] == [4] * 5
    assert "does not answer" in capsys.readouterr().err

    resumed = packing.train(remote, "train.max_steps=5", "train.workers=1")
    assert [line["batch_digest"] for line in resumed.metrics] == digests[:5]
    folder = Location.of(bucket("run"))
    expected = ["checkpoints", "index", "metrics.jsonl", "model", "resolved.yaml", "run.json", "tensorboard"]
    assert folder.children() == expected
    assert {name.partition("/")[0] for name in (folder / "checkpoints").files() if "/" in name} == {"step-00000005"}
    AutoModelForCausalLM.from_pretrained(packing.export(bucket("run"), out=tmp_path / "out"))

    manifest = packing.pack(remote, out=bucket("packed"))
    assert manifest["cache"] == {"hits": 300, "misses": 0}
    assert json.loads(Location.of(bucket("packed/_manifest.json")).read()) == manifest
    packed, _ = epoch_of(config_of(model, bucket("packed"), shuffle=False))
    local, _ = epoch_of(config_of(model, corpus))
    assert packed.digest() == local.digest()

    checked = packing.verify(remote, cluster=True)
    assert [worker["attention"] for worker in checked["workers"]] == ["sdpa"] * 2
    assert checked["all_reduce_bytes_per_s"] > 0 and checked["cpu_all_reduce_bytes_per_s"] > 0


def test_reading_saving_and_the_metrics_wait_out_an_outage_of_minutes(bucket, remote, digests):
    bucket.faults = outages(times=40)
    run = Run(remote, bucket("run"), ranks=2, before=use_instant_clock)
    assert run["batch_digest"] == digests
    assert [fault.refused for fault in bucket.faults] == [40] * 3
    assert "does not answer, and is waited for" in run.notices and "could not" not in run.notices
    assert [checkpoint.fault(slice(None)) for checkpoint in checkpoints.saved(run.job.folder)] == [None] * 3


def test_a_periodic_save_or_the_metrics_may_fail_and_the_last_save_may_not(bucket, remote):
    forbidden = {"times": math.inf, "status": "403 Forbidden"}
    bucket.faults = [Fault("(PUT|POST) .*(step-00000002/.*distcp|metrics.jsonl)", **forbidden)]
    run = Run(remote, bucket("run"), ranks=2)
    assert "Step 2 could not be saved" in run.notices and "metrics.jsonl could not be uploaded" in run.notices
    assert [checkpoint.step for checkpoint in checkpoints.whole(run.job.folder)] == [6, 4]

    bucket.faults = [Fault("step-00000007/.*distcp", **forbidden)]
    with pytest.raises(PackingError, match=r"Step 7 could not be saved .* The checkpoints before it are intact"):
        Run(remote, bucket("run"), "train.max_steps=7", ranks=2)


def test_a_large_file_goes_to_object_storage_through_the_disk(bucket, monkeypatch):
    monkeypatch.setattr("packing.storage.location._UPLOAD_BYTES", 1 << 20)
    pieces = [bytes([number]) * (1 << 20) for number in range(12)]
    file = Location.of(bucket("large"))
    with file.create() as sink:
        for piece in pieces:
            sink.write(piece)
        assert sink._rolled and not file.exists()
    assert file.read() == b"".join(pieces)


def test_an_epoch_fetches_little_more_than_the_columns_that_it_needs(model, tmp_path, monkeypatch):
    rows = 50_000
    letters = np.random.default_rng(0).integers(97, 123, (2, rows, 2000), np.uint8)
    text, other = (pa.array(column.view("S2000").ravel()).cast(pa.string()) for column in letters)
    # One row group, with 100 MB in each column.
    file = write(tmp_path / "a.parquet", options={"compression": "none"}, text=text, other=other)
    fetched = []

    class CountingFile:
        def __init__(self, location):
            self.file = open(location.path, "rb", buffering=0)  # noqa: SIM115

        def read(self, size):
            data = self.file.read(size)
            fetched.append(len(data))
            return data

        def __getattr__(self, name):
            return getattr(self.file, name)

    monkeypatch.setattr(Location, "open", lambda location: pa.PythonFile(CountingFile(location), "r"))
    blocks = spec_of(config_of(model, file)).mixture.blocks(Address(), 1)
    assert sum(len(chunk.kept) for block in blocks for chunk in block.chunks) == rows
    assert 1 <= sum(fetched) / (rows * 2000) <= 1.5


def test_the_metrics_are_not_uploaded_whole_each_time(bucket, monkeypatch):
    folder = Location.of(bucket("run"))
    uploaded_sizes = []
    upload = Location.upload

    def counting_upload(location, file):
        uploaded_sizes.append(file.seek(0, 2))
        upload(location, file)

    monkeypatch.setattr(Location, "upload", counting_upload)
    log = MetricsLog(folder, folder, 0, lambda: None, print)
    for step in range(1, 51):
        log.append({"step": step, "loss": 1.0})
        log.secure()
    assert [line["step"] for line in read_metrics(folder)] == list(range(1, 51))
    assert log.size <= sum(uploaded_sizes) < 3 * log.size

    log = MetricsLog(folder, folder, 40, lambda: None, print)
    log.append({"step": 41, "loss": 2.0})
    log.secure(whole=True)
    assert list(folder.files()) == ["metrics.jsonl"] and len(list(read_metrics(folder))) == 41
