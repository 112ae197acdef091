"""What both released commits stored with stream 1, which today's code cannot read in the same order."""

import json
import re
from collections import Counter
from itertools import pairwise

import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.upgrade import OTHER_ORDER, PACKED_AGAIN
from packing.storage.location import Location
from packing.stream.cursor import Cursor
from packing.stream.read.opening import open_sources
from packing.stream.settings import Conventions
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from tests.checkpoint.stored import enter_copy, expected_of, told
from tests.formats.chats import jsonl
from tests.support import config_of, documents_of, epoch_of, segments_of, spec_of, steps_of
from tests.training.ranks import Run, job_of, weights_of

EXPECTED = expected_of("upgraded")
FIRST_NUMBER_BY_FILE = {"long": 0, "short": 1000, "shard": 2000}  # each text begins with this plus its row


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    return enter_copy("upgraded", tmp_path, monkeypatch)


@pytest.fixture
def released(tmp_path, monkeypatch):
    return enter_copy("released", tmp_path, monkeypatch)


def newest(name):
    return checkpoints.newest(Location.of(name))


def count_rows(rows_by_step):
    """Count each (source, row) in steps of expected.json."""
    return Counter((source, row) for rows in rows_by_step for source, row in rows)


def rows_in(steps):
    return Counter((source, row) for step in steps for source, _, row in step.packs.origins.tolist())


def rows_to_end_of_epoch(job):
    """Count the rows that the job goes on to read in its current epoch."""
    cursor = job.cursor_of(newest(job.config.run.dir))
    return rows_in(steps_of(job.spec, job.config.train.packs_per_step, cursor.address.epoch + 1, cursor))


def resumed_batches(config, state_file):
    batches = packing.Batches(config)
    batches.load_state_dict(json.loads(state_file.read_text()))
    return batches


def documents_in(steps):
    """List the ids and labels of each document in steps of `Batches`."""
    documents = []
    for step in steps:
        for batch in step.batches:
            positions = batch["position_ids"][0].tolist()
            edges = [index for index, position in enumerate([*positions, 0]) if position == 0]
            for start, stop in pairwise(edges):
                documents.append((batch["input_ids"][0, start:stop].tolist(), batch["labels"][0, start:stop].tolist()))
    assert documents
    return documents


def rows_of_batches_to_end_of_epoch(name, folder):
    """Count the rows that `Batches` gives after a stored state. They are known by the numbers in their texts."""
    batches = resumed_batches(f"{name}.yaml", folder / f"{name}_state.json")
    epoch = batches.state_dict()["cursor"]["address"]["epoch"] + 1
    names = [source["name"] for source in batches.state_dict()["stream"]["sources"]]
    source_by_first_number = {FIRST_NUMBER_BY_FILE[name]: index for index, name in enumerate(names)}
    tokenizer = AutoTokenizer.from_pretrained("../v1/model")
    rows = Counter()
    for ids, _ in documents_in(step for step in batches if step.epoch == epoch):
        number = int(tokenizer.decode(ids, skip_special_tokens=True).split()[0])
        row = number % 1000
        rows[source_by_first_number[number - row], row] += 1
    return rows


def assert_nothing_lost_and_at_most_a_window_twice(rows_by_step, windows, stopped_after, rows_after_upgrade):
    """Compare the rest of the epoch with what the release read in it. The first two are as in expected.json."""
    epoch, _ = window = windows[stopped_after - 1]
    steps = range(len(rows_by_step))
    last_step_of_epoch = next(step for step in steps if windows[step][0] > epoch)
    by_release = count_rows(rows_by_step[: last_step_of_epoch + 1])
    before = count_rows(rows_by_step[:stopped_after])
    in_all = before + rows_after_upgrade

    for source in {source for source, _ in by_release}:
        rows = [row for row in by_release if row[0] == source]
        whole_passes = min(by_release[row] for row in rows)
        assert min(in_all[row] for row in rows) >= whole_passes >= 1

    steps_of_window = [step for step in steps if window in windows[max(step - 1, 0) : step + 1]]
    rows_in_window = count_rows(rows_by_step[step] for step in steps_of_window).total()
    assert rows_in_window < before.total()  # or starting the run again would pass too
    assert 0 < in_all.total() - by_release.total() <= rows_in_window


@pytest.mark.parametrize("name", ["windows", "weighted"])
def test_a_run_loses_no_row_and_repeats_at_most_a_window(upgraded, capsys, name):
    expected = EXPECTED[name]
    rows = rows_to_end_of_epoch(job_of(f"{name}.yaml"))
    assert_nothing_lost_and_at_most_a_window_twice(
        expected["rows"], expected["windows"], expected["stopped_after"], rows
    )
    assert OTHER_ORDER in told(capsys)


def test_so_does_a_branch_that_the_release_made(upgraded):
    parent = EXPECTED["windows"]
    branch = EXPECTED["windows_branch"]
    parent_steps = parent["stopped_after"]
    assert_nothing_lost_and_at_most_a_window_twice(
        parent["rows"][:parent_steps] + branch["rows"],
        [[0, -1]] * parent_steps + branch["windows"],
        branch["stopped_after"],
        rows_to_end_of_epoch(job_of("windows_branch.yaml")),
    )


@pytest.mark.parametrize(("name", "item"), [("windows",) * 2, ("weighted",) * 2, ("in_order", "in_order_state")])
def test_so_does_a_state_of_batches(upgraded, capsys, name, item):
    expected = EXPECTED[item]
    rows = rows_of_batches_to_end_of_epoch(name, upgraded)
    assert_nothing_lost_and_at_most_a_window_twice(
        expected["rows"], expected["windows"], expected["stopped_after"], rows
    )
    assert OTHER_ORDER in told(capsys)


def test_a_state_that_was_saved_after_the_upgrade_goes_on_exactly_and_in_silence(upgraded, capsys):
    digests = [step.digest for step in resumed_batches("continued.yaml", upgraded / "continued_state.json")]
    first = resumed_batches("continued.yaml", upgraded / "continued_state.json")
    assert next(iter(first)).number == 5
    assert OTHER_ORDER in told(capsys)

    second = packing.Batches("continued.yaml")
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert len(digests) == 4
    assert [step.digest for step in second] == digests[1:]
    assert OTHER_ORDER not in told(capsys)


def test_a_state_goes_on_with_a_file_that_a_new_stream_would_refuse(released):
    batches = packing.Batches("mixture.yaml")
    with pytest.raises(packing.PackingError, match=r"cp1252\.csv is not UTF-8"):
        next(iter(batches))
    batches.load_state_dict(json.loads((released / "batches_state.json").read_text()))
    assert next(iter(batches)).number > 1


def assert_holds_out_the_same_rows(job, name):
    held_out = count_rows([EXPECTED[name]["held_out"]])
    assert rows_in(steps_of(job.evaluation)) == held_out
    two_epochs = rows_in(steps_of(job.spec, 8, 2, job.start))
    assert two_epochs and not two_epochs.keys() & held_out.keys()


@pytest.mark.parametrize("name", ["windows", "continued"])
def test_held_out_rows_stay_held_out_after_another_resume_and_in_branches(upgraded, capsys, name):
    config = f"{name}.yaml"
    branch = ("run.dir=twig", f"run.branch_from={name}", "data.block_bytes=777")
    assert_holds_out_the_same_rows(job_of(config), name)
    assert_holds_out_the_same_rows(job_of(config, *branch), name)
    assert_holds_out_the_same_rows(job_of(config, *branch, "run.skip_steps=1"), name)

    Run(config, upgraded / name, stop_at=EXPECTED[name]["stopped_after"] + 1)
    capsys.readouterr()
    assert_holds_out_the_same_rows(job_of(config), name)
    assert OTHER_ORDER not in told(capsys)

    Run(config, upgraded / "twig", *branch[1:], stop_at=EXPECTED[name]["stopped_after"] + 2)
    assert_holds_out_the_same_rows(job_of(config, *branch), name)

    new_run = job_of(config, "run.dir=new")  # which chooses them by their content
    assert rows_in(steps_of(new_run.evaluation)) != count_rows([EXPECTED[name]["held_out"]])


def test_a_branch_may_drop_and_add_sources(upgraded):
    (upgraded / "data/long.parquet").unlink()
    sources = "data.sources=[data/chats.jsonl, data/short.parquet]"
    job = job_of("windows.yaml", "run.dir=twig", "run.branch_from=windows", sources, "data.chat_template=alpaca")
    rows = rows_in(steps_of(job.spec, 8, 1, job.start))
    expected = EXPECTED["windows"]
    short_rows = {row for row in count_rows(expected["rows"]) if row[0] == 1}
    unread = short_rows - count_rows(expected["rows"][: expected["stopped_after"]]).keys()
    assert unread and unread < {row for row in rows if row[0] == 1} < short_rows


@pytest.mark.parametrize("name", ["weighted", "windows_branch", "continued", "continued_dpo"])
def test_a_schedule_in_steps_keeps_its_learning_rates_also_after_another_resume(upgraded, capsys, name):
    expected = EXPECTED[name]
    step = expected["stopped_after"] + 1
    run = Run(f"{name}.yaml", upgraded / name, stop_at=step)
    assert run["lr"] == expected["lr"][:step]
    assert run["batch_digest"][: step - 1] == expected["batch_digest"][: step - 1]
    for schedule in (run.job.schedule, job_of(f"{name}.yaml").schedule):
        assert [schedule.rate(Cursor(step=done)) for done in range(step, len(expected["lr"]))] == expected["lr"][step:]
    assert not re.search("The schedule was|The learning rate of", told(capsys))


def test_such_a_schedule_grows_with_the_limit_and_follows_tokens_once_a_branch_resizes_the_step(upgraded, capsys):
    steps = newest("weighted").record.schedule.steps
    assert job_of("weighted.yaml", "run.dir=new").schedule.in_tokens
    longer = job_of("weighted.yaml", "train.max_tokens=42000").schedule
    assert not longer.in_tokens and longer.steps > 1.5 * steps
    assert f"The schedule was {steps} steps long and is now {longer.steps}." in told(capsys)
    assert job_of(
        "weighted.yaml", "run.dir=twig", "run.branch_from=weighted", "train.packs_per_step=24"
    ).schedule.in_tokens


@pytest.mark.parametrize("name", ["windows", "continued", "continued_dpo"])
def test_weights_optimizer_and_counters_carry_over(upgraded, name):
    """A step at the learning rate 0, whose gradient is clipped to nothing, only decays Adam's moments."""
    before = weights_of(name)
    old_cursor = json.loads((newest(name).folder / "checkpoint.json").read())["cursor"]
    step = old_cursor["step"] + 1
    run = Run(f"{name}.yaml", upgraded / name, "train.lr=0", "train.max_grad_norm=1e-20", stop_at=step)

    after = weights_of(name)
    assert after.keys() == before.keys()
    kinds = Counter()
    for key, tensor in before.items():
        kind = next((part for part in ("exp_avg_sq", "exp_avg", "step") if part in key.split("/")), "weight")
        kinds[kind] += 1
        expected = {"weight": tensor, "exp_avg": 0.9 * tensor, "exp_avg_sq": 0.999 * tensor, "step": tensor + 1}[kind]
        torch.testing.assert_close(after[key], expected, rtol=1e-6, atol=1e-15)
    assert kinds["weight"] >= kinds["exp_avg"] == kinds["exp_avg_sq"] > 0

    cursor = newest(name).cursor
    assert cursor.step == step
    assert cursor.tokens == sum(run["tokens"])
    assert cursor.documents == sum(run["documents"])
    assert cursor.target_tokens == sum(run["target_tokens"])
    assert cursor.counts[0].rows > old_cursor["counts"][0]["rows"]


def test_the_evaluation_loss_of_unchanged_weights_is_what_the_release_measured(upgraded):
    run = Run("continued.yaml", upgraded / "continued", "train.lr=0", stop_at=6)
    at_step_2, at_step_4 = EXPECTED["continued"]["eval_loss"][:2]
    assert run["eval_loss"] == pytest.approx([at_step_2, at_step_4, at_step_4], rel=1e-5)


def test_an_earlier_checkpoint_is_upgraded_too_if_the_newest_is_damaged(upgraded):
    whole = Run("continued.yaml", upgraded / "continued", "run.keep_checkpoints=2")
    tensors = upgraded / "continued/checkpoints/step-00000008/__0_0.distcp"
    tensors.write_bytes(tensors.read_bytes()[::-1])  # only the workers read a file's content
    again = Run("continued.yaml", upgraded / "continued", "run.keep_checkpoints=2")
    assert "Resuming after step 4," in again.notices
    assert again["batch_digest"] == whole["batch_digest"]


def test_auto_keeps_the_packer_that_the_run_began_with(upgraded):
    assert job_of("windows.yaml").saved_config["data"]["packing"] == "best_fit"
    assert job_of("windows.yaml", "run.dir=twig", "run.branch_from=windows").spec.packing.packer == "best_fit"
    assert job_of("windows.yaml", "run.dir=new").spec.packing.packer == "fair"


# It drops the reasoning of every answer but the last, as Qwen3's does.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("knows_reasoning", [True, False])
def test_auto_reasoning_keeps_each_chat_whole_as_the_template_renders_it(upgraded, knows_reasoning):
    messages = []
    for thought in ("first thought", "second thought"):
        messages.append({"role": "user", "content": "the cat"})
        messages.append({"role": "assistant", "content": "a dog", "reasoning_content": thought})
    (upgraded / "reasoning.jinja").write_text(REASONING_TEMPLATE)
    file = jsonl(upgraded / "thoughts.jsonl", [{"messages": messages}])
    template = "reasoning.jinja" if knows_reasoning else None
    tree = config_of("../released/models/llama", file, seq_len=512, chat_template=template)
    config = packing.load_config(tree)
    conventions = newest("continued").record.stream.conventions
    assert conventions != Conventions(auto_seq_len=conventions.auto_seq_len)

    pretrained = load_pretrained(config)
    spec = make_spec(config.data, open_sources(config.data), pretrained, conventions)
    ((_, ids, _),) = segments_of(next(steps_of(spec)).packs)
    text = pretrained.tokenizer.decode(ids)
    assert "first thought" not in text
    assert ("second thought" in text) == knows_reasoning
    assert len(documents_of(tree)) == (2 if knows_reasoning else 1)  # in a new run


@pytest.mark.parametrize("name", ["windows", "continued"])
def test_trace_says_which_release_can_replay_an_old_step_and_replays_the_new_ones(upgraded, name):
    last_old_step = EXPECTED[name]["stopped_after"]

    def assert_old_steps_are_refused():
        for step in (1, last_old_step):
            with pytest.raises(packing.PackingError, match=rf"Step {step} .* packing 0\.1\.0 \(commit 239e330\)"):
                packing.trace(name, step)

    assert_old_steps_are_refused()
    run = Run(f"{name}.yaml", upgraded / name, stop_at=last_old_step + 2)
    assert_old_steps_are_refused()
    for step in (last_old_step + 1, last_old_step + 2):
        assert packing.trace(name, step)["batch_digest"] == run["batch_digest"][step - 1]


@pytest.mark.parametrize("name", ["windows", "continued_dpo", "text"])
def test_a_report_is_made_of_an_old_run(upgraded, name):
    report = packing.report(name)
    assert report["steps"] == len((upgraded / name / "metrics.jsonl").read_text().splitlines())
    assert "data:image/png" in report._repr_html_()


@pytest.mark.parametrize(
    "name", ["mixture", "branch", "lora_dense", "lora_moe", "vision", "vision_llama4", "row_function"]
)
def test_a_run_of_the_first_release_exports_the_same_tensors_before_and_after_it_is_finished(released, name):
    expected = expected_of("released")[name]
    checkpoint = newest(name)

    def assert_exports_the_same_tensors(label):
        for kind in ("model", "adapter") if "adapter_tensors" in expected else ("model",):
            out = released / f"{label}-{kind}"
            packing.export(name, out=out, adapter=kind == "adapter")
            (file,) = out.glob("*.safetensors")
            assert sorted(safe_open(file, "pt").keys()) == expected[f"{kind}_tensors"]

    if "adapter_tensors" not in expected:  # LoRA's base has moved, and only a resumed run records where to
        assert_exports_the_same_tensors("old")
    run = Run(f"{name}.yaml", released / name)
    assert f"Resuming after step {expected['stopped_after']}," in run.notices
    assert run["step"] == [1, 2, 3, 4, 5, 6]
    assert run["lr"][checkpoint.step] == checkpoint.record.schedule.next_rate
    if "eval_loss" in expected:  # the held-out rows are the same
        assert len(run["eval_target_tokens"]) == 3 and len(set(run["eval_target_tokens"])) == 1
    assert_exports_the_same_tensors("new")


def test_a_packed_dataset_gives_the_same_batches_and_a_cache_misses(tmp_path, monkeypatch):
    folder = enter_copy("v1", tmp_path, monkeypatch)
    digests = json.loads((folder / "digests.json").read_text())
    packed = spec_of(config_of("model", "packed", shuffle=False, seq_len=32))
    assert [step.info.digest for step in steps_of(packed, 2)][: len(digests)] == digests

    _, counts = epoch_of("config.yaml")
    assert (counts.cache_hits, counts.cache_misses) == (0, 24)
    assert "Resuming after step 3," in Run("config.yaml", folder / "run").notices


@pytest.mark.parametrize("name", ["calls", "flags"])
def test_rows_whose_tokens_the_first_release_got_wrong_go_on_with_the_right_ones(tmp_path, monkeypatch, name):
    folder = enter_copy("corrected", tmp_path, monkeypatch)
    tokenizer = AutoTokenizer.from_pretrained("../released/models/llama")
    documents = documents_in(resumed_batches(f"{name}.yaml", folder / f"{name}_state.json"))
    right_documents = documents_of(f"{name}.yaml")
    assert [document for document in documents if document not in right_documents] == []

    def questions_in(sequences):
        turns = (turn for ids in sequences for turn in tokenizer.decode(ids).split("user\n")[1:])
        return {turn.split("<|im_end|>")[0] for turn in turns}

    unread = questions_in(pack for step in expected_of("corrected")[name]["input_ids"][4:] for pack in step)
    assert len(unread) > 40
    assert unread <= questions_in(ids for ids, _ in documents)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_an_unfinished_pack_is_made_again_and_has_every_row_once(released, capsys):
    manifest = packing.pack("pack.yaml", "data.actors=1", out=released / "unfinished")
    assert PACKED_AGAIN in told(capsys)
    assert manifest["tokens"] == expected_of("released")["unfinished"]["manifest"]["tokens"]

    def segments_in(folder):
        table = pq.read_table(released / folder).to_pydict()
        packs = zip(table["sources"], table["rows"], table["seq_lengths"], strict=True)
        return sorted(segment for pack in packs for segment in zip(*pack, strict=True))

    assert segments_in("unfinished") == segments_in("packed")
