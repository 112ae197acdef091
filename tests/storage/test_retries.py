"""The retry policy, on a clock that never waits."""

import math
import types

import pytest

from packing.sources.base import Undecodable
from packing.sources.parquet import ParquetFile, open_parquet
from packing.storage.location import Location
from packing.storage.retries import Outage, call_with_retries, report_outages_to, trust_all_stores, without_retries
from tests.bucket import Fault
from tests.support import sentences, write

STORE = "s3://bucket"
UNREACHABLE = "AWS Error NETWORK_CONNECTION"


def failing(message, times=math.inf, **headers):
    """Return a request that raises `times` times, and then answers."""
    failures = []

    def request():
        if len(failures) >= times:
            return "answer"
        error = OSError(message)
        error.response = types.SimpleNamespace(headers=headers)
        failures.append(error)
        raise error

    return request


def parquet_at(location):
    return open_parquet(location, location.name, location.size())


@pytest.mark.parametrize("message", [UNREACHABLE, "AWS Error ACCESS_DENIED"])
def test_a_mistyped_address_or_a_refusal_is_an_error_at_once(clock, message):
    with pytest.raises(OSError, match=message):
        call_with_retries(STORE, failing(message))
    assert clock.pauses == []


@pytest.mark.parametrize("trust", [trust_all_stores, lambda: call_with_retries(STORE, list)], ids=["job", "answered"])
def test_an_unreachable_store_that_is_known_to_exist_is_waited_for(clock, trust):
    trust()
    assert call_with_retries(STORE, failing(UNREACHABLE, times=20)) == "answer"
    assert len(clock.pauses) == 20


def test_an_outage_is_waited_out_for_six_minutes_with_heartbeats_and_a_warning_a_minute(clock):
    warnings = []
    heartbeats = []
    report_outages_to(warnings.append, lambda: heartbeats.append(clock.monotonic()))
    with pytest.raises(Outage, match="s3://bucket has not answered for 360 s: AWS Error SLOW_DOWN"):
        call_with_retries(STORE, failing("AWS Error SLOW_DOWN"))
    assert 360 <= clock.monotonic() < 368
    assert len(heartbeats) == len(clock.pauses) and max(clock.pauses) <= 8
    assert warnings == ["s3://bucket does not answer, and is waited for up to 360 s: AWS Error SLOW_DOWN"] * 6


def test_the_hubs_retry_after_is_honoured(clock):
    with pytest.raises(Outage, match="has not answered for 360 s"):
        call_with_retries("hf://datasets", failing("429 Too Many Requests", **{"Retry-After": "17"}))
    assert set(clock.pauses) == {17}


def test_optional_work_does_not_wait(clock):
    with without_retries(), pytest.raises(OSError, match="SLOW_DOWN") as caught:
        call_with_retries(STORE, failing("AWS Error SLOW_DOWN"))
    assert clock.pauses == [] and not isinstance(caught.value, Outage)


@pytest.mark.parametrize(("error", "tries"), [(OSError("stale handle"), 8), (Undecodable("bad page"), 3)])
def test_a_read_that_fails_in_another_way_gets_a_few_tries(clock, tmp_path, monkeypatch, error, tries):
    file = parquet_at(Location.of(write(tmp_path / "a.parquet", text=["a"])))
    calls = []

    def read(*arguments):
        calls.append(arguments)
        raise error

    monkeypatch.setattr(ParquetFile, "read", read)
    with pytest.raises(type(error)):
        list(file.read_with_retries(0, ["text"]))
    assert len(calls) == tries and clock.monotonic() < 11


@pytest.fixture
def large_file(bucket, tmp_path):
    """A parquet file in the bucket whose one row group takes several requests, and its texts."""
    texts = [text * 20 for text in sentences(3000)]
    options = {"compression": "none", "use_dictionary": False}
    write(tmp_path / "a.parquet", options=options, text=texts)
    location = Location.of(bucket("a.parquet"))
    location.write((tmp_path / "a.parquet").read_bytes())
    return parquet_at(location), texts


def test_after_an_outage_a_read_goes_on_in_the_middle_of_its_file(clock, bucket, large_file):
    file, texts = large_file
    batches = file.read_with_retries(0, ["text"])
    first = next(batches)
    ranges_before = {byte_range for _, byte_range in bucket.requests if byte_range}
    bucket.requests.clear()
    bucket.faults = [Fault("GET", times=30)]  # far more than a failed read gets

    assert [text for rows in [first, *batches] for text in rows.batch["text"].to_pylist()] == texts
    assert len(clock.pauses) == 30
    assert ranges_before and ranges_before.isdisjoint(byte_range for _, byte_range in bucket.requests)


@pytest.mark.parametrize("words", ["AWS Error", "The hub's error"])
def test_an_outage_that_lasts_is_not_waited_for_again_or_taken_for_damage(
    clock, bucket, large_file, monkeypatch, words
):
    file, _ = large_file
    # S3's errors name AWS, which already keeps them from being taken for damage. Those of other stores do not.
    monkeypatch.setattr("packing.storage.retries.brief", lambda error: words)
    batches = file.read_with_retries(0, ["text"])
    next(batches)
    bucket.faults = [Fault("GET", times=math.inf)]
    with pytest.raises(Outage):
        list(batches)
    assert 360 <= clock.monotonic() < 368


def test_a_503_that_outlasts_the_clients_own_tries_is_an_outage(clock, bucket):
    file = Location.of(bucket("a"))
    file.write("content")
    bucket.faults = [Fault("HEAD", times=math.inf, status="503 Service Unavailable")]
    report_outages_to(print, heartbeat=bucket.faults.clear)  # the store is back after our first pause
    assert file.read() == b"content"
    assert len(clock.pauses) == 1
