"""Text and token rows, the policies for long and bad ones, and bad files."""

import pyarrow as pa
import pytest

from packing.core.errors import PackingError
from tests.support import config_of, documents_of, epoch_of, sentences, write


def ids(*lengths):
    return [list(range(5, 5 + length)) for length in lengths]


@pytest.mark.parametrize("packer", ["best_fit", "in_order", "wrap", "none"])
@pytest.mark.parametrize(
    ("overlong", "tokens", "truncated", "dropped"),
    [("auto", 10, 0, 0), ("split", 10, 0, 0), ("truncate", 9, 1, 0), ("drop", 6, 0, 4)],
)
def test_lengths_4_2_3_1_at_capacity_3_are_accounted_for(model, tmp_path, packer, overlong, tokens, truncated, dropped):
    file = write(tmp_path / "a.parquet", input_ids=ids(4, 2, 3, 1))
    packs, counts = epoch_of(config_of(model, file, seq_len=3, packing=packer, overlong=overlong))
    assert (len(packs.ids), counts.tokens, counts.truncated_tokens, counts.dropped_tokens) == (
        tokens,
        tokens,
        truncated,
        dropped,
    )
    assert (counts.input_tokens, counts.rows, counts.dropped_rows) == (10, 4, int(dropped > 0))
    assert counts.target_tokens == tokens - len(packs.lengths)


@pytest.mark.parametrize(
    ("length", "advice"),
    [(4096, "Raise data.seq_len"), (4097, "Use a model with more than this one's 4,096 positions")],
)
def test_overlong_error_names_the_row_and_a_remedy_that_the_model_allows(model, tmp_path, length, advice):
    file = write(tmp_path / "a.parquet", input_ids=[[5, 6], [5] * length])
    message = rf"a\.parquet, row 1: {length:,} tokens do not fit data.seq_len=3. {advice}, or set"
    with pytest.raises(PackingError, match=message):
        epoch_of(config_of(model, file, seq_len=3, overlong="error"))


def test_labels_are_kept_and_padding_is_removed(model, tmp_path):
    file = write(
        tmp_path / "a.parquet",
        input_ids=[[999, 5, 6, 7], [5, 6, 0, 0], [5, 6, 7, 8], []],
        labels=[[-100, 5, -100, 9], [5, 6, 0, 0], [5, -100, -100, -100], []],
        attention_mask=[[0, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1], []],
    )
    assert documents_of(config_of(model, file)) == [([5, 6, 7], [-100, -100, 9]), ([5, 6, 0], [-100, 6, 0])]
    _, counts = epoch_of(config_of(model, file))
    assert (counts.dropped_rows, counts.dropped_tokens) == (2, 4)


def test_a_long_masked_row_keeps_its_prompt_and_has_no_tail(model, tmp_path):
    (row,) = ids(13)
    file = write(tmp_path / "a.parquet", input_ids=[row], labels=[[-100] * 7 + row[7:]])
    assert documents_of(config_of(model, file, seq_len=10)) == [(row[:10], [-100] * 7 + row[7:10])]
    with pytest.raises(PackingError, match=r"no target tokens.*seq_len=6"):
        epoch_of(config_of(model, file, seq_len=6))


BAD_ROWS = [
    ({"text": ["a b", None, "c d"]}, "'text' is null"),
    ({"text": [b"a b", b"\xff", b"c d"]}, "'text' is not UTF-8"),
    ({"input_ids": [[1, 2], [3, 320], [4, 5]]}, "outside the vocabulary of 320"),
    ({"input_ids": [[1, 2], [-1, 3], [4, 5]]}, "outside the vocabulary"),
    ({"input_ids": [[1, 2], [3, 2**32 + 1], [4, 5]]}, "outside the vocabulary"),
    ({"input_ids": [[1, 2], None, [4, 5]]}, "'input_ids' is null"),
    ({"input_ids": [[1, 2], [3, None], [4, 5]]}, "holds a null"),
    ({"input_ids": ids(2, 3, 2), "labels": ids(2, 2, 2)}, "'labels' has another length"),
    ({"input_ids": ids(2, 2, 2), "labels": [[5, 6], [5, -1], [5, 6]]}, "'labels' has an id outside"),
    ({"input_ids": ids(2, 2, 2), "attention_mask": [[1, 1], [1, 2], [1, 1]]}, "not all 0 or 1"),
]


@pytest.mark.parametrize(("columns", "reason"), BAD_ROWS)
def test_a_bad_row_is_named_or_skipped_and_counted(model, tmp_path, columns, reason):
    file = write(tmp_path / "a.parquet", **columns)
    with pytest.raises(PackingError, match=rf"a\.parquet, row 1: .*{reason}"):
        epoch_of(config_of(model, file))
    packs, counts = epoch_of(config_of(model, file, bad_rows="skip"))
    assert sorted(packs.origins["row"]) == [0, 2]
    assert (counts.rows, counts.skipped_rows, counts.dropped_rows) == (3, 1, 0)
    assert reason in next(iter(counts.skipped_by_reason))


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_any_arrow_type_of_text_gives_the_same_documents(model, tmp_path, kind):
    texts = sentences(40)
    plain = documents_of(config_of(model, write(tmp_path / "a.parquet", text=texts)))
    file = write(tmp_path / "b.parquet", body=pa.array(texts, kind))
    assert documents_of(config_of(model, {"path": file, "columns": {"text": "body"}})) == plain


def test_folders_and_globs_name_files_relative_to_the_source(model, tmp_path):
    from tests.support import spec_of

    for name in ["a.parquet", "x/b.parquet", "x/y/c.parquet", "_temporary/d.parquet", ".e.parquet"]:
        write(tmp_path / name, text=["a b"])

    def names(path):
        return [file.name for file in spec_of(config_of(model, path)).sources[0].files]

    assert names(tmp_path) == names(tmp_path / "**/*.parquet") == ["a.parquet", "x/b.parquet", "x/y/c.parquet"]
    assert names(tmp_path / "*.parquet") == ["a.parquet"]
    assert names(tmp_path / "x/?.parquet") == ["b.parquet"]


def test_bad_files_are_named(model, tmp_path):
    def refused(source, message, **data):
        with pytest.raises(PackingError, match=message):
            epoch_of(config_of(model, source, **data))

    refused(tmp_path / "nowhere", "nowhere does not exist")
    refused(tmp_path / "*.parquet", "No file matches")
    refused(tmp_path, "It is empty")
    refused(write(tmp_path / "a.parquet", text=pa.array([], pa.string())), "has no rows")
    refused(write(tmp_path / "b.parquet", body=["x"], id=[1]), r"b\.parquet.*Its columns are: body, id")
    refused({"path": str(tmp_path / "b.parquet"), "columns": {"text": "bdy"}}, "no column 'bdy'")
    refused(write(tmp_path / "c.parquet", text=[1]), "holds int64")
    refused(write(tmp_path / "d.parquet", text=["a"], input_ids=[[1]]), "fit the formats text and tokens")
    refused(write(tmp_path / "e.parquet", text=["", ""]), "yields no target")
    whole = tmp_path / "f.parquet"
    refused(write(whole, text=sentences(500)), "over the limit", seq_len=4097)
    data = whole.read_bytes()
    whole.write_bytes(data[:-20])
    refused(whole, r"f\.parquet has no parquet footer: it is cut off")
    whole.write_bytes(data[:4] + bytes(2000) + data[2004:])
    refused(whole, r"f\.parquet is damaged in row group 0")
