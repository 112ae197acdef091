"""GRPO, against TRL and a plain loop."""

import math
import random
import statistics

import PIL.Image
import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from benchmarks.grpo import TrlOnRollouts
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE
from packing.engine.warm_up import warm_up
from packing.objectives.grpo import Grpo
from packing.stream.batching.steps import RankStep
from tests.formats.chats import exchange, jsonl
from tests.model.tiny import gradient
from tests.objectives.test_preference import engine_like, gradient_error
from tests.support import config_of, epoch_of, steps_of
from tests.training.ranks import Run

pytestmark = pytest.mark.slow

GRPO = {"objective": "grpo"}
REWARDS = [[1, 0, 0, 2.5], [0.1, 0.1, 0.1, 0.1], [0, 1, 2, 1], [-3, 1, 1, 1]]
ANSWERS = 4


def rollouts_of(rewards_by_group, prompt_tokens=12):
    """Make token rows. Every third has two spans of targets, as an agent's trace with a tool's result between them."""
    rng = random.Random(0)
    rows = []
    for group, rewards in enumerate(rewards_by_group):
        prompt = rng.choices(range(10, 200), k=prompt_tokens)
        for reward in rewards:
            answer = rng.choices(range(10, 200), k=rng.randint(4, 9))
            labels = [IGNORE] * len(prompt) + answer
            if len(rows) % 3 == 0:
                labels[-3:-1] = [IGNORE, IGNORE]
            rows.append({"input_ids": prompt + answer, "labels": labels, "group": group, "reward": float(reward)})
    return rows


def log_probs_of(model, row):
    """Give [targets]."""
    ids = torch.tensor(row["input_ids"])
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return log_probs[torch.tensor(row["labels"][1:]) != IGNORE]


def with_old_log_probs(rows, model):
    torch.manual_seed(0)
    olds = [log_probs_of(model, row).detach() for row in rows]
    return [
        row | {"old_log_probs": (old + 0.3 * torch.randn_like(old)).tolist()}
        for row, old in zip(rows, olds, strict=True)
    ]


def plain_loss(model, rows, all_rows):
    """The loss of `rows` at the default options, with each group's rewards taken from `all_rows`."""
    losses = []
    for row in rows:
        rewards = [other["reward"] for other in all_rows if other["group"] == row["group"]]
        advantage = (row["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        log_probs = log_probs_of(model, row)
        ratios = (log_probs - torch.tensor(row.get("old_log_probs", log_probs.tolist()))).exp()
        losses.append(-torch.min(ratios * advantage, ratios.clamp(0.8, 1.2) * advantage))
    return torch.cat(losses).mean()


@pytest.fixture
def models(model):
    """A policy that has moved, and its reference."""
    policy = AutoModelForCausalLM.from_pretrained(model)
    torch.manual_seed(0)
    for weight in policy.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return policy, AutoModelForCausalLM.from_pretrained(model)


@pytest.mark.parametrize(
    ("options", "has_old"),
    [
        ({}, False),
        ({"scale_rewards": False, "beta": 0.5}, False),
        ({"epsilon": 0.1, "epsilon_high": 0.3}, True),
        ({"beta": 0.5}, True),
    ],
)
def test_it_has_the_loss_and_gradient_of_trl(alone, model, models, tokenizer, tmp_path, options, has_old):
    policy, reference = models
    rows = rollouts_of(REWARDS)
    if has_old:
        rows = with_old_log_probs(rows, policy)
    objective = Grpo(**options)
    engine = engine_like(policy, reference, objective, share_prefixes=True)
    packs, _ = epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", rows), train=GRPO))
    result = engine.forward_backward(RankStep.made_up([packs.slice(0, 1), packs.slice(1, len(packs))]), objective)

    peer = TrlOnRollouts(policy, tokenizer, rows, ANSWERS, tmp_path, **options)
    if has_old:
        is_target = (peer.batch["completion_mask"] * peer.batch["tool_mask"]).bool()
        olds = torch.tensor([value for row in rows for value in row["old_log_probs"]])
        peer.batch["old_per_token_logps"] = torch.zeros(is_target.shape).masked_scatter(is_target, olds)
    loss = peer.backward(0, len(rows))
    logged = {name: values[0] for name, values in peer.trainer._metrics["train"].items()}

    assert abs(loss) > 1e-3 and result.loss == pytest.approx(loss, abs=1e-5)
    assert gradient_error(engine, policy) < 1e-4
    expected = {"reward": logged["reward"], "clip_share": logged["clip_ratio/region_mean"]}
    if objective.beta:
        expected["kl"] = logged["kl"]
        assert logged["kl"] > 1e-3
    assert result.metrics == pytest.approx(expected | {"groups": 4, "equal_groups": 1}, abs=1e-5)
    assert (result.metrics["clip_share"] > 0.1) == has_old
    assert (engine.reference is not None) == bool(objective.beta)

    # Without the KL term, neither the second group is computed, nor the two rows whose reward is their group's mean.
    computed = rows if objective.beta else [*rows[:4], rows[8], rows[10], *rows[12:]]
    prefixes = {tuple(row["input_ids"][: stop + 1]) for row in computed for stop in range(len(row["input_ids"]))}
    assert result.computed_tokens == len(prefixes)
    assert result.source_targets == [sum(label != IGNORE for row in computed for label in row["labels"])]


def test_given_advantages_and_loss_weights_make_a_weighted_cross_entropy(alone, model, models, tmp_path):
    policy, reference = models
    rows = []
    total = 0
    weight = 0
    for number, row in enumerate(rollouts_of(REWARDS[:2])):
        log_probs = log_probs_of(policy, row)
        advantages = torch.linspace(-1, number, len(log_probs)) if number % 2 else torch.tensor(number - 2.0)
        tokens = {name: row[name] for name in ("input_ids", "labels")}
        rows.append(tokens | {"advantage": advantages.tolist(), "weight": 1 + number % 3})
        total -= rows[-1]["weight"] * (advantages * (log_probs - log_probs.detach()).exp()).sum()
        weight += rows[-1]["weight"] * len(log_probs)
    (total / weight).backward()

    packs, _ = epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", rows), train=GRPO))
    engine = engine_like(policy, reference, Grpo(), share_prefixes=True)
    result = engine.forward_backward(RankStep.made_up([packs]), Grpo())
    assert result.loss == pytest.approx(total.item() / weight, abs=1e-5)
    assert gradient_error(engine, policy) < 1e-4
    assert "reward" not in result.metrics


def test_a_ratio_that_overflows_does_no_harm_where_it_has_no_gradient(alone, model, models, tmp_path):
    """vLLM's server gives -9999 for a log-probability of minus infinity."""
    policy, reference = models
    tokens = {"input_ids": [5, 6, 7, 8, 9], "labels": [IGNORE, 6, 7, 8, 9]}
    log_probs = log_probs_of(policy, tokens)
    row = tokens | {"advantage": [1, 0, -1, 2], "old_log_probs": [-9999, -9999, 0, log_probs[3].item()]}
    (-2 * log_probs[3] / 4).backward()

    packs, _ = epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", [row]), train=GRPO))
    engine = engine_like(policy, reference, Grpo())
    result = engine.forward_backward(RankStep.made_up([packs]), Grpo())
    assert result.loss == pytest.approx((-1.2 + 0.8 - 2) / 4, abs=1e-5) and result.metrics["clip_share"] == 0.5
    assert gradient_error(engine, policy) < 1e-4


@pytest.mark.parametrize(("beta", "ways"), [(0, {"log_probs", "weights"}), (0.1, {"log_probs"})])
def test_the_memory_trial_takes_each_way_through_the_head_that_a_step_may(alone, models, beta, ways):
    engine = engine_like(*models, Grpo(beta=beta))
    taken = set()
    engine.packed.register_forward_pre_hook(
        lambda _, args: taken.add("log_probs" if args[0].weights is None else "weights")
    )
    warm_up(engine, Grpo(beta=beta), trial=True)
    assert taken == ways


def test_a_run_equals_the_plain_loop_in_every_layout_and_over_a_resume(model, tmp_path):
    """Each group overfills its pack, and is spread over micro-batches and ranks. The rows lie in any order."""
    rng = random.Random(0)
    rewards = [[rng.choice((0, 1, 3)) if group % 3 else 1 for _ in range(12)] for group in range(12)]
    plain = AutoModelForCausalLM.from_pretrained(model)
    rows = with_old_log_probs(rollouts_of(rewards), plain)
    rng.shuffle(rows)
    train = GRPO | {"packs_per_step": 2, "max_steps": 4, "lr": 1e-3, "eval_steps": 1, "weight_decay": 0}
    with_dropout = {"name": str(model), "dtype": "float32", "overrides": {"attention_dropout": 0.5}}
    config = config_of(with_dropout, jsonl(tmp_path / "a.jsonl", rows), holdout=0.2, train=train)
    Run(config, tmp_path / "run", "train.sequence_parallel=2", ranks=2, stop_at=2)
    run = Run(config, tmp_path / "run", "train.sharding=fsdp", ranks=2)

    def rows_of(step):
        return [rows[number] for number in step.packs.origins["row"]]

    optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=0)
    for line, step in zip(run.metrics, steps_of(run.job.spec, 2), strict=False):
        loss = plain_loss(plain, rows_of(step), rows)
        loss.backward()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(gradient(plain).norm().item(), rel=1e-3)
        assert line["reward"] == pytest.approx(statistics.mean(row["reward"] for row in rows_of(step)))
        assert line["equal_groups"] == len({row["group"] for row in rows_of(step) if row["group"] % 3 == 0})
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert run["groups"] == [2] * 4 and sum(run["equal_groups"])

    held_out = rows_of(next(run.job.evaluation_set.steps()))
    assert run["eval_loss"] == pytest.approx([plain_loss(plain, held_out, rows).item()], abs=1e-4)
    assert run["eval_reward"] == pytest.approx([statistics.mean(row["reward"] for row in held_out)])


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_step_of_only_equal_groups_computes_nothing(model, tmp_path, sharding):
    rows = rollouts_of([[1] * 8, [0, 1] * 4, [0.3] * 8])
    train = GRPO | {"packs_per_step": 1, "sharding": sharding}
    with_lora = {"name": str(model), "dtype": "float32", "lora": {"rank": 2}}
    run = Run(config_of(with_lora, jsonl(tmp_path / "a.jsonl", rows), shuffle=False, train=train), tmp_path, ranks=2)
    by_reward = {round(line["reward"], 3): line for line in run.metrics}
    for reward in (1, 0.3):
        line = by_reward[reward]
        assert [line[key] for key in ("computed_tokens", "loss", "grad_norm", "equal_groups")] == [0, 0, 0, 1]
    assert by_reward[0.5]["grad_norm"] > 0 and run["skipped_steps"] == [0] * 3


def test_packing_engine_takes_rollouts_in_any_order_and_adds_up_their_gradients(model):
    plain = AutoModelForCausalLM.from_pretrained(model)
    rows = rollouts_of(REWARDS)
    random.Random(0).shuffle(rows)
    stale_rows = with_old_log_probs(rows, plain)
    with_dropout = {"name": str(model), "dtype": "float32", "overrides": {"attention_dropout": 0.5}}
    with packing.Engine({"model": with_dropout, "train": {"token_accuracy": True}}) as engine:
        only_equal = engine.forward_backward([row for row in rows if row["group"] == 1], "grpo")
        assert [only_equal[key] for key in ("computed_tokens", "loss", "equal_groups")] == [0, 0, 1]
        assert math.isnan(only_equal["token_accuracy"])

        fresh_rows = [row | {"old_log_probs": old} for row, old in zip(rows, engine.log_probs(rows), strict=True)]
        by_prompt = [{name: cell for name, cell in row.items() if name != "group"} for row in stale_rows]
        for given, expected in ((rows, rows), (fresh_rows, rows), (by_prompt, stale_rows)):
            loss = plain_loss(plain, expected, rows)
            loss.backward()
            result = engine.forward_backward(given, "grpo")
            assert result["loss"] == pytest.approx(loss.item(), abs=1e-5)
            assert (result["clip_share"] > 0) == (given is by_prompt)
            assert (result["groups"], result["equal_groups"]) == (4, 1)
        with pytest.raises(PackingError, match=r"rows\[15\]: 'old_log_probs' is null or missing"):
            engine.forward_backward([*fresh_rows[:-1], rows[-1]], "grpo")
        assert engine.optim_step(lr=1e-2)["grad_norm"] == pytest.approx(gradient(plain).norm().item(), rel=1e-4)


@pytest.fixture(scope="module")
def grpo_engine(model):
    with packing.Engine({"model": {"name": str(model), "dtype": "float32"}, "train": GRPO}) as engine:
        yield engine


def assert_as_plain_loop(engine, model, given, rows, **options):
    """Train on `given`, which is another spelling of `rows`, and return the metrics."""
    plain = AutoModelForCausalLM.from_pretrained(model)
    loss = plain_loss(plain, rows, rows)
    loss.backward()
    result = engine.forward_backward(given, **options)
    assert engine.optim_step(lr=0)["grad_norm"] == pytest.approx(gradient(plain).norm().item(), rel=1e-4)
    assert result["loss"] == pytest.approx(loss.item(), abs=1e-5)
    return result


@pytest.mark.parametrize("has_old", [False, True])
def test_rewards_count_by_their_differences_whatever_their_offset_or_type(grpo_engine, model, has_old):
    rows = rollouts_of([[1e8, 1e8 + 1, 1e8], [1e6 + 0.1, 1e6 + 0.2, 1e6], [0.1] * 3, [0.1 + 0.2, 0.3], [1, 0, 2, 0.5]])
    rows[-1] |= {name: rows[-2][name] for name in ("input_ids", "labels")}  # one answer, with two rewards
    if has_old:  # but for one group
        rows[3:] = with_old_log_probs(rows[3:], AutoModelForCausalLM.from_pretrained(model))
    spelled = [row | {"reward": reward} for row, reward in zip(rows[-4:], (True, False, 2, "0.5"), strict=True)]
    result = assert_as_plain_loop(grpo_engine, model, rows[:-4] + spelled, rows)
    assert (result["groups"], result["equal_groups"]) == (5, 2)
    assert grpo_engine.forward_backward(rows[6:11], scale_rewards=False)["computed_tokens"] == 0


@pytest.mark.parametrize(
    ("column", "options"), [("Group", {}), ("uid", {"columns": {"group": "uid"}}), ("uid", {"group_by": "uid"})]
)
def test_one_prompt_may_be_in_two_groups_whatever_their_column_is_called(grpo_engine, model, column, options):
    rows = [row | {"group": number // 2} for number, row in enumerate(rollouts_of([[0, 1, 5, 9]]))]
    given = [{column if name == "group" else name: cell for name, cell in row.items()} for row in rows]
    assert assert_as_plain_loop(grpo_engine, model, given, rows, **options)["groups"] == 2
    as_one = [row | {"group": 0} for row in rows]
    assert assert_as_plain_loop(grpo_engine, model, rows, as_one, ignore_columns=["group"])["groups"] == 1


def test_an_image_is_part_of_the_prompt_and_stays_with_the_rollouts_that_are_computed(vlm):
    rewards = {"red": (1, 1), "blue": (0, 1), "green": (3, 0)}
    rows = [
        {"messages": exchange("<image> what", answer), "images": [PIL.Image.new("RGB", (32, 32), colour)], "reward": r}
        for colour in rewards
        for answer, r in zip(("a cat", "the red dog"), rewards[colour], strict=True)
    ]
    advantages = torch.tensor([0, 0, -0.5, 0.5, 1.5, -1.5])

    def policy_gradient(log_probs, targets, step):
        return -(targets.columns["gain"] * log_probs).sum() / step.target_tokens

    with packing.Engine({"model": {"name": str(vlm("LLaVA")), "dtype": "float32"}}, "data.seq_len=128") as engine:
        given = [row | {"gain": gain} for row, gain in zip(rows, advantages.tolist(), strict=True)]
        computed_tokens = engine.forward_backward(given, policy_gradient)["computed_tokens"]
        expected = engine.optim_step(lr=0)["grad_norm"]
        fresh = [row | {"old_log_probs": old} for row, old in zip(rows, engine.log_probs(rows), strict=True)]
        for rollouts in (rows, fresh):
            result = engine.forward_backward(rollouts, "grpo", scale_rewards=False)
            assert (result["groups"], result["equal_groups"]) == (3, 1) and result["computed_tokens"] < computed_tokens
            assert engine.optim_step(lr=0)["grad_norm"] == pytest.approx(expected, rel=1e-4)
