"""Outages of GCS, Azure and the hub as their real clients report them, and of the look-up of an S3 bucket's region."""

import json
import shutil
import socket
import time
import types

import huggingface_hub.hf_api
import pyarrow as pa
import pytest
from pyarrow import fs as arrow_fs

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.model.weights.load import load_model
from packing.sources.arrow import open_arrow
from packing.sources.base import Undecodable
from packing.sources.listing import list_files
from packing.sources.parquet import open_parquet
from packing.storage import location as storage
from packing.storage.location import Location
from packing.storage.retries import Outage, is_outage, report_outages_to, trust_all_stores, without_retries
from packing.tokenization.pretrained import load_pretrained
from tests.model.tiny import tiny_model
from tests.storage.mock_store import serving
from tests.support import config_of, sentences, write

TEXTS = sentences(3000)
TEMPLATE = "{{ messages[0].content }}"
KINDS = ["gcs", "azure", "hub"]
DOWNLOADS = {"gcs": "alt=media", "azure": "/container/", "hub": "/resolve/"}  # what their requests for bytes match


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """Data files, and a model whose weights are in several files."""
    folder = tmp_path_factory.mktemp("served")
    write(folder / "a.parquet", options={"compression": "none", "write_page_checksum": True}, text=TEXTS)
    damaged = bytearray((folder / "a.parquet").read_bytes())
    damaged[1000] ^= 1
    (folder / "damaged.parquet").write_bytes(damaged)
    table = pa.table({"text": TEXTS})
    with pa.ipc.new_stream(folder / "z.arrow", table.schema) as stream:
        stream.write_table(table)
    tiny_model("llama", vocab_size=320).save_pretrained(folder, max_shard_size="60KB")
    for file in model.glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as store:
        yield store


def use_hub_at(endpoint, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    file_url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", file_url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)  # it was made at import


@pytest.fixture
def store(served, clock, tmp_path, monkeypatch):
    """The mock, as this process's hub too, with an empty cache. It recovers after the policy's first pause."""
    use_hub_at(served.endpoint, monkeypatch)
    constants = {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    no_sleep = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    for module in ("utils._http", "file_download"):  # the client's own few tries
        monkeypatch.setattr(f"huggingface_hub.{module}.time", no_sleep)
    storage._connect.cache_clear()
    served.recover()
    report_outages_to(print, heartbeat=served.recover)
    yield served
    storage._connect.cache_clear()


def open_file(store, kind, name):
    location = Location.of(store.uri(kind, name))
    with location.open() as file:
        size = file.size()
    return (open_arrow if name.endswith(".arrow") else open_parquet)(location, name, size)


def fail_in_a_read(store, kind, how, monkeypatch):
    """Return a parquet file that is already open when the store begins to fail."""
    file = open_file(store, kind, "a.parquet")
    monkeypatch.setattr(Location, "size", lambda _: file.size)
    assert file.metadata
    open_location = Location.open

    def open_and_fail(location):
        store.recover()
        handle = open_location(location)
        store.fail(DOWNLOADS[kind], how)
        return handle

    monkeypatch.setattr(Location, "open", open_and_fail)
    return file


def texts_of(file):
    return [text for rows in file.read(0, ["text"]) for text in rows.batch["text"].to_pylist()]


# Azure's client takes 6 s of real time to give up on a connection, so those failures are in the next test.
@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, status) for kind in KINDS for status in (429, 503)] + [("gcs", "drop"), ("hub", "drop"), ("hub", "cut")],
)
def test_an_outage_in_the_middle_of_a_read_is_waited_for(store, clock, monkeypatch, kind, how):
    assert texts_of(fail_in_a_read(store, kind, how, monkeypatch)) == TEXTS
    assert len(clock.pauses) == 1


@pytest.mark.parametrize(
    "words",
    [
        "Azure Error: [] Error while sending request. Failure when receiving data from the peer",
        "Azure Error: [] Fail to get a new connection for: http://127.0.0.1:1. Could not connect to server",
        "google::cloud::Status(UNAVAILABLE: PerformWork() - CURL error [7]=Could not connect to server",
    ],
)
def test_a_lost_connection_is_an_outage_unless_the_address_may_be_mistyped(clock, words):
    assert not is_outage(OSError(words), "store")
    trust_all_stores()
    assert is_outage(OSError(words), "store")


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_as_a_file_is_opened_is_waited_for(store, clock, kind):
    store.fail(DOWNLOADS[kind], 503)
    assert sum(open_file(store, kind, "z.arrow").groups) == len(TEXTS)
    assert len(clock.pauses) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_is_not_taken_for_damage_or_waited_for(store, clock, monkeypatch, kind):
    with pytest.raises(OSError, match="403"):
        texts_of(fail_in_a_read(store, kind, 403, monkeypatch))
    assert clock.pauses == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_or_damaged_file_is_reported_at_once(store, clock, monkeypatch, kind):
    with pytest.raises(FileNotFoundError):
        open_file(store, kind, "missing.parquet")
    file = open_file(store, kind, "damaged.parquet")
    monkeypatch.setattr(Location, "size", lambda _: file.size)
    with pytest.raises(Undecodable, match="is damaged in row group 0"):
        texts_of(file)
    assert clock.pauses == []


def hub_files(path):
    return list(list_files(load_config(config_of("model", path)).data.sources[0]).files)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("pattern", ["corpus$", "/revision/", "/tree/", "start=4"])
def test_a_busy_hub_hides_neither_a_dataset_nor_any_of_its_files(store, clock, pattern, status):
    store.fail(pattern, status)
    assert hub_files("hf://datasets/org/corpus/*.parquet") == ["a.parquet", "damaged.parquet"]
    assert Location.of(store.uri("hub", "z.arrow")).is_file()  # it is on the listing's last page
    assert len(clock.pauses) == 1


def test_a_worker_that_starts_while_the_hub_is_busy_finds_its_file(store, clock, folder):
    store.fail("/revision/", 429)
    assert Location.of(store.uri("hub", "z.arrow")).read() == (folder / "z.arrow").read_bytes()
    assert len(clock.pauses) == 1


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        ("/config.json", 429),
        ("tokenizer_config.json", 503),
        ("chat_template.jinja", 503),
        ("/tree/", "drop"),
        ("/tree/", 503),
        ("index.json", "drop"),
        ("model-00002", 503),
    ],
)
def test_an_outage_of_the_hub_hides_none_of_a_models_files(store, clock, pattern, how):
    store.fail(pattern, how)
    pretrained = load_pretrained(load_config(config_of("org/model", "data")))
    pretrained.source.download_weights()
    assert len(clock.pauses) == 1

    store.fail("", 503)  # the cache has it all now
    source = pretrained.source
    model = load_model(source.name, source.load_config(), "auto", **source.options)
    assert model.config.vocab_size == 320
    assert (pretrained.tokenizer.chat_template, pretrained.tokenizer.eos_token) == (TEMPLATE, "</s>")
    assert len(clock.pauses) == 1


def test_a_hub_that_stays_busy_is_named_as_the_cause(store, clock, monkeypatch):
    monkeypatch.setattr("packing.storage.retries.OUTAGE_LIMIT_S", 0.01)
    report_outages_to(print, heartbeat=lambda: None)
    store.fail("", 503)
    with pytest.raises(Outage, match="503"):
        hub_files("hf://datasets/org/corpus")
    with pytest.raises(Outage, match="503"):
        load_pretrained(load_config(config_of("org/model", "data")))


def test_what_the_hub_does_not_have_is_reported_at_once(store, clock):
    with pytest.raises(PackingError, match="Cannot find hf://datasets/org/gone"):
        hub_files("hf://datasets/org/gone")
    with pytest.raises(PackingError, match=r"cannot load org/gone\. There is no such folder"):
        load_pretrained(load_config(config_of("org/gone", "data")))
    assert clock.pauses == []


def test_a_node_with_no_way_to_the_hub_uses_its_cache_without_waiting(store, clock, folder, tmp_path, monkeypatch):
    cached = tmp_path / "hub/models--org--model"
    commit = "b" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    trust_all_stores()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        use_hub_at(f"http://127.0.0.1:{refusing.getsockname()[1]}", monkeypatch)
        pretrained = load_pretrained(load_config(config_of("org/model", "data")), commit)
    assert pretrained.tokenizer.eos_token == json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    assert clock.pauses == []


@pytest.fixture
def region_errors(clock, tmp_path, monkeypatch):
    """A list of errors for pyarrow to raise in turn. It asks only Amazon's own host for a region, never a mock."""
    errors = []

    def from_uri(_):
        if errors:
            raise OSError(errors.pop())
        return arrow_fs.LocalFileSystem(), str(tmp_path)

    stand_in = types.SimpleNamespace(**vars(arrow_fs) | {"FileSystem": types.SimpleNamespace(from_uri=from_uri)})
    monkeypatch.setattr(storage, "arrow_fs", stand_in)
    storage._connect.cache_clear()
    yield errors
    storage._connect.cache_clear()


@pytest.mark.parametrize("error", ["NETWORK_CONNECTION", "SERVICE_UNAVAILABLE", "UNKNOWN (HTTP status 503)"])
def test_a_worker_waits_for_its_buckets_region(clock, region_errors, error):
    trust_all_stores()
    region_errors += [f"When resolving region for bucket 'b': AWS Error {error} during HeadBucket operation"] * 21
    with without_retries(), pytest.raises(OSError, match="resolving region"):  # which optional work may ignore
        Location.of("s3://b/file").exists()
    assert not Location.of("s3://b/file").exists()
    assert len(clock.pauses) == 20


def test_a_bucket_that_does_not_exist_is_reported_at_once(clock, region_errors):
    trust_all_stores()
    region_errors.append("Bucket 'b' not found")
    with pytest.raises(PackingError, match="Cannot open s3://b: Bucket 'b' not found"):
        Location.of("s3://b/file").exists()
    assert clock.pauses == []
