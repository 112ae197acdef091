"""Staged runs, their branches, and what guards a long run."""

import math
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from packing.checkpoint.spikes import Spikes
from packing.sources.parquet import ParquetFile
from tests.checkpoint.stored import stored_and_read
from tests.formats.chats import jsonl
from tests.support import config_of, segments_of, sentences, spec_of, steps_of, write
from tests.training.ranks import Run, assert_identical, job_of


@pytest.fixture
def staged(model, tmp_path):
    sources = [
        {"path": write(tmp_path / "web.parquet", 20, text=sentences(200, 0, 12)), "weight": [[0, 1], [700, 0.2]]},
        {"path": write(tmp_path / "code.parquet", text=sentences(200, 1, 12)), "weight": [[0, 0], [700, 0.8]]},
    ]
    train = {"packs_per_step": [[0, 2], [350, 3], [1000, 5]], "max_tokens": "1.7e3", "lr": 1e-3, "warmup": 0.2}
    return config_of(model, *sources, train=train, block_bytes=600)


def test_a_staged_run_resumes_at_every_step_on_another_number_of_workers(staged, tmp_path):
    whole = Run(staged, tmp_path / "whole")
    assert sorted(set(whole["packs"])) == [2, 3, 5] and whole["source_tokens"][3]["code"] == 0
    assert whole["source_tokens"][-1]["code"] == pytest.approx(0.8 * (whole["consumed_tokens"][-1] - 700), abs=100)
    for step in whole["step"]:
        broken = Run(staged, tmp_path / "broken", ranks=1 + step % 2, stop_at=step)
    assert broken["first"] == [True] * len(whole["step"])
    for key in ("batch_digest", "lr", "source_tokens", "mixture"):
        assert broken[key] == whole[key]
    assert broken["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    for step in whole["step"]:
        assert packing.trace(whole.folder, step)["batch_digest"] == whole["batch_digest"][step - 1]


def rows_of(steps, spec):
    return Counter((spec.sources[s].files[f].name, row) for step in steps for s, f, row in step.packs.origins.tolist())


def test_a_branch_may_name_a_source_and_drop_one_whose_files_are_gone(model, tmp_path):
    web, code = (
        write(tmp_path / f"{name}.parquet", 20, text=sentences(90 + len(name), 0, 12)) for name in ("web", "code")
    )
    config = config_of(model, web, code, train={"packs_per_step": 3})
    parent = Run(config, tmp_path / "parent", stop_at=4)
    before = rows_of(list(steps_of(parent.job.spec, 3))[:4], parent.job.spec)
    branch = config_of(model, {"path": web, "name": "prose"}, run={"dir": "none", "branch_from": str(parent.folder)})
    (tmp_path / "code.parquet").unlink()
    job = job_of(branch, f"run.dir={tmp_path / 'branch'}")
    seen = before + rows_of(steps_of(job.spec, 8, 1, job.start), job.spec)
    assert [seen["web.parquet", row] for row in range(93)] == [1] * 93
    assert job.start.source_tokens == dict(zip(("prose", "code"), parent["source_tokens"][-1].values(), strict=True))


def test_a_larger_batch_leaves_the_rate_and_a_branch_may_warm_up_again(model, corpus, tmp_path):
    train = {"packs_per_step": 2, "max_tokens": 3000, "lr": 1e-3, "schedule": "linear"}
    config = config_of(model, corpus, train=train)
    parent = Run(config, tmp_path / "parent", stop_at=12)
    keys = (f"run.branch_from={parent.folder}", "train.packs_per_step=8")
    larger = Run(config, tmp_path / "larger", *keys)["lr"][12:]
    assert larger[0] == pytest.approx(parent["lr"][-1], rel=0.1) and larger[-1] < 0.5 * larger[0]
    Run(config, tmp_path / "warm", *keys, "train.rewarmup=3", stop_at=13)
    warm = Run(config, tmp_path / "warm", *keys, "train.rewarmup=3")["lr"][12:]
    assert warm == pytest.approx([rate * min(i / 3, 1) for i, rate in enumerate(larger, 1)])


def test_every_nth_checkpoint_is_kept_for_good(model, corpus, tmp_path):
    config = config_of(model, corpus, train={"max_steps": 9}, run={"checkpoint_every": 1, "keep_checkpoints": 1})
    Run(config, tmp_path, "run.keep_every=3", stop_at=7)
    assert Run(config, tmp_path).kept() == [f"step-{step:08}" for step in (3, 6, 9)]


@pytest.mark.parametrize("lora", [[], ["model.lora.targets=[lm_head]"]])
def test_the_z_loss_is_in_the_gradient_and_is_logged_apart(model, corpus, tmp_path, lora):
    config = config_of(model, corpus, train={"max_steps": 1, "packs_per_step": 3, "z_loss": 0.1})
    run = Run(config, tmp_path, *lora, ranks=2)
    plain = AutoModelForCausalLM.from_pretrained(model)
    rows = [torch.tensor(ids) for _, ids, _ in segments_of(next(steps_of(spec_of(config), 3)).packs)]
    logits = torch.cat([plain(ids[None]).logits[0, :-1] for ids in rows])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))
    z = logits.logsumexp(-1).square().mean()
    (loss + 0.1 * z).backward()
    assert (run["loss"][0], run["z_loss"][0]) == pytest.approx((loss.item(), z.item()), rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()]).item()
    assert lora or run["grad_norm"][0] == pytest.approx(norm, rel=1e-4)


def test_a_spike_changes_no_weight_also_just_after_a_resume(model, tmp_path):
    rows = [{"text": "the cat sat on the mat and then the dog ran"}] * 30
    rows[24] = {"text": "Ω#9~ Zq"}
    train = {"packs_per_step": 1, "skip_spikes": 4, "lr": 3e-3, "schedule": "constant"}
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows), train=train, packing="none", shuffle=False)
    Run(config, tmp_path / "before", stop_at=24)
    shutil.copytree(tmp_path / "before", tmp_path / "after")
    run = Run(config, tmp_path / "after", stop_at=25)
    assert "step 25 is a spike, and is skipped" in run.notices and run["origins"][0][0]["row"] == 24
    assert_identical(tmp_path / "before", tmp_path / "after")
    assert Run(config, tmp_path / "after")["skipped_steps"] == [0] * 24 + [1] * 6


def test_a_new_level_is_accepted_after_a_few_steps():
    spikes = Spikes(tuple((2 + i % 2 / 10, 1.0) for i in range(50)))
    skipped = []
    for _ in range(30):
        skipped.append(spikes.is_spike(9, 1, 6))
        spikes = stored_and_read(spikes.after(9, 1, skipped[-1], 5))
    assert skipped == [True] * 5 + [False] * 25


def held_texts(model, source, **data):
    spec = job_of(config_of(model, source, holdout=0.2, seq_len=256, **data)).evaluation
    return sorted(ids for step in steps_of(spec) for _, ids, _ in segments_of(step.packs))


@pytest.mark.parametrize("column", ["text", "input_ids", "segments"])
def test_the_holdout_follows_the_row_through_renaming_and_resharding(model, tmp_path, monkeypatch, column):
    monkeypatch.chdir(tmp_path)
    make = {
        "text": str,
        "input_ids": lambda text: list(text.encode()),
        "segments": lambda text: [{"label": True, "text": text}],
    }
    rows = list(map(make[column], sentences(1000)))
    write(tmp_path / "one/a.parquet", **{column: rows})
    for i in range(3):
        write(tmp_path / f"other/{i}.parquet", 70, **{column: rows[::-1][i::3]})
    held = held_texts(model, tmp_path / "one")
    assert held == held_texts(model, tmp_path / "other") != held_texts(model, tmp_path / "one", seed=1)
    assert 160 < len(held) < 240


def test_the_evaluation_set_costs_what_its_cap_needs_and_only_once(model, tmp_path, monkeypatch):
    file = write(tmp_path / "a.parquet", text=[f"the cat {i}" for i in range(1_500_000)])
    train = {"eval_steps": 1, "packs_per_step": 2}
    stored = job_of(config_of(model, file, holdout=0.001, train=train), f"run.dir={tmp_path}").evaluation_set
    read = ParquetFile.read
    counted = []

    def read_and_count(*arguments):
        for rows in read(*arguments):
            counted.append(len(rows.places))
            yield rows

    monkeypatch.setattr(ParquetFile, "read", read_and_count)
    first = [step.info for step in stored.steps()]
    assert [step.packs for step in first] == [2] and 0 < sum(counted) < 200_000
    counted.clear()
    assert [step.info for step in stored.steps()] == first and not counted
    next(tmp_path.glob("evaluation/*/*.arrow")).write_bytes(b"damaged")
    assert [step.info for step in stored.steps()] == first and counted


def test_bits_per_byte_divide_the_loss_by_the_text_that_the_targets_spell(model, tokenizer, corpus, tmp_path):
    texts = [f"a {text} naïve" for text in sentences(20, longest=8)]
    config = config_of(model, corpus, eval=[write(tmp_path / "held.parquet", text=texts)], train={"max_steps": 1})
    (line,) = Run(config, tmp_path / "run", ranks=2).metrics
    size = sum(len(tokenizer.decode(tokenizer(text)["input_ids"][1:]).encode()) for text in texts)
    bits = line["eval_loss"] * line["eval_target_tokens"] / math.log(2)
    assert line["eval_bits_per_byte"] == pytest.approx(bits / size) == line["eval_source_bits_per_byte"]["held"]
