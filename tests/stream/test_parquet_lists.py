import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing.stream import parquet_lists
from packing.stream.parquet_lists import write_lists

VALUES = {
    pa.int32(): st.integers(-(2**31), 2**31 - 1),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.string(): st.text(max_size=40),
}


def written(table):
    sink = io.BytesIO()
    write_lists(table, sink)
    return sink.getvalue()


def read(data):
    return pq.read_table(pa.BufferReader(data), page_checksum_verification=True)


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 8))
    columns = {}
    for number, kind in enumerate(draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=6))):
        lists = st.lists(st.lists(VALUES[kind], min_size=1, max_size=20), min_size=rows, max_size=rows)
        columns[f"column é{number}"] = pa.array(draw(lists), pa.list_(kind))
    return pa.table(columns).slice(draw(st.integers(0, rows - 1)))


@given(tables(), st.sampled_from([1, 7, 1 << 18]))
def test_pyarrow_reads_back_the_table_whatever_the_page_size(table, page_values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_lists, "_PAGE_VALUES", page_values)
        assert read(written(table)).equals(table)


def test_a_large_file_can_be_read_in_batches_and_has_the_columns_that_pyarrow_would_write():
    offsets = np.append(0, np.random.default_rng(0).integers(1, 4000, 600).cumsum())
    ids = np.random.default_rng(1).integers(-100, 200_000, offsets[-1], np.int32)
    table = pa.table({"ids": pa.ListArray.from_arrays(offsets, ids), "names": [["a", "b"]] * 600})
    file, theirs = pq.ParquetFile(pa.BufferReader(written(table))), io.BytesIO()
    pq.write_table(table, theirs)
    assert pa.Table.from_batches(file.iter_batches(37)).equals(table)
    assert file.schema.equals(pq.ParquetFile(theirs).schema)
    assert (
        file.metadata.row_group(0).total_byte_size
        > ids.nbytes
        > file.metadata.row_group(0).column(0).total_compressed_size
    )


def test_a_changed_byte_fails_its_checksum():
    data = bytearray(written(pa.table({"ids": [list(range(1000))]})))
    data[100] ^= 1
    with pytest.raises(OSError, match="CRC"):
        read(data)


@pytest.mark.parametrize("lists", [[[1], []], [[1], None], [[1, None]]])
def test_what_the_writer_cannot_hold_is_refused(lists):
    with pytest.raises(ValueError, match="empty or hold a null"):
        written(pa.table({"ids": lists}))
