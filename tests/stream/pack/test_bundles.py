"""Packs that are measured in computed tokens: pairs, groups, and the parts of groups that are too large."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packing
from packing.core.columns import GROUP_KEYS
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs
from packing.engine.random_packs import fullest_step
from packing.engine.settings import EngineSettings
from packing.stream.batching.cost import Cost
from packing.stream.batching.steps import split_step
from packing.stream.branch import branch_cursor
from packing.stream.pack.bundles import _cheapest_cuts
from packing.stream.pack.output import packs_table, split_into_rows
from tests.checkpoint.stored import stored_and_read
from tests.formats.chats import jsonl
from tests.support import config_of, epoch_of, segments_of, spec_of, steps_of, write

ANSWERS = 8


def answered_prompts(path, prompts, prompt_tokens, answer_tokens, answers=ANSWERS):
    """Write a row for each answer, in a random order. Each of the two sizes is a number or a range."""
    rng = np.random.default_rng(0)

    def draw(size):
        return rng.integers(2, 320, rng.choice(np.atleast_1d(size))).tolist()

    rows = [(prompt, draw(answer_tokens)) for prompt in map(draw, [prompt_tokens] * prompts) for _ in range(answers)]
    order = rng.permutation(len(rows))
    return write(
        path / "rows.parquet",
        input_ids=[rows[row][0] + rows[row][1] for row in order],
        labels=[[IGNORE] * len(rows[row][0]) + rows[row][1] for row in order],
        question=order // answers,
    )


def with_long_context(model):
    return {"name": str(model), "overrides": {"max_position_embeddings": 32768}}


def computed(packs):
    """Count the nodes of the segments' trie."""
    nodes = {}
    for _, ids, _ in segments_of(packs):
        node = 0
        for token in ids:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def each_pack(packs):
    return [packs.slice(pack, pack + 1) for pack in range(len(packs))]


def micro_batches_of(spec, share, packs_per_step=4, ranks=1, **settings):
    settings = EngineSettings(spec.packing.seq_len, share_prefixes=share, limits=spec.limits, **settings).untuned()
    steps = steps_of(spec, packs_per_step)
    parts = [part for step in steps for part in split_step(step, ranks, Cost(1, 0), settings.batching(share))]
    return [packs for part in parts for packs in part.micro_batches]


def saving_of(micro_batches):
    return sum(len(packs.ids) for packs in micro_batches) / sum(map(computed, micro_batches))


@pytest.mark.parametrize("packer", ["fair", "best_fit", "in_order", "wrap"])
def test_a_group_lies_in_one_pack_and_pays_for_its_prompt_once(model, tmp_path, packer):
    source = answered_prompts(tmp_path, 60, range(10, 40), range(2, 5))
    config = config_of(model, source, seq_len=256, packing=packer)
    packs, _ = epoch_of(config)
    questions = pq.read_table(source)["question"].to_numpy()
    assert sorted(packs.origins["row"]) == list(range(60 * ANSWERS))
    assert sum(len(set(questions[pack.origins["row"]])) for pack in each_pack(packs)) == 60
    sizes = [computed(pack) for pack in each_pack(packs)]
    assert max(sizes) <= 256 and np.mean(sizes) > 0.8 * 256
    assert packing.inspect(config)["fill"] == pytest.approx(np.mean(sizes) / 256, abs=0.01)


@pytest.mark.parametrize(("prompt", "seq_len"), [(540, 2048), (640, 4096), (1500, 4096), (3000, 8192)])
def test_the_defaults_keep_the_saving_whatever_the_size_of_a_group(model, tmp_path, prompt, seq_len):
    source = answered_prompts(tmp_path, 9, prompt, prompt * 3 // 32)  # 5.0 times fewer tokens are possible
    spec = spec_of(config_of(with_long_context(model), source, seq_len="auto"))
    assert spec.packing.seq_len == seq_len
    assert saving_of(micro_batches_of(spec, share=True)) > 4.9


def test_the_parts_of_a_divided_group_are_joined_again_within_a_step(model, tmp_path):
    spec = spec_of(config_of(model, answered_prompts(tmp_path, 16, 150, 15), seq_len=205))
    assert max(computed(pack) for step in steps_of(spec) for pack in each_pack(step.packs)) <= 205
    assert 2.3 < saving_of(micro_batches_of(spec, share=True, packs_per_step=8, forward_tokens=None)) < 2.4
    assert saving_of(micro_batches_of(spec, share=True, packs_per_step=8)) > 4.2  # of 4.9


def test_a_tree_is_divided_between_its_branches(model, tmp_path):
    stems = [[2] * 10 + [stem] * 30 for stem in (3, 4, 5)]
    rows = [stem + [leaf] * 5 for leaf in (6, 7, 8) for stem in stems]
    source = write(tmp_path / "a.parquet", input_ids=rows, tree=["a"] * len(rows))
    packs, _ = epoch_of(config_of(model, {"path": source, "group_by": "tree"}, seq_len=90))
    assert [computed(pack) for pack in each_pack(packs)] == [55] * 3


@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=1, max_size=7), st.integers(6, 12))
def test_no_other_cuts_compute_fewer_tokens(documents, capacity):
    documents.sort()

    def sizes_of(edges):
        parts = [documents[start:stop] for start, stop in itertools.pairwise(edges)]
        return [len({tuple(ids[: size + 1]) for ids in part for size in range(len(ids))}) for part in parts]

    def cost_of(edges):
        return sum(sizes_of(edges)) + len(edges) if max(sizes_of(edges)) <= capacity else np.inf

    count = len(documents)
    lengths = np.array([len(ids) for ids in documents])
    shared = np.array([0] + [lengths[at : at + 2].sum() - sizes_of([at, at + 2])[0] for at in range(count - 1)])
    all_cuts = [cuts for size in range(count) for cuts in itertools.combinations(range(1, count), size)]
    best = min(cost_of([0, *cuts, count]) for cuts in all_cuts)
    assert cost_of(_cheapest_cuts(lengths, lengths, shared, capacity)) == best


def test_identical_rows_do_not_make_a_pack_of_any_size(model, tmp_path):
    source = write(tmp_path / "a.parquet", input_ids=[[5] * 16] * 3000, same=[1] * 3000)
    spec = spec_of(config_of(model, {"path": source, "group_by": "same"}))
    for share, most_tokens in ((True, 8 * 64), (False, 64)):
        sizes = [len(packs.ids) for packs in micro_batches_of(spec, share, forward_tokens=None)]
        assert max(sizes) == most_tokens and sum(sizes) == 3000 * 16


def test_the_repeats_of_a_small_source_are_not_one_group(model, tmp_path):
    small = {"path": answered_prompts(tmp_path, 4, 30, 3), "weight": 1}
    large = {"path": write(tmp_path / "large.parquet", input_ids=[[5] * 60] * 100), "weight": 1}
    packs, _ = epoch_of(config_of(model, small, large))
    assert (packs.origins["source"] == 0).sum() > 4 * 4 * ANSWERS
    assert all(len(np.unique(pack.origins)) == len(pack.origins) for pack in each_pack(packs))


@pytest.mark.parametrize("share", [True, False])
def test_a_whole_group_overfills_one_pack_and_runs_in_micro_batches_of_the_usual_size(model, tmp_path, share):
    config = config_of(model, answered_prompts(tmp_path, 12, 4, range(10, 30)), whole_groups=True)
    spec = spec_of(config)  # such groups save less than a fifth
    for step in steps_of(spec, 1):
        assert list(Counter(step.packs.columns[GROUP_KEYS].tolist()).values()) == [ANSWERS]
    micro_batches = micro_batches_of(spec, share, ranks=3, forward_tokens=64)
    assert max(computed(packs) if share else len(packs.ids) for packs in micro_batches) <= 64
    assert sum(len(packs.lengths) for packs in micro_batches) == 12 * ANSWERS
    assert packing.inspect(config)["fill"] == 1

    with pytest.raises(PackingError, match="whole_groups, it cannot be split"):
        epoch_of(config | {"data": config["data"] | {"seq_len": 16, "overlong": "split"}})
    with pytest.raises(PackingError, match="needs groups, and none are known of the source 'text'"):
        spec_of(config_of(model, write(tmp_path / "text.parquet", text=["a b"]), whole_groups=True))


@pytest.mark.parametrize(("prompt", "answer", "packs"), [(1100, 200, 6), (100, 1900, 6), (600, 20, 2)])
def test_a_pair_whose_sides_fit_is_kept_whole_and_memory_is_planned_for_it(model, tmp_path, prompt, answer, packs):
    rows = [{"prompt": str(row) * prompt, "chosen": "8" * answer, "rejected": "9" * answer} for row in range(6)]
    source = jsonl(tmp_path / "a.jsonl", rows)
    config = config_of(with_long_context(model), source, seq_len="auto", train={"objective": "dpo"})
    spec = spec_of(config)
    assert spec.packing.seq_len == 2048 and spec.epoch.packs == packs
    epoch, _ = epoch_of(config)
    assert len(epoch) == packs and epoch.lengths.tolist() == [prompt + answer + 1] * 12

    planned = fullest_step(EngineSettings(2048, packs_per_step=1, limits=spec.limits).untuned(), ranks=1)
    assert len(planned) == 2
    for micro_batch in micro_batches_of(spec, share=False):
        assert len(micro_batch.ids) <= 2048 or micro_batch.num_examples == 1
        assert len(micro_batch.ids) <= len(planned[0].ids)


def test_a_resume_and_a_branch_go_on_from_inside_a_divided_list_of_answers(model, tmp_path):
    rows = [{"prompt": f"{row:02}" * 20, "completions": [str(answer) * 9 for answer in range(6)]} for row in range(9)]
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows))
    spec = spec_of(config)
    steps = list(steps_of(spec, 2))
    cursor = stored_and_read(steps[1].info.cursor)
    assert cursor.begun
    assert [step.info for step in steps_of(spec, 2, cursor=cursor)] == [step.info for step in steps[2:]]

    other = spec_of(config | {"data": config["data"] | {"seq_len": 80}})
    branch = list(steps_of(other, 2, cursor=branch_cursor(other, cursor, spec.names, [0])))
    everything, with_branch = (Packs.join([step.packs for step in run]) for run in (steps, steps[:2] + branch))
    assert sorted(segments_of(with_branch)) == sorted(segments_of(everything))


def test_batches_have_the_steps_of_training_in_micro_batches_of_whole_segments(model, tmp_path):
    config = config_of(model, answered_prompts(tmp_path, 12, 20, 4), train={"packs_per_step": 4})
    steps = list(packing.Batches(config))
    assert [step.digest for step in steps] == [step.info.digest for step in steps_of(spec_of(config))]
    sizes = [batch["input_ids"].numel() for step in steps for batch in step.batches]
    assert max(sizes) <= 64 and sum(sizes) == 12 * ANSWERS * 24


def test_a_packed_dataset_has_rows_of_seq_len_and_is_trained_on_with_the_groups_saving(model, tmp_path):
    texts = write(tmp_path / "texts.parquet", input_ids=[[row] * 9 for row in range(2, 99)])
    config = config_of(model, answered_prompts(tmp_path, 60, 32, 3), texts)
    spec = spec_of(config)
    packs, _ = epoch_of(config)
    rows = split_into_rows(packs, spec)
    assert rows.pack_tokens.max() <= 64 < packs.pack_tokens.max()
    pq.write_table(packs_table(rows, spec.sources), tmp_path / "packed.parquet")

    again = spec_of(config_of(model, tmp_path / "packed.parquet", block_bytes=20_000))
    read_back = Packs.join([step.packs for step in steps_of(again)])
    assert sorted(segment[1:] for segment in segments_of(read_back)) == sorted(s[1:] for s in segments_of(packs))
    assert saving_of(micro_batches_of(again, True)) > 0.98 * saving_of(micro_batches_of(spec, True)) > 3
    prompts_by_key = defaultdict(set)
    for key, (_, ids, _) in zip(read_back.columns[GROUP_KEYS].tolist(), segments_of(read_back), strict=True):
        prompts_by_key[key].add(tuple(ids[:32]))
    assert Counter(map(len, prompts_by_key.values())) == {1: 60, 97: 1}

    ungrouped = spec_of(config_of(model, {"path": str(tmp_path / "packed.parquet"), "group_by": "none"}))
    assert sum(step.info.packs for step in steps_of(ungrouped)) == len(rows)
