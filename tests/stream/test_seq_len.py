"""`data.seq_len: auto`, and the refusal of a stream that would lose many targets."""

import json

import pyarrow.parquet as pq
import pytest

import packing
from packing.core.errors import PackingError
from packing.stream.pack.output import packs_table
from packing.stream.remarks import refuse_losses
from tests.formats.chats import chat_config, exchange, jsonl, say
from tests.support import config_of, epoch_of, spec_of, write
from tests.training.ranks import job_of


def prompted(path, *lengths):
    """Write token rows of these lengths. All but the first two tokens of each are targets."""
    labels = [[-100, -100] + [5] * (length - 2) for length in lengths]
    return write(path, input_ids=[[5] * length for length in lengths], labels=labels)


def with_context(model, positions):
    return {"name": str(model), "overrides": {"max_position_embeddings": positions}}


@pytest.mark.parametrize(
    ("longest", "context", "seq_len"),
    [(9, 99_999, 2048), (2048, 99_999, 2048), (2049, 99_999, 4096), (40_000, 99_999, 32_768), (9, 1024, 1024)],
)
def test_auto_fits_the_longest_example_within_the_context_and_32768(model, tmp_path, longest, context, seq_len):
    source = prompted(tmp_path / "a.parquet", 5, longest)
    assert spec_of(config_of(with_context(model, context), source, seq_len="auto")).packing.seq_len == seq_len


def test_auto_does_not_grow_for_text_or_for_a_row_with_no_target(model, tmp_path):
    text = write(tmp_path / "a.parquet", input_ids=[[5] * 3000])
    unlabelled = write(tmp_path / "b.parquet", input_ids=[[5] * 3000, [5] * 3], labels=[[-100] * 3000, [5] * 3])
    assert spec_of(config_of(model, text, unlabelled, seq_len="auto")).packing.seq_len == 2048


@pytest.mark.parametrize("targets", ["assistant", "all"])
def test_auto_keeps_all_of_a_long_chat(model, tmp_path, targets):
    source = jsonl(tmp_path / "a.jsonl", [{"messages": exchange(*["77777777", "88888888"] * 60)}])
    _, counts = epoch_of(chat_config(model, source, seq_len="auto", targets=targets))
    assert 2048 < counts.tokens == counts.input_tokens


def test_a_pair_needs_room_for_both_sides_and_loses_the_targets_of_both(model, tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "8" * 1500, "rejected": "9" * 1500}])
    _, counts = epoch_of(config_of(model, source, seq_len="auto", train={"objective": "dpo"}))
    assert counts.tokens == counts.input_tokens
    short = config_of(model, source, seq_len=1000, train={"objective": "dpo"})
    (loss,) = spec_of(short).remarks.losses
    assert loss.share == pytest.approx(1 - epoch_of(short)[1].target_tokens / counts.target_tokens)


def test_every_command_finds_the_length_that_the_evaluation_data_needs(model, tmp_path):
    source = prompted(tmp_path / "a.parquet", *[1000] * 40)
    evaluation = [prompted(tmp_path / "b.parquet", 3000)]
    config = config_of(model, source, seq_len="auto", eval=evaluation, run={"dir": str(tmp_path / "run")})
    job = job_of(config)
    assert job.saved_config["data"]["seq_len"] == job.evaluation.packing.seq_len == 4096
    assert job.saved_config["train"]["packs_per_step"] == 4  # as many tokens as 8 packs of 2,048
    assert job_of(config, "train.packs_per_step=8").config.train.packs_per_step == 8

    inspected = packing.inspect(config)
    assert inspected["seq_len"] == 4096
    assert len(list(packing.Batches(config))) == inspected["steps_per_epoch"] == job.schedule.steps == 3
    assert packing.inspect(config, row="b:0")["tokens"] == 3000
    with pytest.raises(PackingError, match=r"forward_tokens is below data.seq_len.*auto is 4096"):
        job_of(config, "train.forward_tokens=2048")


def test_auto_fits_a_row_that_is_held_out(model, tmp_path):
    config = config_of(model, prompted(tmp_path / "a.parquet", 3000, *range(3, 30)), seq_len="auto", holdout=0.5)
    specs = [spec_of(config | {"data": config["data"] | {"seed": seed}}) for seed in range(4)]
    assert {spec.estimates[0].tokens > 3000 for spec in specs} == {True, False}
    assert {spec.packing.seq_len for spec in specs} == {4096}


@pytest.mark.parametrize("packed_at", [100, 3000])
def test_auto_is_the_length_that_the_data_was_packed_at(model, tmp_path, packed_at):
    config = config_of(model, prompted(tmp_path / "a.parquet", 20, 30), seq_len=packed_at)
    folder = tmp_path / "packed"
    folder.mkdir()
    pq.write_table(packs_table(epoch_of(config)[0], spec_of(config).sources), folder / "part-000000-000000.parquet")
    (folder / "_manifest.json").write_text(json.dumps({"seq_len": packed_at, "sources": {"a": {}}}))
    assert spec_of(config_of(model, folder, seq_len="auto")).packing.seq_len == packed_at


def test_a_source_that_loses_over_a_tenth_is_refused_with_both_ways_out(model, tmp_path):
    large = write(tmp_path / "large.parquet", input_ids=[[5] * 500] * 20)
    config = config_of(model, large, prompted(tmp_path / "small.parquet", 102), seq_len=91)
    message = r"'small' loses 11% of its targets.* data.seq_len=128, or .* data.overlong=truncate"
    with pytest.raises(PackingError, match=message):
        next(iter(packing.Batches(config)))
    with pytest.raises(PackingError, match=message):
        packing.dataset(config)
    assert "'small' loses 11% of its targets" in packing.inspect(config)["warnings"][0]
    for accepted in ({"seq_len": 92}, {"seq_len": 128}, {"overlong": "truncate"}):
        refuse_losses(spec_of(config | {"data": config["data"] | accepted}))


@pytest.mark.parametrize(
    ("context", "remedy"), [(1000, "seq_len=1000, or"), (500, "seq_len=1024 with a model .* 500 positions")]
)
def test_the_length_that_is_named_minds_the_models_context(model, tmp_path, context, remedy):
    spec = spec_of(config_of(with_context(model, context), prompted(tmp_path / "a.parquet", 900)))
    with pytest.raises(PackingError, match=remedy):
        refuse_losses(spec)


def test_a_source_that_would_lose_all_its_targets_is_told_the_length_too(model, tmp_path):
    source = write(tmp_path / "a.parquet", input_ids=[[5] * 100], labels=[[-100] * 99 + [5]])
    with pytest.raises(PackingError, match=r"no target tokens.* Set data.seq_len=128"):
        spec_of(config_of(model, source))


def test_a_batches_state_keeps_its_length_and_its_loss(model, tmp_path):
    config = config_of(model, prompted(tmp_path / "a.parquet", *[3000] * 9), seq_len=2048)
    state = packing.Batches(config).state_dict()
    resumed = packing.Batches(config, "data.seq_len=auto")
    resumed.load_state_dict(state)
    assert [step.target_tokens for step in resumed] == [8 * 2046, 2046]


def test_a_chat_of_many_segments_is_counted_as_one_row(model, tmp_path):
    messages = [say("user", "7777"), say("assistant", "8888", reasoning_content="9999")] * 12
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", [{"messages": messages}]), "qwen3", seq_len=128)
    packs, counts = epoch_of(config)
    assert 1 < len(packs.lengths) < 11
    assert (counts.rows, counts.truncated_rows, counts.dropped_rows, counts.dropped_tokens) == (1, 1, 0, 0)
    assert counts.input_tokens == counts.tokens + counts.truncated_tokens
