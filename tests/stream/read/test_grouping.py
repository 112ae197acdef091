"""Which sources are grouped, and that a group's rows meet in one block and on one side of the hold-out."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packing
from packing.api.load_config import load_config
from packing.core.columns import GROUP_KEYS
from packing.core.errors import PackingError
from packing.stream.branch import branch_cursor
from packing.stream.cursor import Address
from packing.stream.fingerprint import differences, fingerprint
from packing.stream.read import grouping, whole_groups
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.settings import Conventions
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.job.auto_values import resolve_auto
from tests.support import WORDS, config_of, epoch_of, spec_of, steps_of


def words(count, *seed):
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def answered(prompts, answers=4, prompt_words=40, answer_words=5):
    """Make a row for each answer, those of one prompt side by side."""
    return [
        {"prompt": f"{task} {words(prompt_words, task)}\n", "completion": words(answer_words, task, n), "task": task}
        for task in range(prompts)
        for n in range(answers)
    ]


def shuffled(rows, within=None):
    rng = random.Random(0)
    stretches = [rows[start : start + (within or len(rows))] for start in range(0, len(rows), within or len(rows))]
    return [row for stretch in stretches for row in rng.sample(stretch, len(stretch))]


def save(path, rows, row_group=None):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=row_group)
    return str(path)


def tree_of(model, *sources, **data):
    return config_of(model, *sources, **{"chat_template": "chatml", "seq_len": 512, **data})


def digests(spec, **options):
    return [step.info.digest for step in steps_of(spec, **options)]


def rows_by_block(spec, source=0):
    """List the numbers of one source's rows in each block of the first epoch."""
    return [
        [row for chunk in block.chunks if chunk.source == source for row in chunk.rows.numbers[chunk.kept].tolist()]
        for block in spec.mixture.blocks(Address(), 1)
    ]


SYSTEM = {"role": "system", "content": words(200, "system")}
ROWS = answered(30)


def as_chat(row, *before):
    return {"messages": [*before, user(row["prompt"]), assistant(row["completion"])]}


def as_ids(prompt, answer):
    return {"input_ids": [*prompt.encode(), *answer.encode()], "labels": [-100] * len(prompt) + [*answer.encode()]}


def path_in_tree(tree, first, second):
    opening = [user(f"{tree}?"), assistant(words(30, tree, first))]
    return {"messages": [*opening, user(f"{second}?"), assistant(words(10, tree, first, second))]}


GROUPED = {
    "strings": ROWS,
    "scattered": shuffled(ROWS),
    "chats after a system prompt": [as_chat(row, SYSTEM) for row in ROWS],
    "alpaca": [{"instruction": row["prompt"], "output": row["completion"]} for row in ROWS],
    "ids": [as_ids(row["prompt"], row["completion"]) for row in ROWS],
    "trees with short roots": [
        path_in_tree(tree, *branch) for tree in range(30) for branch in ("ax", "ay", "bx", "by")
    ],
}
NOT_GROUPED = {
    "a system prompt": [as_chat(row, SYSTEM) for row in answered(60, answers=1)],
    "short questions after a system prompt": [as_chat(row, SYSTEM) for row in answered(30, 2, 3, answer_words=30)],
    "a system prompt and no question": [{"messages": [SYSTEM, assistant(row["completion"])]} for row in ROWS],
    "one prompt": answered(1, answers=40),
    "a few masked prefixes": [as_ids(words(20, n % 3), words(5, n)) for n in range(300)],
    "long answers": answered(30, prompt_words=5, answer_words=40),
    "text": [{"text": row["prompt"] + row["completion"]} for row in ROWS],
    "ids with no labels": [{"input_ids": [*row["prompt"].encode()]} for row in ROWS],
}


@pytest.mark.parametrize("name", GROUPED)
def test_auto_groups_rows_with_the_same_prompt(model, tmp_path, name):
    packs, _ = epoch_of(tree_of(model, save(tmp_path / "a.parquet", GROUPED[name]), seq_len=2048))
    assert Counter(Counter(packs.column(GROUP_KEYS).tolist()).values()) == {4: 30}


@pytest.mark.parametrize("name", NOT_GROUPED)
def test_data_that_groups_would_not_help_keeps_its_batches(model, tmp_path, name):
    path = save(tmp_path / "a.jsonl", NOT_GROUPED[name])
    auto, off = (spec_of(tree_of(model, {"path": path, "group_by": key}, seq_len=2048)) for key in ("auto", "none"))
    assert auto.sources[0].group_by == "none"
    assert digests(auto) == digests(off)
    assert not differences(fingerprint(auto), off)


def test_the_targets_decide_what_a_prompt_is(model, tmp_path):
    path = save(tmp_path / "a.jsonl", GROUPED["trees with short roots"])
    for targets, expected in {"assistant": "auto", "last_turn": "none", "all": "none"}.items():
        assert spec_of(tree_of(model, path, targets=targets)).sources[0].group_by == expected


def test_an_objective_that_needs_groups_gets_them_whatever_they_save(model, tmp_path):
    path = save(tmp_path / "a.jsonl", NOT_GROUPED["long answers"])
    assert spec_of(tree_of(model, path, whole_groups=True)).sources[0].group_by == "auto"


def test_pairs_with_the_same_prompt_are_a_group(model, tmp_path):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
    packs, _ = epoch_of(tree_of(model, save(tmp_path / "a.jsonl", rows), train={"objective": "dpo"}))
    assert Counter(Counter(packs.column(GROUP_KEYS).tolist()).values()) == {4: 30}


def test_one_question_about_different_images_is_different_prompts(model, tmp_path):
    rows = [as_chat({"prompt": "What is it?", "completion": str(n)}) | {"image": f"{n // 4}.png"} for n in range(40)]
    config = load_config(tree_of(model, save(tmp_path / "a.jsonl", rows)))
    source = replace(open_sources(config.data)[0], images=True)
    (source,), _ = grouping.settle_groupings([source], config.data, Conventions())
    keys = [key for chunk in grouping.sample_whole_groups(source, 0) for key in chunk.group_keys.tolist()]
    assert [keys.index(key) for key in keys] == [n - n % 4 for n in range(40)]


def test_two_sources_have_no_group_in_common(model, tmp_path):
    packs, _ = epoch_of(tree_of(model, save(tmp_path / "a.jsonl", ROWS), save(tmp_path / "b.parquet", ROWS)))
    assert len(set(packs.column(GROUP_KEYS).tolist())) == 60


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("transform", [None, lambda row: {"text": row["text"]}, lambda row: [row, row]])
def test_a_column_names_the_groups(model, tmp_path, ending, transform):
    rows = [{"text": words(5, n), "topic": n % 5 if n < 20 else None} for n in range(24)]
    source = {"path": save(tmp_path / f"a.{ending}", rows), "group_by": "topic", "transform": transform}
    packs, _ = epoch_of(tree_of(model, source))
    rows_by_key = defaultdict(set)
    for key, row in zip(packs.column(GROUP_KEYS).tolist(), packs.origins["row"].tolist(), strict=True):
        rows_by_key[key].add(row)
    assert rows_by_key.pop(0) == {20, 21, 22, 23}
    assert sorted(map(sorted, rows_by_key.values())) == [list(range(topic, 20, 5)) for topic in range(5)]
    assert not spec_of(tree_of(model, source)).remarks.ignored
    with pytest.raises(PackingError, match=r"no column 'topics', which the source's `group_by` names.*topic"):
        spec_of(tree_of(model, source | {"group_by": "topics"}))


@pytest.fixture
def in_miniature(monkeypatch):
    """Scale the runs of row groups down as the returned data.block_bytes is, so that a small file is many buffers."""
    for name in ("_ADJACENT_RUN_BYTES", "_SCATTERED_RUN_BYTES"):
        monkeypatch.setattr(grouping, name, getattr(grouping, name) // 256)
    return (4 << 20) // 256


@pytest.mark.parametrize(
    ("name", "row_group", "scatter", "mixed"),
    [
        ("a.parquet", 50, 1, False),
        ("a.parquet", 3001, 1, True),
        ("a.jsonl", None, 1, False),
        ("a.parquet", 7, 72, False),
        ("a.jsonl", None, 72, True),
    ],
)
def test_a_group_lies_in_one_block(model, corpus, tmp_path, in_miniature, name, row_group, scatter, mixed):
    rows = shuffled(answered(1000), within=scatter)
    sources = [{"path": save(tmp_path / name, rows, row_group)}]
    if mixed:
        sources = [sources[0] | {"weight": 3, "max_epochs": 1}, {"path": str(corpus), "weight": 1}]
    blocks = rows_by_block(spec_of(tree_of(model, *sources, block_bytes=in_miniature)))
    assert len(blocks) > 40
    assert sorted(row for block in blocks for row in block) == list(range(len(rows)))
    assert max(map(len, blocks)) < 150
    parts_of_groups = sum(len({rows[row]["task"] for row in block}) for block in blocks)
    assert parts_of_groups < (1050 if scatter == 1 else 1140)


@pytest.mark.parametrize(
    ("ending", "row_group", "answers", "data"),
    [
        ("parquet", 7, 4, {}),
        ("parquet", 3, 40, {"holdout": 0.2}),  # a group covers many row groups, and exceeds a block
        ("parquet", 301, 8, {"shuffle": False}),
        ("jsonl", None, 5, {}),
    ],
)
def test_adjacent_rows_of_a_whole_group_are_never_cut(model, tmp_path, in_miniature, ending, row_group, answers, data):
    rows = answered(600 // answers, answers)
    for row in rows[:: 3 * answers]:
        row["task"] = None
    shard_rows = 199
    for first in range(0, len(rows), shard_rows):
        save(tmp_path / f"{first:03}.{ending}", rows[first : first + shard_rows], row_group)

    def tasks_by_block(**source):
        source |= {"path": str(tmp_path), "group_by": "task"}
        spec = spec_of(tree_of(model, source, block_bytes=1500, whole_groups=True, **data))
        blocks = list(spec.mixture.blocks(Address(), 1))
        resumed = spec.mixture.blocks(blocks[3].address, 1)
        assert [block.following for block in resumed] == [block.following for block in blocks[3:]]
        numbers = [
            [shard_rows * chunk.file + row for chunk in block.chunks for row in chunk.rows.numbers[chunk.kept]]
            for block in blocks
        ]
        assert max(Counter(number for block in numbers for number in block).values()) == 1
        return [Counter(rows[number]["task"] for number in block) for block in numbers]

    sizes = Counter(row["task"] for row in rows)
    whole_pass = tasks_by_block()
    for block in (*whole_pass, *tasks_by_block(max_epochs=0.63)):
        assert all(count == sizes[task] for task, count in block.items() if task is not None)
    if "holdout" not in data:
        assert sum(whole_pass, Counter()) == sizes


def test_what_would_cut_whole_groups_is_refused(model, tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", ROWS, 3)
    with pytest.raises(PackingError, match="`max_rows` of the source 'a' would draw single rows"):
        spec_of(tree_of(model, {"path": path, "max_rows": 50}, whole_groups=True))

    config = load_config(tree_of(model, path, whole_groups=True))
    begun_without = spec_of(tree_of(model, path)).conventions
    with pytest.raises(PackingError, match="in an order that may cut them"):
        make_spec(config.data, open_sources(config.data), load_pretrained(config), begun_without)

    monkeypatch.setattr(whole_groups, "_MAX_GROUP_BYTES", 500)
    with pytest.raises(PackingError, match=r"a\.parquet, row \d+: its group has over"):
        epoch_of(tree_of(model, path, whole_groups=True))


def test_groups_that_fill_the_first_look_are_not_taken_for_fixed_instructions(model, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_FIRST_LOOK_BYTES", 400 << 10)  # a row counts as 1 KiB
    path = save(tmp_path / "a.parquet", answered(12, answers=100), row_group=100)
    config = load_config(tree_of(model, path))
    (source,), _ = grouping.settle_groupings(open_sources(config.data), config.data, Conventions())
    assert source.group_by == "auto"


def test_a_huge_group_is_divided_between_blocks(model, tmp_path):
    rows = [{"text": words(20, n), "topic": n % 2} for n in range(1000)]
    source = {"path": save(tmp_path / "a.parquet", rows), "group_by": "topic"}
    assert max(map(len, rows_by_block(spec_of(tree_of(model, source, block_bytes=4000))))) < 150


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_stream_is_the_same_from_any_step_and_through_the_cache(model, tmp_path, shuffle):
    tree = tree_of(model, save(tmp_path / "a.parquet", shuffled(ROWS), 25), block_bytes=4000, shuffle=shuffle)
    spec = spec_of(tree)
    steps = list(steps_of(spec, 2, epochs=2))
    expected = [step.info.digest for step in steps]
    for number in (0, 3, len(steps) // 2):
        assert digests(spec, packs_per_step=2, epochs=2, cursor=steps[number].info.cursor) == expected[number + 1 :]

    tree["data"]["cache_dir"] = str(tmp_path / "cache")
    assert digests(spec_of(tree), packs_per_step=2, epochs=2) == expected
    tree["data"]["seed"] = 1
    assert epoch_of(tree)[1].cache_misses == 0


def test_a_branch_with_other_blocks_trains_on_each_row_once(model, tmp_path):
    path = save(tmp_path / "a.parquet", shuffled(ROWS), 25)
    before = list(steps_of(spec_of(tree_of(model, path, block_bytes=6000)), 1))[:5]
    spec = spec_of(tree_of(model, path, block_bytes=2500, seq_len=300))
    after = steps_of(spec, cursor=branch_cursor(spec, before[-1].info.cursor, spec.names, [0]))
    assert sorted(row for step in (*before, *after) for row in step.packs.origins["row"]) == list(range(len(ROWS)))


@pytest.mark.parametrize("group_by", ["auto", "task"])
def test_a_group_is_held_out_whole(model, tmp_path, group_by):
    rows = shuffled(ROWS)
    config = load_config(tree_of(model, {"path": save(tmp_path / "a.jsonl", rows), "group_by": group_by}, holdout=0.3))
    training = open_sources(config.data)
    sides = []
    for sources in (training, evaluation_sources(config.data, training)):
        spec = make_spec(config.data, sources, load_pretrained(config))
        sides.append(Counter(rows[row]["task"] for block in rows_by_block(spec) for row in block))
    trained, held = sides
    assert 3 < len(held) < 16
    assert not trained.keys() & held.keys()
    assert trained + held == dict.fromkeys(range(30), 4)


def test_a_stream_keeps_the_grouping_that_it_began_with(model, tmp_path, monkeypatch):
    tree = tree_of(model, save(tmp_path / "a.jsonl", ROWS), train={"packs_per_step": 1})
    batches = packing.Batches(tree)
    next(iter(batches))
    state = json.loads(json.dumps(batches.state_dict()))
    expected = digests(spec_of(tree), packs_per_step=1)[1:]

    monkeypatch.setattr(grouping, "WORTH_GROUPING", 1)
    assert spec_of(tree).sources[0].group_by == "none"
    resumed = packing.Batches(tree)
    resumed.load_state_dict(state)
    assert [step.digest for step in resumed] == expected

    with pytest.raises(PackingError, match="group_by was auto and is now task"):
        packing.Batches(tree, "data.sources.0.group_by=task").load_state_dict(state)


def test_the_resolved_config_shows_where_auto_found_no_groups(model, corpus, tmp_path):
    config = load_config(tree_of(model, save(tmp_path / "a.jsonl", ROWS), corpus))
    for conventions, expected in (Conventions(), ["auto", "none"]), (Conventions(auto_groups=False), ["none", "none"]):
        spec = make_spec(config.data, open_sources(config.data), load_pretrained(config), conventions)
        assert [source["group_by"] for source in resolve_auto(config, spec).saved()["data"]["sources"]] == expected
