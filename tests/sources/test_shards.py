"""Compressed shards and token files, which are read in place, and the index that a run keeps of its files."""

import bz2
import gzip
import json
import os
import struct

import numpy as np
import pytest
import zstandard

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.sources import token_files
from packing.storage.location import Location
from packing.stream.read.opening import open_sources
from tests.support import config_of, documents_of, epoch_of, sentences, spec_of, write

COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress}
LINES = b"".join(json.dumps({"text": text}).encode() + b"\n" for text in sentences(6000))


@pytest.fixture(scope="module")
def plain_documents(model, tmp_path_factory):
    """The documents of `LINES`, from a file that is not compressed."""
    file = tmp_path_factory.mktemp("plain") / "a.jsonl"
    file.write_bytes(LINES)
    return documents_of(config_of(model, file))


@pytest.mark.parametrize("ending", COMPRESS)
def test_a_compressed_shard_is_one_group_and_is_never_copied(model, tmp_path, plain_documents, ending):
    shard = tmp_path / f"b.jsonl.{ending}"
    shard.write_bytes(COMPRESS[ending](LINES[:99_999]) + COMPRESS[ending](LINES[99_999:-1]))  # as `cat` joins them
    config = config_of(model, shard, cache_dir=str(tmp_path / "cache"))
    assert documents_of(config) == plain_documents
    assert len(spec_of(config).sources[0].groups) == 1 and not (tmp_path / "cache/converted").exists()
    half = epoch_of(config_of(model, {"path": str(shard), "max_epochs": 0.5}))[1]
    assert half.rows == pytest.approx(3000, rel=0.05)


@pytest.mark.parametrize("ending", COMPRESS)
def test_a_shard_that_is_cut_off_is_named(model, tmp_path, ending):
    (tmp_path / f"a.jsonl.{ending}").write_bytes(COMPRESS[ending](LINES)[:-20])
    with pytest.raises(PackingError, match=rf"a\.jsonl\.{ending} is .*cut off"):
        epoch_of(config_of(model, tmp_path))


DOCUMENTS = [[*np.random.default_rng(i).integers(2, 300, 1 + i % 40).tolist(), 0] for i in range(500)]
IDS = np.concatenate(DOCUMENTS)


def megatron(prefix, dtype="<u2", code=8):
    """Every third document is two sequences."""
    documents = [[ids[:1], ids[1:]] if number % 3 == 0 else [ids] for number, ids in enumerate(DOCUMENTS)]
    lengths = np.array([len(sequence) for sequences in documents for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + edges.tobytes())
    IDS.astype(dtype).tofile(prefix.with_suffix(".bin"))


@pytest.fixture(params=[False, True])
def small_groups(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(token_files, "_GROUP_TOKENS", 700)
        monkeypatch.setattr(token_files, "_READ_TOKENS", 16)
        monkeypatch.setattr(token_files, "_READ_DOCUMENTS", 7)


def ids_of(model, source):
    return sorted(ids for ids, _ in documents_of(config_of(model, source, block_bytes=4000)))


@pytest.mark.parametrize("named", ["", "corpus", "corpus.bin", "corpus.idx"])
def test_megatrons_files_give_their_documents(model, tmp_path, small_groups, named):
    if named:
        megatron(tmp_path / "corpus", dtype="<i4", code=4)
    else:
        megatron(tmp_path / "corpus", dtype="<u2", code=8)
    assert ids_of(model, tmp_path / named) == sorted(DOCUMENTS)


def test_a_flat_array_is_cut_after_each_eos(model, tmp_path, small_groups):
    np.save(tmp_path / "a.npy", IDS.astype(np.uint32))
    assert ids_of(model, tmp_path / "a.npy") == sorted(DOCUMENTS)
    np.where(IDS == 0, 1, IDS).astype(np.uint16)[:-1].tofile(tmp_path / "bare.npy")
    bare = {"path": str(tmp_path / "bare.npy"), "token_dtype": "uint16", "eos_token_id": 1}
    assert ids_of(model, bare) == sorted([[*ids[:-1], 1] for ids in DOCUMENTS[:-1]] + [DOCUMENTS[-1][:-1]])


@pytest.mark.parametrize(
    ("spoil", "named", "message"),
    [
        (lambda at: os.truncate(at / "m.bin", 1000), "m", r"m\.idx is damaged .*m\.bin is cut off"),
        (lambda at: os.truncate(at / "m.idx", 1000), "m", r"m\.idx is cut off"),
        (lambda at: (at / "m.idx").unlink(), "m.bin", "`token_dtype`"),
        (lambda at: np.save(at / "a.npy", IDS + 1), "a.npy", "`eos_token_id`"),
        (lambda at: np.save(at / "a.npy", IDS * 2), "a.npy", r"a\.npy, the row at byte \d+: .* outside the vocabulary"),
        (lambda at: np.save(at / "a.npy", np.zeros((4, 4))), "a.npy", "not one flat array"),
        (lambda at: np.save(at / "a.npy", IDS) or os.truncate(at / "a.npy", 999), "a.npy", "is cut off"),
    ],
)
def test_a_token_file_that_cannot_be_right_is_refused(model, tmp_path, spoil, named, message):
    megatron(tmp_path / "m")
    spoil(tmp_path)
    with pytest.raises(PackingError, match=message):
        ids_of(model, tmp_path / named)


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that have been opened."""
    names = set()
    open_file = Location.open

    def noting_open(location):
        names.add(location.name)
        return open_file(location)

    monkeypatch.setattr(Location, "open", noting_open)
    return names


def test_with_an_index_only_changed_files_are_opened_again(model, tmp_path, opened):
    for i in range(5):
        write(tmp_path / f"rows/{i}.parquet", 3, text=sentences(9, i))
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(LINES))
    megatron(tmp_path / "m")
    data = load_config(config_of(model, tmp_path / "rows", tmp_path / "a.jsonl.zst", tmp_path / "m")).data
    index = Location.of(tmp_path / "index")

    def files(**options):
        opened.clear()
        return [(list(source.files), source.formats) for source in open_sources(data, **options)]

    def opened_data_files():
        return {name for name in opened if not name.endswith(".zlib")}

    assert files(index=index) == files(index=index)
    assert opened and opened_data_files() == set()
    write(tmp_path / "rows/2.parquet", text=["changed"])
    assert files() == files(index=index)
    assert opened_data_files() == {"2.parquet"}
    for file in (tmp_path / "index").iterdir():
        os.truncate(file, 20)
    assert files(index=index) == files()


def test_of_many_shards_that_are_alike_only_a_sample_is_opened(model, tmp_path, opened):
    for i in range(1200):
        (tmp_path / f"{i:04}.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a cat %d"}\n' % i) if i != 5 else b"")
    open_sources(load_config(config_of(model, tmp_path)).data)
    assert 0 < len(opened) < 40
    assert epoch_of(config_of(model, tmp_path))[1].rows == 1199
    (tmp_path / "0006.jsonl.gz").write_bytes(gzip.compress(b'{"body": "a dog"}\n'))
    with pytest.raises(PackingError, match=r"0006\.jsonl\.gz, row 0: 'text' is null or missing"):
        epoch_of(config_of(model, tmp_path))
