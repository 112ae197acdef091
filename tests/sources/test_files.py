"""The files that people have."""

import bz2
import csv
import gzip
import io
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.sources import arrow, base
from packing.sources.text import lines, parsers
from packing.stream.read.opening import open_sources
from packing.stream.settings import NEW_STREAM
from tests.formats.chats import jsonl
from tests.support import config_of, documents_of, epoch_of, sentences, shared_data, spec_of, steps_of, write

TEXTS = ["the cat, sat; on", 'a "red" mat', "two\nlines", "café naïve", "007", *sentences(20)]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text"), end="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end).writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


SAVED = {
    "a.jsonl": JSONL.encode(),
    "bom-crlf-blank.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n")).rstrip().encode("utf-8-sig"),
    "cr.jsonl": JSONL.replace("\n", "\r").encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-le"),
    "case.JSONL": JSONL.replace('"text"', '"Text"', 3).encode(),
    "lines.json": JSONL.encode(),
    "a.jsonl.gz": gzip.compress(JSONL[:200].encode()) + gzip.compress(JSONL[200:].encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "level-1.jsonl.bz2": bz2.compress(JSONL[:200].encode(), 1) + bz2.compress(JSONL[200:].encode(), 5),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0abcd" + pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one-line.json": json.dumps(ROWS).encode("utf-16"),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.csv": table().encode(),
    "excel.csv": ("sep=;\nMy data;\n;\n" + table(";", ("ID", " Text ")) + ";\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "windows.csv": table(end="\r\n").encode(),
    "utf32.csv": table().encode("utf-32"),
    "utf16-be-no-mark.csv": table().encode("utf-16-be"),
    "a.tsv": table("\t").encode(),
    "unicode.tsv": table("\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode()),
}


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    """The documents of `TEXTS`, from a clean parquet file."""
    file = write(tmp_path_factory.mktemp("clean") / "a.parquet", text=TEXTS)
    documents = documents_of(config_of(model, file, seq_len=256))
    assert len(documents) == len(TEXTS)
    return documents


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_give_the_same_documents_from_any_file(model, tmp_path, expected, name, monkeypatch):
    monkeypatch.setattr(parsers, "_READ_CHARS", 7)
    (tmp_path / name).write_bytes(SAVED[name])
    assert documents_of(config_of(model, tmp_path / name, seq_len=256)) == expected


def test_a_folder_of_unlike_shards_and_notes_reads_as_one(model, tmp_path, expected):
    write(tmp_path / "0.parquet", TEXT=pa.array(TEXTS[:5], pa.binary()), other=[1.0] * 5)
    jsonl(tmp_path / "1.jsonl", ROWS[5:15])
    write(tmp_path / "2.parquet", id=["x"] * 10, text=TEXTS[15:])
    for name in ("README.md", "notes.txt", ".DS_Store", "_SUCCESS", "dataset_info.json", "3.jsonl"):
        (tmp_path / name).write_text("\n" if name == "3.jsonl" else "not data")
    assert documents_of(config_of(model, tmp_path, seq_len=256)) == expected


def test_a_save_to_disk_folder_needs_its_split_named(model, tmp_path, expected, monkeypatch):
    from datasets import Dataset, DatasetDict, config

    monkeypatch.setattr(arrow, "_GROUP_BYTES", 100)
    monkeypatch.setattr(config, "DEFAULT_MAX_BATCH_SIZE", 4)
    DatasetDict(big=Dataset.from_list(ROWS), held=Dataset.from_list(ROWS[:2])).save_to_disk(tmp_path)
    Dataset.load_from_disk(tmp_path / "big").map(lambda row: row)  # leaves a cache file beside the data
    with pytest.raises(PackingError, match="holds the splits big, held"):
        spec_of(config_of(model, tmp_path))
    assert documents_of(config_of(model, {"path": str(tmp_path), "split": "big"}, seq_len=256)) == expected


def test_splits_are_found_in_file_names(model, tmp_path):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001", "latest_constraints"):
        write(tmp_path / f"{name}.parquet", text=["a b"])

    def files(split):
        return len(spec_of(config_of(model, {"path": str(tmp_path), "split": split})).sources[0].files)

    assert (files("train"), files("test"), files("all")) == (2, 1, 4)
    for split, message in [(None, "holds the splits test, train"), ("dev", "no split 'dev'")]:
        with pytest.raises(PackingError, match=message):
            files(split)


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\nc\n"])]
)
def test_plain_text_is_cut_by_the_unit(model, tokenizer, tmp_path, unit, texts):
    (tmp_path / "a.txt").write_bytes(b"a\r\n b\r\n\r\nc\r\n")
    documents = documents_of(config_of(model, {"path": str(tmp_path / "a.txt"), "text_unit": unit}))
    assert [tokenizer.decode(ids[:-1]) for ids, _ in documents] == texts


def test_token_ids_may_come_as_json(model, tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9]}, {"input_ids": [1.5]}]
    assert documents_of(config_of(model, jsonl(tmp_path / "a.jsonl", rows), bad_rows="skip")) == [
        ([5, 6, 7], [-100, -100, 7]),
        ([8, 9], [-100, 9]),
    ]


@pytest.mark.parametrize("group_bytes", [13, 64, 301])
def test_a_large_file_of_lines_is_split_without_being_read(model, tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr(lines, "_GROUP_BYTES", group_bytes)
    monkeypatch.setattr(lines, "_READ_BYTES", 29)
    rows = [*ROWS, {"text": None}]
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows), seq_len=256, bad_rows="skip", block_bytes=50)
    packs, counts = epoch_of(config)
    assert (counts.rows, len(set(packs.origins["row"]))) == (len(rows), len(ROWS))
    (file,) = open_sources(load_config(config).data, count_rows=True)[0].files
    batches = [batch for group in range(len(file.groups)) for batch in file.read(group, [])]
    assert [number for batch in batches for number in batch.numbers] == list(range(len(rows)))
    assert [json.loads(line) for batch in batches for line in batch.batch[0].to_pylist()] == rows
    with pytest.raises(PackingError, match=f"a.jsonl, row {len(ROWS)}: 'text' is null"):
        epoch_of({**config, "data": {**config["data"], "bad_rows": "error"}})


def test_a_file_is_converted_once_and_again_when_it_changes(model, tmp_path, capsys):
    file = tmp_path / "a.json"
    for texts, converts in ((["a b"], True), (None, False), (["a c"], True)):
        if texts:
            file.write_text(json.dumps([{"text": text} for text in texts]))
        spec_of(config_of(model, file))
        assert ("converted to parquet" in capsys.readouterr().err) == converts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "row 1: the row is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "row 1: the row is not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}\n', "row 1: 'text' is not text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n', "row 1: the row is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud800"}\n', "row 1: .*surrogate"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}", "row 1: .*over 100 levels"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 10**6, "row 1: .*over 100 levels"),
        ("a.jsonl", b"\n\n", "no rows"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "cut off after 2 rows"),
        ("a.json", b'[{"text": "a"},\n {text: "b"}]', "row 1 is not valid JSON.*line 2"),
        ("a.json", b'{"data": [{"text": "a"}]}', "Its columns are: data"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-30], "cut off"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "row 1: the row has more cells than the header"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "quotes do not pair up"),
        ("a.csv", b"text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "text\nпривет мир\n".encode("cp1251"), "encoding"),
        ("a.xlsx", b"PK", "known endings"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_names_the_cause(model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PackingError, match=message) as caught:
        epoch_of(config_of(model, tmp_path / name))
    assert name in str(caught.value)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_row_over_the_limit_is_a_bad_row(model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 500)
    monkeypatch.setattr(lines, "_READ_BYTES", 64)
    texts = ["a b", "x" * 5000, "c d"]
    if kind == "parquet":
        file = write(tmp_path / "a.parquet", text=texts)
    else:
        file = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    packs, counts = epoch_of(config_of(model, file, bad_rows="skip"))
    assert sorted(packs.origins["row"]) == [0, 2]
    assert counts.skipped_by_reason == {"the row is over the limit of 500 bytes": 1}


PUBLIC_PARQUET = [
    "alltypes_dictionary",
    "alltypes_plain",
    "alltypes_plain.snappy",
    "alltypes_tiny_pages",
    "binary",
    "concatenated_gzip_members",
    "data_index_bloom_encoding_stats",
    "datapage_v2.snappy",
    "delta_binary_packed",
    "delta_byte_array",
    "delta_encoding_optional_column",
    "delta_encoding_required_column",
    "delta_length_byte_array",
    "hadoop_lz4_compressed",
    "hadoop_lz4_compressed_larger",
    "list_columns",
    "lz4_raw_compressed",
    "lz4_raw_compressed_larger",
    "nested_lists.snappy",
    "non_hadoop_lz4_compressed",
    "null_list",
    "nullable.impala",
    "old_list_structure",
    "repeated_primitive_no_list",
    "rle-dict-snappy-checksum",
]


@pytest.mark.parametrize("name", PUBLIC_PARQUET)
def test_public_parquet_files_give_pyarrows_own_values(model, tokenizer, name):
    file = shared_data(f"parquet/{name}.parquet")
    with pytest.raises(PackingError, match=file.name):
        spec_of(config_of(model, file))
    data = pq.read_table(file)
    for field in data.schema:
        is_text = pa.types.is_string(field.type) or pa.types.is_binary(field.type)
        is_ids = pa.types.is_list(field.type) and pa.types.is_integer(field.type.value_type)
        source = {"path": str(file), "columns": {"input_ids" if is_ids else "text": field.name}}
        config = config_of(model, source, bad_rows="skip", seq_len=4096)
        values = data[field.name].to_pylist() if is_text or is_ids else []
        if is_ids:
            good = [ids for ids in values if ids and None not in ids]
        else:
            texts = [value.decode() if isinstance(value, bytes) else value for value in values if value is not None]
            good = [[*ids, 0] for ids in tokenizer(texts)["input_ids"]] if texts else []
        if any(len(ids) > 1 for ids in good):
            assert [ids for ids, _ in documents_of(config)] == good
        else:
            with pytest.raises(PackingError):
                epoch_of(config)


def test_data_that_is_named_like_a_note_is_still_data(model, tmp_path):
    for name in ("license_texts.parquet", "readme.parquet", "a.parquet"):
        write(tmp_path / name, text=["a b"])
    assert len(spec_of(config_of(model, tmp_path)).sources[0].files) == 3


def test_an_unfinished_output_below_a_source_is_refused(model, tmp_path):
    write(tmp_path / "out/part-000000-000000.parquet", input_ids=[[5, 6]], seq_lengths=[[2]])
    (tmp_path / "out/_unfinished.json").write_text("{}")
    for source in (tmp_path, tmp_path / "*/*.parquet"):
        with pytest.raises(PackingError, match="out is an unfinished output"):
            spec_of(config_of(model, source))


def texts_of(source, conventions=NEW_STREAM):
    """List the texts in a source of one file, without a tokenizer. A bad row gives None."""
    (opened,) = open_sources(load_config(config_of("model", source)).data, conventions=conventions)
    (file,) = opened.files
    records = [record for rows in file.read(0, file.schema.names) for record in opened.rows(0, rows.batch).records]
    return [record["text"] if isinstance(record, dict) else None for record in records]


@pytest.mark.parametrize(
    ("content", "last_text"),
    [
        (b"a" * (base.END_BYTES - 7) + "\né".encode(), "é"),
        ("café “au lait”\n".encode() + b"one bad byte: \xe9\n", None),
        (b"a stray \0\n", "a stray \0"),
    ],
    ids=["a head that ends inside a character", "one bad byte", "a zero byte"],
)
def test_an_awkward_head_is_not_taken_for_another_encoding(tmp_path, content, last_text):
    (tmp_path / "a.csv").write_bytes(b"text\n" + content)
    assert texts_of(tmp_path / "a.csv")[-1] == last_text


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.md", "a.csv.gz"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("ışık", "cp1254"), ("café", "cp1252"), ("łódź", "cp1250"), ("да", "cp1251"), ("日本語です", "cp932")],
)
def test_a_code_page_is_never_guessed(tmp_path, name, text, encoding):
    content = (f"text\n{text}" if "sv" in name else text).encode(encoding)
    file = tmp_path / name
    file.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(PackingError, match=rf"{name} is not UTF-8: line \d has the byte 0x.. *\. .*`encoding`"):
        texts_of(file)
    assert texts_of({"path": str(file), "encoding": encoding}) == [text]


def test_a_named_encoding_does_not_garble_a_unicode_file(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nışık\n".encode("cp1254"))
    (tmp_path / "b.csv").write_bytes('"text"\nışık\n'.encode("utf-8-sig"))
    with pytest.raises(PackingError, match=r"b\.csv is UTF-8, but its source's `encoding` is cp1254"):
        texts_of({"path": str(tmp_path), "encoding": "cp1254"})
    assert texts_of({"path": str(tmp_path / "b.csv"), "encoding": "utf8"}) == ["ışık"]


def test_a_markdown_file_is_one_document_and_is_not_copied(model, tokenizer, tmp_path, capsys):
    page = "# Cats\n\n- one\n- two\n"
    (tmp_path / "a.md").write_text(page)
    (tmp_path / "b.MD").write_bytes(page.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "c.md.gz").write_bytes(gzip.compress(page.encode("utf-8-sig")))
    (tmp_path / "blank.md").write_text("\n")
    assert [tokenizer.decode(ids[:-1]) for ids, _ in documents_of(config_of(model, tmp_path))] == [page] * 3
    assert "converted" not in capsys.readouterr().err

    as_begun = replace(NEW_STREAM, markdown_unit="line")
    for source, conventions in ({"text_unit": "line"}, NEW_STREAM), ({}, as_begun):
        assert texts_of({"path": str(tmp_path / "a.md"), **source}, conventions) == ["# Cats", "- one", "- two"]

    spec = spec_of(config_of(model, tmp_path / "a.md"))
    (tmp_path / "a.md").write_text(page.upper())
    with pytest.raises(PackingError, match=r"a\.md has changed"):
        next(steps_of(spec))


def test_every_file_of_a_folder_that_could_be_data_is_read_or_named(model, tmp_path, capsys):
    folder = tmp_path / "data"
    write(folder / "a.parquet", text=["a"])
    named = ["stats.json", "license-plates.txt", "_part.jsonl", "state.json", "b.jsonl.xz", "sub/cache-1.arrow"]
    (folder / "sub").mkdir()
    for name in [*named, "README.md", "LICENSE", ".DS_Store", "_SUCCESS", "._a.parquet"]:
        (folder / name).write_text('{"text": "b"}')
    (folder / "gone.parquet").symlink_to(tmp_path / "nowhere")
    spec_of(config_of(model, folder))
    listed = capsys.readouterr().err.partition(": ")[2].partition(". To read")[0].split(", ")
    assert sorted(listed) == sorted([*named, "gone.parquet (a broken link)"])
    spec_of(config_of(model, folder / "*.parquet"))
    assert ": gone.parquet (a broken link)." in capsys.readouterr().err


@pytest.mark.parametrize("content", ['id\ttext\n1\t"Hi\n2\t5"\n', 'text\n"Hi\n5"\n'])
def test_quotes_that_may_be_text_in_a_tsv_are_not_guessed_at(model, tokenizer, tmp_path, content):
    file = tmp_path / "a.tsv"
    file.write_text(content)
    with pytest.raises(PackingError, match=r"a\.tsv: the quotes that close on line 3 .*`quoted`"):
        epoch_of(config_of(model, file))
    unquoted = documents_of(config_of(model, {"path": str(file), "quoted": False}))
    assert [tokenizer.decode(ids[:-1]) for ids, _ in unquoted] == ['"Hi', '5"']
    assert len(documents_of(config_of(model, {"path": str(file), "quoted": True}))) == 1


@pytest.mark.parametrize("kind", ["arrow", "jsonl"])
@pytest.mark.parametrize("word", ["dog", "a longer one"])
def test_a_file_that_is_replaced_during_a_run_is_an_error(model, tmp_path, kind, word):
    def save(text):
        if kind == "jsonl":
            return jsonl(tmp_path / "a.jsonl", [{"text": text}])
        with pa.ipc.new_stream(tmp_path / "a.arrow", pa.schema({"text": pa.string()})) as writer:
            writer.write(pa.table({"text": [text]}))
        return tmp_path / "a.arrow"

    spec = spec_of(config_of(model, save("cat")))
    save(word)
    with pytest.raises(PackingError, match=f"a.{kind} has changed since the run began"):
        next(steps_of(spec))
