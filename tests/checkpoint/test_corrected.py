"""Runs, states and caches of the released version, on rows whose tokens it got wrong."""

import json
import shutil
from collections import Counter

import pytest
from transformers import AutoTokenizer

import packing
from packing.stream.version1.upgrade import CORRECTED, REPEATED
from tests.support import ROOT, documents_of, epoch_of
from tests.training.ranks import Run

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = json.loads((FIXTURES / "corrected/expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "released/models/llama", tmp_path / "released/models/llama")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "corrected", tmp_path / "corrected"))
    return tmp_path / "corrected"


def resumed(stored, name):
    batches = packing.Batches(f"{name}.yaml")
    batches.load_state_dict(json.loads((stored / f"{name}_state.json").read_text()))
    return batches


def documents_in(steps):
    for batch in (batch for step in steps for batch in step.batches):
        positions = batch["position_ids"][0].tolist()
        edges = [at for at, position in enumerate([*positions, 0]) if position == 0]
        for a, b in zip(edges, edges[1:], strict=False):
            yield batch["input_ids"][0, a:b].tolist(), batch["labels"][0, a:b].tolist()


def test_a_correction_of_the_targets_alone_keeps_the_batches(stored, capsys):
    steps = list(resumed(stored, "flags"))
    said = " ".join(capsys.readouterr().err.split())
    assert CORRECTED in said and REPEATED not in said
    ids = [[batch["input_ids"][0].tolist() for batch in step.batches] for step in steps]
    assert ids == EXPECTED["flags"]["input_ids"][4:]
    right = documents_of("flags.yaml")
    assert all(document in right for document in documents_in(steps))


def test_a_mixture_with_corrected_tokens_goes_on_with_the_right_ones_and_loses_no_row(stored, capsys):
    batches, tokenizer = resumed(stored, "calls"), AutoTokenizer.from_pretrained("../released/models/llama")
    documents = list(documents_in(batches))
    assert f"{CORRECTED} {REPEATED}" in " ".join(capsys.readouterr().err.split())
    right = documents_of("calls.yaml")
    assert all(document in right for document in documents)

    def questions(texts):
        return Counter(
            each.split("<|im_end|>")[0] for ids in texts for each in tokenizer.decode(ids).split("user\n")[1:]
        )

    left = questions(pack for step in EXPECTED["calls"]["input_ids"][4:] for pack in step)
    read = questions(ids for ids, _ in documents)
    assert left.total() > 80 and not left - read and 0 < (read - left).total() < 12
    counts = batches.state_dict()["cursor"]["counts"]
    assert all(0 <= each["rows"] - rows < 12 for each, rows in zip(counts, EXPECTED["calls"]["rows"], strict=True))


def test_such_a_run_resumes_and_then_resumes_again_with_no_further_repeat(stored):
    expected = [step.digest for step in resumed(stored, "calls")]
    first = Run("calls.yaml", stored / "calls", stop_at=5)
    assert "Resuming after step 4" in first.notices
    second = Run("calls.yaml", stored / "calls")
    assert "Resuming after step 5" in second.notices and second["batch_digest"][4:] == expected


def test_a_state_that_was_saved_after_the_upgrade_is_not_upgraded_again(stored, capsys):
    whole, first, second = resumed(stored, "calls"), resumed(stored, "calls"), packing.Batches("calls.yaml")
    next(iter(first))
    capsys.readouterr()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [step.digest for step in second] == [step.digest for step in whole][1:]
    assert "corrected" not in capsys.readouterr().err


def test_cache_entries_with_corrected_rows_miss_and_the_others_hit():
    packs, counts = epoch_of("cached.yaml")
    assert (counts.cache_hits, counts.cache_misses) == (60, 72)
    assert packs.digest() == epoch_of(packing.load_config("cached.yaml", ["data.cache_dir=null"]))[0].digest()
    assert epoch_of("cached.yaml")[1].cache_misses == 0
