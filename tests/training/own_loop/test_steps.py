"""`packing.Engine`'s losses, gradients and updates, with one worker."""

import math
import pickle
import weakref

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from packing import PackingError
from packing.core.user_code import LiveFunction
from packing.model.packed import PackedModel
from packing.planner.tuning import Tuning
from packing.training.own_loop.call import Divider
from packing.training.worker import setup
from tests.formats.chats import jsonl
from tests.model.tiny import tiny_model
from tests.support import config_of
from tests.training.own_loop.plain import (
    assert_same_log_probs,
    engine_of,
    exported_weights,
    gradient_norm,
    plain_log_probs,
    plain_loss,
    plain_model,
    rollouts,
)
from tests.training.ranks import on_ranks
from tests.training.scoring import lines_of, score

PAIRS = [
    {"prompt": "the cat", "chosen": " sat on the mat", "rejected": " flew"},
    {"prompt": "a bird", "chosen": " flew", "rejected": " ran slowly"},
]


def test_gradients_add_up_over_calls_that_are_each_a_mean_and_the_update_is_adamw(engine, model, tmp_path):
    plain = plain_model(model)
    groups = [
        {"params": [weight for weight in plain.parameters() if weight.ndim > 1], "weight_decay": 0.01},
        {"params": [weight for weight in plain.parameters() if weight.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for step in (1, 2):
        rows = rollouts(seed=step)
        for part in (rows[:2], rows[2:]):
            loss = plain_loss(plain, part)
            loss.backward()
            assert engine.forward_backward(part)["loss"] == pytest.approx(loss.item(), abs=1e-5)
            engine.log_probs(part)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        expected = {"step": step, "lr": 1e-3, "grad_norm": pytest.approx(norm, rel=1e-5), "skipped": False}
        assert engine.optim_step(lr=1e-3) == expected
    torch.testing.assert_close(exported_weights(engine, tmp_path), plain.state_dict(), atol=2e-5, rtol=0)


def test_a_function_gets_the_rows_columns_of_numbers_and_runs_in_this_process(engine, model):
    steps = []

    def weighted(log_probs, targets, step):
        steps.append(step.number)
        weights = targets.columns["reward"] * targets.columns["ramp"]
        return -(weights * log_probs).sum() / step.target_tokens, {"groups": len(targets.group.unique())}

    rows = [row | {"ramp": list(range(len(row["input_ids"])))} for row in rollouts(prompts=2, prompt_tokens=10)]
    plain = plain_model(model)
    terms = [row["reward"] * torch.tensor(row["ramp"][10:]) * plain_log_probs(plain, row) for row in rows]
    loss = -torch.cat(terms).mean()
    loss.backward()
    result = engine.forward_backward(rows, objective=weighted)
    assert (result["loss"], result["groups"]) == (pytest.approx(loss.item(), rel=1e-5), 2)
    assert engine.optim_step()["grad_norm"] == pytest.approx(gradient_norm(plain), rel=1e-5)
    assert set(steps) == {1}


def test_a_function_gets_lists_by_target_or_with_padding_and_no_row_may_lack_a_column(engine):
    def drift(log_probs, targets, step):
        return log_probs.sum(), {"drift": (log_probs - targets.columns["old"]).abs().sum()}

    rows = rollouts()
    by_target = [row | {"old": old} for row, old in zip(rows, engine.log_probs(rows), strict=True)]
    padded = [
        {
            "input_ids": [0, *row["input_ids"]],
            "labels": [-100, *row["labels"]],
            "attention_mask": [0] + [1] * len(row["input_ids"]),
            "old": [0.0] * 31 + row["old"].tolist(),
        }
        for row in by_target
    ]
    strays = [row | {"reward_parts": by_target[0]["old"]} for row in by_target]  # it fits only some rows' targets
    for given in (by_target, padded, strays):
        assert engine.forward_backward(given, drift)["drift"] < 1e-4

    by_target[4]["reward"] = None  # a grader has failed
    for given in (by_target, pa.Table.from_pylist(by_target[4:] + by_target[:4])):
        with pytest.raises(PackingError, match=r"rows\[[04]\].*'reward'"):
            engine.forward_backward(given, drift)
    assert engine.forward_backward(by_target, drift, ignore_columns=["reward"])["drift"] < 1e-4


def test_a_function_that_refers_to_the_engine_is_not_sent_to_workers(engine):
    with pytest.raises(PackingError, match=r"^The objective <lambda> cannot be sent[^<]*Engine cannot be pickled"):
        pickle.dumps(LiveFunction(lambda log_probs, *_: engine.step * log_probs.sum()))


def test_grpo_compares_the_rewards_of_a_group_wherever_its_rows_lie(engine, model, capsys):
    rows = [row | {"reward": 1.0} if row["group"] == 0 else row for row in rollouts()]
    plain = plain_model(model)
    terms = []
    for row, old_log_probs in zip(rows, engine.log_probs(rows), strict=True):
        row["old_log_probs"] = old_log_probs
        rewards = torch.tensor([other["reward"] for other in rows if other["group"] == row["group"]])
        terms.append((row["reward"] - rewards.mean()) / (rewards.std() + 1e-4) * plain_log_probs(plain, row))
    (-torch.cat(terms).mean()).backward()
    result = engine.forward_backward(rows, objective="grpo")
    assert (result["groups"], result["equal_groups"]) == (3, 1)
    assert result["computed_tokens"] == 2 * 30 + sum(len(row["input_ids"]) - 30 for row in rows if row["group"])
    assert engine.optim_step()["grad_norm"] == pytest.approx(gradient_norm(plain), rel=1e-4)

    assert engine.forward_backward(rows[:1], objective="grpo")["computed_tokens"] == 0
    assert "No two rows of this call are in one group" in capsys.readouterr().err
    rows[5]["reward"] = math.nan
    with pytest.raises(PackingError, match=r"rows\[5\]: 'reward'"):
        engine.forward_backward(rows, objective="grpo")


def test_the_reference_is_copied_when_it_is_first_needed_and_is_saved(engine, tmp_path):
    def margin():
        return engine.forward_backward(PAIRS, objective="dpo", beta=0.5)["reward_margin"]

    def sums():
        rows = [
            {"prompt": pair["prompt"], "completion": pair[side]} for side in ("chosen", "rejected") for pair in PAIRS
        ]
        return torch.tensor([values.sum() for values in engine.log_probs(rows)]).view(2, -1)

    engine.forward_backward(rollouts())
    engine.optim_step(lr=1e-2)
    before_dpo = engine.save(tmp_path / "before")
    reference = sums()
    assert margin() == pytest.approx(0, abs=1e-5)
    assert engine.optim_step()["lr"] == 1e-6  # that of dpo
    margin()
    engine.optim_step(lr=1e-2)
    during_dpo = engine.save(tmp_path / "during")

    engine.load(before_dpo)
    engine.load(during_dpo)
    chosen, rejected = sums() - reference
    assert margin() == pytest.approx(0.5 * (chosen - rejected).mean().item(), rel=1e-3)


def test_scored_pairs_bring_their_reference(engine, model, tmp_path):
    config = config_of(model, jsonl(tmp_path / "pairs.jsonl", PAIRS), chat_template="alpaca")
    score(config, "train.objective=dpo", out=tmp_path / "scores")
    engine.forward_backward(PAIRS, objective="dpo")
    engine.optim_step(lr=1e-2)
    expected = engine.forward_backward(PAIRS, objective="dpo")["reward_margin"]
    assert expected > 0.1

    with engine_of(engine.export(tmp_path / "trained"), "data.chat_template=alpaca") as trained:
        result = trained.forward_backward(lines_of(tmp_path / "scores"), objective="dpo")
    assert result["reward_margin"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("objective", "loss"), [("dpo", math.log(2)), ("ipo", 25), ("kto", 0.5), ("orpo", None), ("simpo", None)]
)
def test_each_objective_on_pairs_has_a_gradient_and_begins_at_its_own_loss(engine, objective, loss):
    result = engine.forward_backward(PAIRS, objective=objective)
    assert loss is None or result["loss"] == pytest.approx(loss, abs=1e-4)
    assert engine.optim_step()["grad_norm"] > 0


def test_the_configs_teacher_and_options_serve_an_objective_that_a_call_names(model, tokenizer, tmp_path):
    torch.manual_seed(1)
    teacher = tiny_model("llama", vocab_size=320, initializer_range=0.2, num_hidden_layers=1).eval()
    teacher.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    plain = plain_model(model)
    row = {"input_ids": list(range(2, 20))}
    ours, theirs = (net(torch.tensor([row["input_ids"]])).logits[0, :-1].log_softmax(-1) for net in (plain, teacher))
    reverse_kl = (ours.exp() * (ours - theirs)).sum(-1).mean().item()
    with engine_of(model, f"train.teacher={tmp_path}", "train.reverse_kl=1", "train.lr=3e-4") as engine:
        assert engine.forward_backward([row], objective="distill")["loss"] == pytest.approx(reverse_kl, rel=1e-4)
        assert engine.forward_backward([row])["loss"] == pytest.approx(plain_loss(plain, [row]).item(), abs=1e-5)
        assert engine.optim_step()["lr"] == 3e-4


def test_a_reward_model_learns_from_pairs_and_predicts_no_tokens(model):
    with engine_of(model, "train.objective=reward") as engine:
        for _ in range(4):
            result = engine.forward_backward(PAIRS)
            engine.optim_step(lr=1e-2)
        assert result["reward_accuracy"] == 1 and result["loss"] < 0.5
        for call in (lambda: engine.log_probs(PAIRS), lambda: engine.forward_backward(PAIRS, objective="dpo")):
            with pytest.raises(PackingError, match="predicts no tokens"):
                call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "dop"}, "should be one of"),
        ({"objective": "reward"}, "train.objective=reward"),
        ({"objective": "distill", "teacher": "another"}, "Name it in the config"),
        ({"objective": "dpo", "beta": -1}, "beta"),
        ({"beta": 0.3}, "is for train.objective=dpo"),
    ],
)
def test_an_objective_that_cannot_run_is_refused(engine, arguments, message):
    with pytest.raises(PackingError, match=message):
        engine.forward_backward(PAIRS, **arguments)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(engine):
    rows = rollouts()
    before = engine.log_probs(rows)
    engine.forward_backward(rows, objective=lambda log_probs, *_: (0 * log_probs).sum().sqrt())  # the loss is 0
    engine.forward_backward(rows)
    result = engine.optim_step(lr=1)
    assert result["skipped"] and math.isnan(result["grad_norm"]) and engine.step == 0
    assert_same_log_probs(engine.log_probs(rows), before, tolerance=0)
    engine.forward_backward(rows)
    assert not engine.optim_step()["skipped"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails_half_way_leaves_no_part_of_its_gradient(engine, error):
    passes = []

    def fail_later(log_probs, targets, step):
        passes.append(step)
        if len(passes) == 2:
            raise error
        return log_probs.sum()

    rows = rollouts(prompts=8)
    engine.forward_backward(rows)
    expected = engine.optim_step(lr=0)["grad_norm"]
    engine.forward_backward(rows)
    with pytest.raises(
        (PackingError, KeyboardInterrupt), match="gradients since the last optim_step have been dropped"
    ):
        engine.forward_backward(rows, objective=fail_later)
    engine.forward_backward(rows)
    assert engine.optim_step(lr=0)["grad_norm"] == expected


def test_gradients_are_dropped_as_is_said_if_ctrl_c_comes_before_the_workers_are_called(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    rows = rollouts()
    engine.forward_backward(rows)
    expected = engine.optim_step(lr=0)["grad_norm"]
    engine.forward_backward(rows)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="have been dropped"):
        patch.setattr(Divider, "__call__", interrupt)
        engine.forward_backward(rows)
    engine.forward_backward(rows)
    assert engine.optim_step(lr=0)["grad_norm"] == expected


def test_after_running_out_of_memory_a_call_is_repeated_in_smaller_micro_batches(model, monkeypatch):
    forward = PackedModel.forward
    sizes = []

    def limited(self, batch, *arguments):
        sizes.append(batch.computed_tokens)
        if len(sizes) > 1 and batch.computed_tokens > 50:  # after a first micro-batch has added its gradient
            raise torch.OutOfMemoryError
        return forward(self, batch, *arguments)

    rows = rollouts(prompts=8)
    plain = plain_model(model)
    plain_loss(plain, rows).backward()
    with engine_of(model, "train.forward_tokens=128") as engine:
        monkeypatch.setattr(PackedModel, "forward", limited)
        engine.forward_backward(rows)
        assert sizes[1] > 50
        assert engine.optim_step()["grad_norm"] == pytest.approx(gradient_norm(plain), rel=1e-5)
        with pytest.raises(PackingError, match=r"Out of GPU memory\. Any of these takes less"):
            engine.log_probs([{"input_ids": [5] * 60}])
        assert engine.forward_backward(rows)["loss"] > 0


def test_a_memory_trial_that_fails_starts_the_worker_again_with_less_planned(model, monkeypatch):
    limits = []

    def tune(_blueprint, asked, _dtype, _device, _log, limit, *_):
        limits.append(limit)
        return Tuning(asked.untuned(), lower_limit=None if limit else 5e9)

    def warm_up(_engine, _objective, trial):
        if trial:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(setup, "tune", tune)
    monkeypatch.setattr(setup, "warm_up", warm_up)
    with engine_of(model) as engine:
        assert engine.forward_backward(rollouts())["loss"] > 0
    assert limits == [None, 5e9]


def test_it_leaves_the_callers_process_group_seed_and_modes_alone(model, tmp_path):
    def train_alone():
        rank = dist.get_rank()
        rows = rollouts(seed=rank)
        expected = plain_loss(plain_model(model), rows).item()
        torch.manual_seed(7)
        state = torch.get_rng_state()
        with torch.inference_mode(), engine_of(model, "train.sharding=fsdp") as engine:
            for _ in range(1 + rank):  # any collective would hang
                assert engine.forward_backward(rows)["loss"] == pytest.approx(expected, abs=1e-5)
                engine.optim_step(lr=0)
                engine.load(engine.save(tmp_path / str(rank)))
        assert torch.equal(torch.get_rng_state(), state)
        with pytest.raises(PackingError, match="has been closed"):
            engine.log_probs(rows)
        dist.barrier()

    on_ranks(2, train_alone, timeout_s=120)


def test_the_callers_default_dtype_and_device_do_not_reach_the_model(model):
    rows = rollouts()
    expected = plain_loss(plain_model(model), rows).item()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), engine_of(model) as engine:
            assert engine.forward_backward(rows)["loss"] == pytest.approx(expected, abs=1e-5)
            assert not engine.optim_step()["skipped"]
            assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.bfloat16, "meta")
    finally:
        torch.set_default_dtype(torch.float32)


def test_closing_frees_the_model(model):
    engine = engine_of(model)
    modules = weakref.WeakSet()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: modules.add(module)):
        engine.forward_backward(rollouts())
    assert modules
    engine.close()
    assert not [module for module in modules if list(module.parameters())]
