"""Rows that carry a teacher's top k."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest

from packing.api.load_config import load_config
from packing.core.columns import TOP_IDS, TOP_LOG_PROBS
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.output import packs_table
from tests.formats.chats import jsonl
from tests.support import config_of, epoch_of, spec_of, write

DISTILL = {"objective": "distill"}


def entries_of(token, k):
    """Make up a top k that tells which token it belongs to."""
    return [token + rank for rank in range(k)], [-1 - rank - token / 128 for rank in range(k)]


def row_of(ids, prompt=2, k=3):
    """Make a row as `score --top-k` does."""
    entries = [([0] * k, [0.0] * k)] * prompt + [entries_of(token, k) for token in ids[prompt:]]
    return {
        "input_ids": ids,
        "labels": [IGNORE] * prompt + ids[prompt:],
        "top_ids": [top_ids for top_ids, _ in entries],
        "top_log_probs": [log_probs for _, log_probs in entries],
    }


def as_axolotl(row):
    has_entries = [label != IGNORE for label in row["labels"]]
    k = len(row["top_ids"][0])
    padded = zip(row["top_log_probs"], has_entries, strict=True)
    return {
        "input_ids": row["input_ids"],
        "labels": row["labels"],
        "target_token_ids": row["top_ids"],
        "target_logprobs": [log_probs if is_real else [-math.inf] * k for log_probs, is_real in padded],
        "target_mask": [[int(is_real)] * k for is_real in has_entries],
    }


def parquet(path, rows):
    return write(path, **{name: [row[name] for row in rows] for name in rows[0]})


def count_entries(packs):
    """Check that each target has the entries of its own token, and return how many each has."""
    counts = []
    for place in np.flatnonzero(packs.labels != IGNORE):
        is_entry = packs.columns[TOP_IDS][place] >= 0
        entries = [packs.columns[column][place][is_entry].tolist() for column in (TOP_IDS, TOP_LOG_PROBS)]
        counts.append(int(is_entry.sum()))
        assert tuple(entries) == entries_of(packs.ids[place], counts[-1])
    return sorted(counts)


def test_entries_stay_with_their_tokens_through_padding_splits_groups_the_cache_and_pack(model, tmp_path):
    long_row = row_of(list(range(1, 101)))
    padded = row_of([7, 8, 9, 0, 0]) | {"attention_mask": [1, 1, 1, 0, 0]}
    related = [row_of([*range(50, 80), answer], prompt=30, k=5) | {"topic": 1} for answer in range(10, 16)]
    tree = config_of(
        model,
        jsonl(tmp_path / "ours.jsonl", [long_row, padded]),
        {"path": parquet(tmp_path / "grouped.parquet", related), "group_by": "topic"},
        parquet(tmp_path / "axolotl.parquet", [as_axolotl(row_of([3, 4, 5, 6], k=k)) for k in (1, 2)]),
        train=DISTILL,
        overlong="split",
    )
    spec = spec_of(tree)
    assert spec.sources[1].grouping
    packs, _ = epoch_of(tree)
    expected = [1] * 2 + [2] * 2 + [3] * (97 + 1) + [5] * 6  # a split costs a target
    assert count_entries(packs) == expected

    cache = TokenCache.at(str(tmp_path / "cache"))
    entry = cache.folder / ("0" * 16)
    cache.store_packs(entry, packs)
    assert count_entries(cache.load_packs(entry)) == expected

    pq.write_table(packs_table(packs, spec.sources), tmp_path / "packed.parquet")
    repacked, _ = epoch_of(config_of(model, tmp_path / "packed.parquet", train=DISTILL, seq_len=256))
    assert count_entries(repacked) == expected


def test_a_steps_digest_does_not_depend_on_how_wide_other_packs_have_made_the_columns(model, tmp_path):
    narrow, wide = (
        epoch_of(config_of(model, parquet(tmp_path / f"{k}.parquet", [row_of([3, 4, 5], k=k)]), train=DISTILL))[0]
        for k in (2, 4)
    )
    assert Packs.join([narrow, wide]).slice(0, 1).digest() == narrow.digest() != wide.digest()


def test_axolotls_masks_and_padding_leave_entries_out(model, tmp_path):
    row = as_axolotl(row_of([3, 4, 5, 6, 7, 8]))
    row["labels"][1] = 4  # an earlier answer, which has no entries
    row["target_mask"][3] = [1, 1, 0]
    row["target_logprobs"][4][1:] = [-1e9, -1e9]
    row["target_token_ids"][0] = row["target_logprobs"][0] = row["target_mask"][0] = []
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    packs, _ = epoch_of(config_of(model, tmp_path / "rows.jsonl", train=DISTILL))
    assert count_entries(packs) == [0, 1, 2, 3, 3]


GOOD = row_of([3, 4, 5, 6], k=2)
SHIFTED = {
    name: [*values[1:], values[0]] if name.startswith("target_") else values
    for name, values in as_axolotl(GOOD).items()
}


@pytest.mark.parametrize("save", [parquet, jsonl])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (SHIFTED, "'target_token_ids' seems shifted by one"),
        (GOOD | {"top_ids": GOOD["top_ids"][2:]}, "'top_ids' has another length than 'input_ids'"),
        (GOOD | {"top_ids": [[], [], [5], [6, 7]]}, "differ in length for a target"),
        (GOOD | {"top_ids": [[], [], [5, 5], [6, 7]]}, "an id twice"),
        (GOOD | {"top_ids": [[], [], [5, 9999], [6, 7]]}, "outside the model's vocabulary"),
        (GOOD | {"top_log_probs": [[], [], [2.5, 1.0], [-1.0, -2.0]]}, "no log-probabilities"),
        (GOOD | {"labels": [IGNORE, 4, 5, 6]}, "no log-probabilities"),  # `score` has left zeros there
        (GOOD | {"top_ids": [[], [], [], [6]], "top_log_probs": [[], [], [], [-1.0]]}, "no entry for a target"),
        (GOOD | {"top_ids": [1, 2, 3, 4]}, "lists of integers"),
    ],
)
def test_a_row_whose_entries_cannot_be_right_is_refused(model, tmp_path, save, row, message):
    source = save(tmp_path / f"rows.{save.__name__}", [row])
    with pytest.raises(PackingError, match=message):
        epoch_of(config_of(model, source, train=DISTILL))


def test_only_distillation_with_no_teacher_reads_the_columns_and_it_needs_them(model, corpus, tmp_path):
    source = parquet(tmp_path / "rows.parquet", [GOOD])
    for train in ({}, DISTILL | {"teacher": str(model)}):
        packs, _ = epoch_of(config_of(model, source, train=train))
        assert TOP_IDS not in packs.columns
    with pytest.raises(PackingError, match=r"lacks the columns of rows with a teacher's top k.*train.teacher"):
        spec_of(config_of(model, corpus, train=DISTILL))
    with pytest.raises(PackingError, match=r"train.temperature=2 needs train.teacher"):
        load_config(config_of(model, source, train=DISTILL | {"temperature": 2}))
