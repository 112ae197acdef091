from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from packing.core.errors import PackingError
from packing.runtime import compat
from packing.runtime.envelopes import deserialize, serialize


def test_values_come_back_in_order_from_joined_tables():
    rows = pa.record_batch({"text": ["é", None, ""]})
    values = [(np.arange(size, dtype=np.int8), np.arange(size)[::2], np.ones(size), rows) for size in (0, 3, 1000)]
    table = pa.concat_tables(map(serialize, values)).combine_chunks()
    for received, given in zip(deserialize(table), values, strict=True):
        assert all(map(np.array_equal, received[:3], given[:3])) and received[3] == rows and received[2].flags.aligned


def test_arrays_are_read_in_place():
    table = pa.concat_tables([serialize(np.arange(3)), serialize(np.arange(1000))])
    for received, cell in zip(deserialize(table), table["data"].chunks, strict=True):
        assert np.shares_memory(received, np.frombuffer(cell.buffers()[2], np.uint8))


def test_an_error_is_raised_in_its_turn():
    values = deserialize(pa.concat_tables([serialize(1), serialize(PackingError("row 7"))]))
    assert next(values) == 1
    with pytest.raises(PackingError, match="row 7"):
        next(values)


@pytest.mark.parametrize(("waiting", "rest"), [(0, 0.5), (1, 0.002)])
def test_the_scheduler_rests_unless_the_consumer_is_waiting(monkeypatch, waiting, rest):
    slept = []
    monkeypatch.setattr(compat, "time", SimpleNamespace(monotonic=lambda: 100 + sum(slept), sleep=slept.append))
    pacing = compat.Pacing()
    pacing.consumer_waited_at = 0
    pacing.on_execution_step(
        SimpleNamespace(_output_node=(None, SimpleNamespace(_num_waiting_consumers=waiting)), _shutdown=False)
    )
    assert sum(slept) == pytest.approx(rest, rel=0.03)
