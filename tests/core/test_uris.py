"""A password or a signature in a URI is shown and stored nowhere."""

import pytest

import packing
from packing.core.errors import PackingError, whole_traceback
from packing.core.uris import without_secrets
from packing.storage.location import Location
from tests.support import config_of

SECRET = [
    ("s3://key:SECRET@bucket/a@b.jsonl", "s3://bucket/a@b.jsonl"),
    ("s3://key:SECRET/+SECRET@bucket/a", "s3://bucket/a"),
    ("s3://key:SECRET@SECRET@bucket", "s3://bucket"),
    ("gs://SECRET@bucket/a", "gs://bucket/a"),
    ("s3://bucket/a?region=eu&X-Amz-Signature=SECRET&scheme=http", "s3://bucket/a?region=eu&scheme=http"),
    ("abfss://box@account.example/a?sv=1&sig=SECRET/+.SECRET", "abfss://box@account.example/a"),
]


@pytest.mark.parametrize(("uri", "public"), SECRET)
def test_a_secret_is_taken_out_of_messages_and_of_the_saved_config(uri, public):
    assert (
        str(PackingError(f"Cannot read {uri}: '{uri}' or {uri}.")) == f"Cannot read {public}: '{public}' or {public}."
    )
    assert "SECRET" not in f"{Location.of(uri)} {Location.of(uri)!r} {Location.of(uri).name}"
    config = config_of("a/b", uri, eval=[uri], cache_dir=uri, chat_template=uri, run={"dir": uri, "branch_from": uri})
    saved = packing.load_config(config).saved()
    assert "SECRET" not in str(saved) and saved["data"]["sources"][0]["path"] == public


@pytest.mark.parametrize(
    "text", ["hf://datasets/a/b@main/c", "s3://bucket/part-?.parquet", "http://host:90/a@b", "a@b?c=d"]
)
def test_the_rest_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("uri", ["nosuch://user:SECRET@host/a", "nosuch://host/a.parquet?sig=SECRET"])
def test_an_error_does_not_quote_it(model, uri):
    for config in (config_of(model, uri), config_of(model, "a", seq_len=uri * 3), uri):
        with pytest.raises(PackingError, match="nosuch://host") as caught:
            packing.inspect(config)
        assert "SECRET" not in str(caught.value) + whole_traceback(caught.value)
