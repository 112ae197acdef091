"""Resuming and branching the stream, at every step."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing.api.load_config import load_config
from packing.sources.parquet import ParquetFile
from packing.stream.branch import branch_cursor
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.opening import open_sources
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from tests.checkpoint.stored import stored_and_read
from tests.formats.chats import jsonl
from tests.support import config_of, sentences, spec_of, steps_of, write


@pytest.fixture(scope="module")
def spec_with(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    paths = [
        write(folder / "a.parquet", 3, text=sentences(90, longest=14)),
        jsonl(folder / "b.jsonl", [{"text": t} for t in sentences(25, 1, 6)]),
        write(folder / "c.parquet", text=sentences(30, 2, 9)),
    ]
    pretrained = load_pretrained(load_config(config_of(model, "any")))

    def make(weights, **data):
        sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=False)]
        settings = load_config(config_of(model, *sources, **data)).data
        return make_spec(settings, open_sources(settings), pretrained)

    return make


@settings(max_examples=8)
@given(
    weights=st.sampled_from([(None, None), (2, 1), (1, 3)]),
    block_bytes=st.sampled_from([60, 300, 2000]),
    packing=st.sampled_from(["fair", "best_fit", "in_order", "wrap", "none"]),
    packs_per_step=st.integers(15, 25),
    seed=st.integers(0, 99),
)
def test_the_rest_of_the_stream_is_identical_after_a_cut_at_any_step(spec_with, weights, packs_per_step, **data):
    """Two steps show it: they end on the same cursor, and the next cut goes on from there."""
    spec = spec_with(weights, seq_len=48, **data)
    infos = [step.info for step in steps_of(spec, packs_per_step, epochs=2)]
    for done, info in enumerate(infos, 1):
        cursor = stored_and_read(info.cursor)
        assert [step.info for step in islice(steps_of(spec, packs_per_step, 2, cursor), 2)] == infos[done : done + 2]


STAGED = ([[0, 3], [2500, 0], [4000, 1]], [[0, 1], [2500, 2]], [[0, 0], [2500, 1]])
RAMP = ((0, 2), (1000, 3), (4000, 6))


@pytest.mark.parametrize("block_bytes", [300, 1 << 20])
def test_that_holds_across_changes_of_the_weights_and_of_the_batch_size(spec_with, block_bytes):
    spec = spec_with(STAGED, seq_len=48, block_bytes=block_bytes)
    infos = [step.info for step in islice(steps_of(spec, RAMP, None), 50)]
    assert {info.cursor.address.stage for info in infos} == {0, 1, 2} and infos[-1].packs == 6
    for done, info in enumerate(infos[:-2], 1):
        cursor = stored_and_read(info.cursor)
        assert [step.info for step in islice(steps_of(spec, RAMP, None, cursor), 2)] == infos[done : done + 2]


def test_a_branch_of_a_branch_within_one_block_replays_nothing_either(spec_with):
    spec = spec_with((None, None, None))
    steps = list(islice(steps_of(spec, 5), 3))
    for count, data in ((2, {"block_bytes": 900}), (None, {"block_bytes": 200, "shuffle_groups": 2})):
        spec = spec_with((None, None, None), **data)
        steps += islice(steps_of(spec, 5, 1, branch_cursor(spec, steps[-1].info.cursor, list("abc"), [0, 1, 2])), count)
    assert len(rows_of(steps)) == 145 and set(rows_of(steps).values()) == {1}


def rows_of(steps):
    return Counter((origin[0], origin[2]) for step in steps for origin in step.packs.origins.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("block_bytes", [40, 600])
@pytest.mark.parametrize("weights", [(None, None, None), (1, 2, 1), (9, 1)])
def test_a_branch_at_any_step_replays_nothing_and_skips_nothing(spec_with, weights, block_bytes):
    parent = spec_with((None, None), block_bytes=block_bytes)
    steps = list(steps_of(parent, 5))
    for done in range(1, len(steps)):
        cursor = steps[done - 1].info.cursor
        spec = spec_with(weights, block_bytes=block_bytes + 7)
        rest = list(steps_of(spec, 5, 1, branch_cursor(spec, cursor, ["a", "b"], [0, 1, None][: len(weights)])))
        assert rest[0].info.number == done + 1 and rest[0].info.cursor.tokens == cursor.tokens + rest[0].info.tokens
        seen = rows_of(steps[:done]) + rows_of(rest)
        for source, size in enumerate((90, 25, 30)[: len(weights)]):
            times = [seen[source, row] for row in range(size)]
            # No row comes again until every row of its source has come.
            assert min(times) >= 1 and max(times) - min(times) <= (weights[0] is not None)


def test_seeking_reads_one_window_and_tokenizes_nothing_earlier(model, tmp_path, monkeypatch):
    spec = spec_of(config_of(model, write(tmp_path / "a.parquet", 10, text=sentences(3000)), block_bytes=300))
    cursor = list(steps_of(spec, 4))[-40].info.cursor
    groups = set()
    blocks = []
    read = ParquetFile.read
    pack = BlockPacker.__call__
    monkeypatch.setattr(
        ParquetFile, "read", lambda file, group, columns: groups.add(group) or read(file, group, columns)
    )
    monkeypatch.setattr(BlockPacker, "__call__", lambda self, block: blocks.append(block.address) or pack(self, block))
    next(steps_of(spec, 4, 1, cursor))
    assert cursor.address.block > 500 and len(groups) <= 128 and blocks[0] == cursor.address


def test_a_read_that_fails_now_and_then_changes_nothing(model, tmp_path, monkeypatch):
    spec = spec_of(config_of(model, write(tmp_path / "a.parquet", 200, text=sentences(600)), block_bytes=3000))
    expected = [step.info for step in steps_of(spec)]
    read = ParquetFile.read
    tries = Counter()

    def flaky(file, group, columns):
        tries[group] += 1
        for number, rows in enumerate(read(file, group, columns), 1):
            if number == tries[group] <= 3:
                raise ConnectionResetError("now and then")
            yield rows

    monkeypatch.setattr(ParquetFile, "read", flaky)
    monkeypatch.setattr("packing.storage.retries._FIRST_PAUSE_S", 0)
    assert [step.info for step in steps_of(spec)] == expected
    assert set(tries.values()) == {4}
