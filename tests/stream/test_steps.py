import pytest

from packing.stream.deal import deal
from tests.support import config_of, segments_of, spec_of, steps_of, write


@pytest.mark.parametrize(("packs", "sizes"), [(8, [4, 4]), (9, [4, 4, 1]), (1, [1])])
@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_the_last_step_of_an_epoch_is_trained_on_and_never_empty(model, tmp_path, packs, sizes, block_bytes):
    file = write(tmp_path / "a.parquet", input_ids=[[5] * 64] * packs + [[]])
    infos = [
        step.info
        for step in steps_of(spec_of(config_of(model, file, block_bytes=block_bytes, shuffle=False)), epochs=2)
    ]
    assert [(info.epoch, info.packs) for info in infos] == [(epoch, size) for epoch in (1, 2) for size in sizes]
    assert [info.number for info in infos if info.ends_epoch] == [len(sizes), 2 * len(sizes)]
    assert (infos[-1].cursor.tokens, infos[-1].cursor.counts[0].dropped_rows) == (2 * 64 * packs, 2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_every_pack_is_dealt_to_one_rank(model, corpus, ranks):
    step = next(steps_of(spec_of(config_of(model, corpus)), 5))
    shares = deal(step, ranks)
    assert len(shares) == ranks
    assert sorted(segment for share in shares for segment in segments_of(share.packs)) == sorted(
        segments_of(step.packs)
    )
