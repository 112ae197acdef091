"""Computing a shared prefix once changes speed, and nothing else."""

import functools
import json

import numpy as np
import pytest
import torch

import packing
from benchmarks.families import family_config
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, WEIGHTS, Packs, offsets_of
from packing.model.attention.varlen import KERNELS, attend
from packing.model.packed import Segments
from packing.model.weights.adapter import Adapter
from packing.stream.batching.steps import RankStep
from tests.engine.steps import figures_of, step_of, without_cpp
from tests.formats.chats import jsonl
from tests.model.tiny import ACCEPTED, gradient, random_tree, tiny_config, tiny_model
from tests.support import config_of
from tests.training.ranks import Run


def work_of(documents):
    """Copies of a token differ in whether they are targets, and in their weights."""
    ids, lengths, rng = np.concatenate(documents), np.array(list(map(len, documents))), np.random.default_rng(0)
    labels = np.where(rng.random(len(ids)) < 0.3, IGNORE, ids)
    labels[offsets_of(lengths)[:-1]] = IGNORE
    packs = Packs.of(ids, labels, lengths)
    packs.token_columns[WEIGHTS] = rng.random(len(ids), np.float32)
    return RankStep.made_up([packs])


@pytest.mark.parametrize(
    "kind", [*sorted(set(ACCEPTED) - {"phimoe"}), "Gemma 4", "DeepSeek V3", "Qwen3-VL", "Nemotron"]
)
def test_a_tree_has_the_loss_and_gradient_of_its_documents(alone, kind):
    step = step_of(kind if kind in ACCEPTED else family_config(kind), share_prefixes=True)
    step.packed.router_coefficient, work, results = 0, work_of(documents := random_tree(12, seed=len(kind))), []
    for step.sharing in (False, True):
        results.append((step.backward(work), gradient(step.packed)))
        step.zero_grad()
    (plain, right), (shared, found) = results
    assert (shared.loss, *shared.source_losses) == pytest.approx((plain.loss, *plain.source_losses), rel=1e-5)
    assert (found - right).norm() < 1e-4 * right.norm() and plain.computed_tokens == work.info.tokens
    assert shared.computed_tokens == len({tuple(e[: at + 1]) for e in documents for at in range(len(e))})


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    """Mistral's window of 4 is shorter than the prefixes."""
    folder = tmp_path_factory.mktemp("trees")
    tiny_model("mistral", vocab_size=320).save_pretrained(folder / "base")
    rows = [{"input_ids": each} for seed in range(30) for each in random_tree(10, 40, seed, 320)]
    base = {"name": str(folder / "base"), "tokenizer": str(model), "dtype": "float32"}
    train = {"packs_per_step": 5, "max_steps": 20, "lr": 1e-3, "eval_steps": 1}
    return config_of(base, jsonl(folder / "a.jsonl", rows), packing="in_order", shuffle=False, holdout=0.1, train=train)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    @functools.cache
    def run(*settings, ranks=1):
        return Run(config, tmp_path_factory.mktemp("run"), *settings, ranks=ranks, before=without_cpp)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, []),
        (2, ["train.sharding=ddp"]),
        (2, ["train.sharding=fsdp", "train.activation_checkpointing=selective"]),
        (2, ["train.sequence_parallel=2"]),
        pytest.param(2, ["train.sharding=fsdp", "train.compile=true"], marks=pytest.mark.slow),
    ],
)
def test_twenty_steps_agree_with_sharing_and_without(run, ranks, settings):
    shared, plain = run(*settings, ranks=ranks), run("train.share_prefixes=false")
    assert shared["batch_digest"] == plain["batch_digest"] and shared["tokens"] == plain["computed_tokens"]
    assert shared["loss"] + shared["eval_loss"] == pytest.approx(plain["loss"] + plain["eval_loss"], abs=1e-4)
    assert shared["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)
    assert sum(shared["computed_tokens"]) < 0.6 * sum(shared["tokens"]) and "Prefix sharing: on" in shared.notices
    assert len(set(shared["compiled_graphs"])) <= 1 and "Warning" not in shared.notices


@pytest.mark.slow
def test_a_run_may_resume_with_sharing_turned_off(config, run, tmp_path):
    Run(config, tmp_path, stop_at=10)
    resumed = Run(config, tmp_path, "train.share_prefixes=false")
    assert resumed["computed_tokens"] == run()["computed_tokens"][:10] + resumed["tokens"][10:]
    assert resumed["loss"] == pytest.approx(run()["loss"], abs=1e-4)


@pytest.mark.slow
def test_one_compiled_graph_takes_trees_and_packs_with_nothing_to_share_under_lora(alone):
    settings = {"adapter": Adapter(4), "activation_checkpointing": "selective"}
    step, plain = step_of("llama", share_prefixes=True, compile=True, **settings), step_of("llama", **settings)
    graphs, trees = step.compiler.graphs, [work_of(random_tree(count, seed=count)) for count in (2, 9, 30)]
    found, expected = ([*figures_of(each), *(each(work, 0).grad_norm for work in trees)] for each in (step, plain))
    assert found == pytest.approx(expected, rel=1e-4) and step.compiler.graphs == graphs == 2


@pytest.mark.parametrize(
    ("model", "adapter", "reason"),
    [
        (tiny_config("llama", attention_dropout=0.1), None, "dropout"),
        ("llama", Adapter(4, dropout=0.1), "dropout"),
        ("phimoe", None, "noise"),  # its router samples
        (family_config("LFM2"), None, "Lfm2ShortConv must see each document whole"),
    ],
)
def test_where_it_is_not_exact_auto_leaves_it_off_and_true_says_why(alone, model, adapter, reason):
    step = step_of(model, adapter=adapter, shared=0.5)
    assert not step.sharing and reason in step.unshared
    with pytest.raises(PackingError, match=f"train.share_prefixes=true would not be exact.*{reason}"):
        step_of(model, adapter=adapter, share_prefixes=True)


def test_auto_changes_a_routers_loss_only_for_a_large_saving(alone):
    assert [step_of("mixtral", shared=each).sharing for each in (0.1, 0.3)] == [False, True]
    assert (step := step_of("llama", shared=0.1)).sharing
    assert [step.settings.batching(False, routed).regrouped_tokens for routed in (False, True)] == [64, None]


def blind_to_prefixes(query, key, value, segments, options):
    return attend("sdpa", query, key, value, Segments(segments.cu_seqlens, segments.host_cu_seqlens, 64), options)


def seeing_other_branches(query, key, value, segments, options):
    return attend("sdpa", query, key, value + 1e-5 * value.mean(0) * bool(segments.keys), segments, options)


def losing_gradients(query, key, value, segments, options):
    return attend("sdpa", query, key, value.detach() if segments.keys else value, segments, options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(blind_to_prefixes, "logits"), (seeing_other_branches, "another branch"), (losing_gradients, "the gradient")],
)
def test_the_check_sees_a_kernel_that_is_wrong_only_on_a_branching_pack(alone, monkeypatch, kernel, reason, dtype):
    assert step_of("llama", dtype=dtype, shared=0.5).sharing
    monkeypatch.setitem(KERNELS, "sdpa", kernel)
    assert reason in step_of("llama", dtype=dtype, shared=0.5).unshared


def test_auto_leaves_it_off_for_text_with_nothing_to_share(model, tmp_path):
    rows = [{"input_ids": each} for each in np.random.default_rng(0).integers(3, 320, (50, 30)).tolist()]
    run = Run(config_of(model, jsonl(tmp_path / "a.jsonl", rows), train={"max_steps": 2}), tmp_path / "run")
    assert run["computed_tokens"] == run["tokens"] and "sharing" not in run.notices


def test_inspect_foretells_the_saving_and_verify_tries_a_branching_pack(config, run):
    found = packing.inspect(config)
    assert found["prefix_sharing"] == {key: run()[key][0] for key in ("tokens", "computed_tokens")}
    assert "times less work" in json.dumps(found["details"]["notes"])
    assert 0 <= packing.verify(config)["shared_prefixes"]["gradient"] < 1e-4
    with pytest.raises(PackingError, match="share_prefixes cannot be true"):
        packing.Batches(config, "train.share_prefixes=true")


@pytest.mark.extended
def test_plan_costs_only_what_is_computed(config):
    shared, plain = (
        packing.plan(config, "train.compile=false", f"train.share_prefixes={e}") for e in ("auto", "false")
    )
    assert shared["prefix_sharing"] == "on" and plain["computed_tokens"] == plain["step_tokens"]
    work = [each["counts"]["flops"] / each["step_tokens"] for each in (shared, plain)]
    assert work[0] < 0.7 * work[1] and shared["computed_tokens"] < 0.6 * shared["step_tokens"]
