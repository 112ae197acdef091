import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from packing.stream.pack.account import describe_account
from packing.tokenization.encoder import Encoder
from tests.formats.chats import TEMPLATES, chat_config, exchange, jsonl
from tests.support import config_of, epoch_of, sentences, spec_of, steps_of, write


@pytest.fixture
def chats(model, tmp_path):
    rows = [{"messages": exchange(text, text[::-1]) if i % 50 else None} for i, text in enumerate(sentences(200))]
    source = {"path": jsonl(tmp_path / "a.jsonl", rows)}
    return lambda **data: chat_config(
        model, source, block_bytes=8000, bad_rows="skip", **{"cache_dir": str(tmp_path / "cache"), **data}
    )


def outcome(config):
    packs, counts = epoch_of(config)
    return (packs.digest(), counts), (counts.cache_hits, counts.cache_misses)


def test_the_stream_is_the_same_with_no_cache_a_cold_one_and_a_warm_one(chats):
    plain, _ = outcome(chats(cache_dir=None))
    assert [outcome(chats()), outcome(chats())] == [(plain, (0, 200)), (plain, (200, 0))]


@pytest.mark.parametrize("change", [{}, {"seed": 5}, {"seq_len": 200}, {"packing": "in_order"}, {"shuffle": False}])
def test_another_epoch_seed_length_or_packer_tokenizes_nothing(chats, change, monkeypatch):
    outcome(chats())
    config = chats(**change)
    config["run"] = {"dir": "elsewhere"}
    spec = spec_of(config)
    plain = list(steps_of(spec_of(chats(cache_dir=None, **change)), epochs=2))
    monkeypatch.setattr(Encoder, "encode", None)
    steps = list(steps_of(spec, epochs=2))
    assert [step.info for step in steps] == [step.info for step in plain]
    assert "400 hits and 0 misses" in describe_account(spec, steps[-1].info.cursor.counts)


def test_a_changed_template_tokenizer_or_target_mode_misses(chats, tmp_path):
    template = shutil.copy(TEMPLATES / "smollm2.jinja", tmp_path)
    outcome(chats(chat_template=template))
    with open(template, "a") as file:
        file.write("\n\n")
    more_tokens = chats(chat_template=template)
    more_tokens["model"]["add_tokens"] = [*more_tokens["model"]["add_tokens"], "the cat"]
    for config in (chats(chat_template=template), more_tokens, chats(chat_template=template, targets="all")):
        assert outcome(config)[1] == (0, 200)


def test_an_edit_that_leaves_the_footer_unchanged_misses(model, tmp_path):
    file = tmp_path / "a.parquet"
    write(file, options={"compression": "none"}, text=["a", "the cat sat", "z"])
    config = config_of(model, file, cache_dir=str(tmp_path / "cache"))
    digest = spec_of(config).sources[0].files[0].digest
    before = outcome(config)
    file.write_bytes(file.read_bytes().replace(b"the cat", b"the mat"))
    after = outcome(config)
    assert spec_of(config).sources[0].files[0].digest == digest
    assert after[1] == (0, 3) and after[0][0] != before[0][0]


def test_damaged_entries_are_rebuilt(chats, tmp_path):
    plain, _ = outcome(chats())
    flipped, cut, empty, swapped, other = sorted((tmp_path / "cache").rglob("*.arrow"))[:5]
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:100])
    empty.write_bytes(b"")
    swapped.write_bytes(other.read_bytes())
    stream, (_, misses) = outcome(chats())
    assert stream == plain and 4 <= misses < 50
    assert outcome(chats()) == (plain, (200, 0))


def test_two_runs_may_fill_it_at_once(chats):
    plain, _ = outcome(chats(cache_dir=None))
    with ThreadPoolExecutor(2) as pool:
        assert [stream for stream, _ in pool.map(outcome, [chats(), chats()])] == [plain, plain]
    assert outcome(chats()) == (plain, (200, 0))
