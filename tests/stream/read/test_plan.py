import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from packing.core.errors import PackingError
from packing.sources.parquet import ParquetFile
from packing.stream.cursor import Address
from tests.support import ROOT, config_of, epoch_of, sentences, spec_of, steps_of, write


def origins(steps):
    return [origin for step in steps for origin in step.packs.origins.tolist()]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("block_bytes", [100, 700, 1 << 20])
def test_every_row_comes_once_in_every_epoch(model, tmp_path, corpus, shuffle, block_bytes):
    small = write(tmp_path / "small.parquet", text=sentences(37))
    spec = spec_of(
        config_of(
            model,
            corpus,
            small,
            seq_len=256,
            block_bytes=block_bytes,
            shuffle=shuffle,
            packing="in_order",
        )
    )
    steps = list(steps_of(spec, epochs=2))
    first, second = (origins(step for step in steps if step.info.epoch == epoch) for epoch in (1, 2))
    rows = [(0, file, row) for file in range(3) for row in range(100)] + [(1, 0, row) for row in range(37)]
    assert sorted(first) == sorted(second) == rows
    assert (first == second == rows) == (not shuffle)
    assert (first == second) == (not shuffle)


def test_the_stream_follows_the_seed_and_not_the_encoding(model, tmp_path):
    def digest(name, seed, **options):
        file = write(tmp_path / name / "a.parquet", 50, options, text=sentences(100) * 8)
        return epoch_of(config_of(model, file, seed=seed, block_bytes=400))[0].digest()

    plain = digest("plain", 0, compression="none", use_dictionary=False, data_page_size=100)
    assert plain == digest("small", 0, compression="zstd") != digest("other", 1)


def test_files_of_one_topic_each_give_mixed_steps(model, tmp_path):
    for topic in range(8):
        write(tmp_path / f"{topic}.parquet", text=sentences(1500, seed=topic, longest=10))
    steps = list(steps_of(spec_of(config_of(model, tmp_path, block_bytes=8192)), packs_per_step=8))[:-1]
    topics = [len(set(step.packs.origins["file"])) for step in steps]
    assert min(topics) >= 4 and np.mean(topics) > 7


def test_64_large_groups_are_read_side_by_side_and_no_more_are_open(model, tmp_path, monkeypatch):
    for topic in range(128):
        write(tmp_path / f"{topic}.parquet", text=sentences(300, seed=topic, longest=10))

    def files_drawn(**data):
        steps = islice(steps_of(spec_of(config_of(model, tmp_path, block_bytes=8192, **data)), 8), 100)
        return len({file for step in steps for file in step.packs.origins["file"].tolist()})

    assert [files_drawn(), files_drawn(shuffle_groups=128)] == [64, 128]


def test_one_huge_group_is_read_once_and_gives_many_even_blocks(model, tmp_path, monkeypatch):
    spec = spec_of(config_of(model, write(tmp_path / "a.parquet", text=sentences(20000)), block_bytes=8192))
    read = ParquetFile.read
    rows_read = Counter()

    def counting(file, group, columns):
        for rows in read(file, group, columns):
            rows_read[group] += len(rows.places)
            yield rows

    monkeypatch.setattr(ParquetFile, "read", counting)
    blocks = spec.mixture.blocks(Address(), 1)
    sizes = [sum(chunk.bytes for chunk in next(blocks).chunks)]
    assert rows_read[0] < 10000  # the first block does not wait for the whole group
    sizes += [sum(chunk.bytes for chunk in block.chunks) for block in blocks]
    assert rows_read == {0: 20000}
    assert len(sizes) > 150 and min(sizes[:-1]) > 6000 and max(sizes) < 10500


def test_a_file_that_changes_during_a_run_is_an_error(model, tmp_path):
    from packing.sources.parquet import _metadata

    spec = spec_of(config_of(model, write(tmp_path / "a.parquet", text=sentences(20))))
    write(tmp_path / "a.parquet", text=sentences(21))
    _metadata.cache_clear()  # as in an actor that has just started
    with pytest.raises(PackingError, match="has changed"):
        next(steps_of(spec))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_row_of_64m_characters_is_kept_in_bounded_memory(model, tmp_path):
    phrase = "the cat sat on the mat and then "
    file = write(tmp_path / "a.parquet", text=[*sentences(50), phrase * (2**26 // len(phrase)), "a dog"])
    code = f"""
from tests.support import config_of, epoch_of
packs, counts = epoch_of(config_of({str(model)!r}, {file!r}, seq_len=2048))
print(packs.lengths[packs.origins["row"] == 50].sum(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    tokens, peak_kb = map(int, done.stdout.split())
    assert tokens >= 2**26 // len(phrase) * 8
    assert peak_kb < 3 << 20  # the `tokenizers` library, given the row whole, takes over twice this
