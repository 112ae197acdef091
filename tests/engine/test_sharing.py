"""In the engine, computing a shared prefix once changes speed, and nothing else."""

import numpy as np
import pytest
import torch

from benchmarks.families import family_config
from packing.core.columns import LOSS_WEIGHTS
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE, Packs
from packing.model.attention.custom_op import attend
from packing.model.attention.varlen import KERNELS
from packing.model.batch import Segments
from packing.model.weights.adapter_settings import Adapter
from packing.stream.batching.steps import RankStep
from tests.engine.steps import SFT, engine_of, figures_of, train_step, without_cpp
from tests.model.tiny import ACCEPTED, gradient, random_tree, tiny_config

pytestmark = pytest.mark.usefixtures("alone")


def work_of_documents(documents):
    """Make a step in which the copies of a token differ in whether they are targets, and in their weights."""
    rng = np.random.default_rng(0)
    ids = np.concatenate(documents)
    lengths = np.array([len(document) for document in documents])
    labels = np.where(rng.random(len(ids)) < 0.3, IGNORE, ids)
    labels[lengths.cumsum() - lengths] = IGNORE
    packs = Packs.of(ids, labels, lengths).with_columns({LOSS_WEIGHTS: rng.random(len(ids), np.float32)})
    return RankStep.made_up([packs])


@pytest.mark.parametrize(
    "kind", [*sorted(set(ACCEPTED) - {"phimoe"}), "Gemma 4", "DeepSeek V3", "Qwen3-VL", "Nemotron"]
)
def test_a_tree_has_the_loss_and_gradient_of_its_documents(kind):
    engine = engine_of(kind if kind in ACCEPTED else family_config(kind), share_prefixes=True)
    engine.packed.router_coefficient = 0
    documents = random_tree(12, seed=len(kind))
    work = work_of_documents(documents)
    shared = engine.forward_backward(work, SFT)
    shared_gradient = gradient(engine.packed)
    engine.zero_grad()
    engine.sharing = False
    plain = engine.forward_backward(work, SFT)
    plain_gradient = gradient(engine.packed)

    assert shared.loss == pytest.approx(plain.loss, rel=1e-5)
    assert shared.source_losses == pytest.approx(plain.source_losses, rel=1e-5)
    assert (shared_gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()
    prefixes = {tuple(document[:size]) for document in documents for size in range(1, len(document) + 1)}
    assert shared.computed_tokens == len(prefixes) < plain.computed_tokens == work.info.tokens


@pytest.mark.slow
def test_one_compiled_graph_takes_trees_and_packs_with_nothing_to_share_under_lora():
    trees = [work_of_documents(random_tree(count, seed=count)) for count in (2, 9, 30)]

    def all_figures(engine):
        return figures_of(engine) + [train_step(engine, tree, 0.0).grad_norm for tree in trees]

    settings = {"adapter": Adapter(4), "activation_checkpointing": "selective"}
    engine = engine_of("llama", share_prefixes=True, compile=True, **settings)
    assert engine.compiler.graphs == 2
    assert all_figures(engine) == pytest.approx(all_figures(engine_of("llama", **settings)), rel=1e-4)
    assert engine.compiler.graphs == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mamba 2", "Mamba"], ids=["passing state", "whole paths"])
def test_compiled_layers_with_a_scan_take_any_tree_under_lora_and_compile_nothing_again(monkeypatch, name):
    without_cpp(monkeypatch.setattr)
    trees = [work_of_documents(random_tree(count, seed=count)) for count in (1, 2, 9, 30)]

    def all_figures(engine):
        results = [train_step(engine, tree, 0.0) for tree in trees]
        return [figure for result in results for figure in (result.loss, result.grad_norm)]

    settings = {"adapter": Adapter(4), "activation_checkpointing": "selective"}
    engine = engine_of(family_config(name), share_prefixes=True, compile=True, **settings)
    graphs = engine.compiler.graphs
    assert all_figures(engine) == pytest.approx(all_figures(engine_of(family_config(name), **settings)), rel=1e-4)
    assert engine.compiler.graphs == graphs


@pytest.mark.parametrize(
    ("model", "adapter", "reason"),
    [
        (tiny_config("llama", attention_dropout=0.1), None, "dropout"),
        ("llama", Adapter(4, dropout=0.1), "dropout"),
        ("phimoe", None, "noise"),
        (family_config("Bloom"), None, "its whole decoder must see each document whole"),
        (family_config("Phi-3 with LongRoPE"), None, "rotary embedding changes in documents of over 13 tokens"),
    ],
    ids=["attention dropout", "LoRA dropout", "a router that samples", "a whole decoder on groups", "LongRoPE"],
)
def test_where_it_is_not_exact_auto_leaves_it_off_and_true_says_why(model, adapter, reason):
    engine = engine_of(model, adapter=adapter, shared=0.5)
    assert not engine.sharing
    assert reason in engine.checked.why_not_shared
    with pytest.raises(PackingError, match=f"train.share_prefixes=true would not be exact.*{reason}"):
        engine_of(model, adapter=adapter, share_prefixes=True)


def test_auto_changes_a_routers_loss_only_for_a_large_saving():
    assert not engine_of("mixtral", shared=0.1).sharing
    assert engine_of("mixtral", shared=0.3).sharing
    dense = engine_of("llama", shared=0.1)
    assert dense.sharing
    assert dense.settings.batching(share=False, routed=False).regrouped_tokens == 64
    assert dense.settings.batching(share=False, routed=True).regrouped_tokens is None


def test_auto_does_not_share_where_whole_paths_are_all_the_work():
    assert "leaves nothing to save" in engine_of(family_config("Mamba"), shared=0.5).checked.why_not_shared
    assert engine_of(family_config("Jamba"), shared=0.5).sharing


def blind_to_prefixes(query, key, value, segments, options):
    return attend("sdpa", query, key, value, Segments(segments.cu_seqlens, segments.host_cu_seqlens, 64), options)


def seeing_other_branches(query, key, value, segments, options):
    if segments.keys:
        value = value + 1e-5 * value.mean(0)
    return attend("sdpa", query, key, value, segments, options)


def losing_gradients(query, key, value, segments, options):
    if segments.keys:
        value = value.detach()
    return attend("sdpa", query, key, value, segments, options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(blind_to_prefixes, "logits"), (seeing_other_branches, "another branch"), (losing_gradients, "the gradient")],
)
def test_the_check_sees_a_kernel_that_is_wrong_only_on_a_branching_pack(monkeypatch, kernel, reason, dtype):
    assert engine_of("llama", dtype=dtype, shared=0.5).sharing
    monkeypatch.setitem(KERNELS, "sdpa", kernel)
    assert reason in engine_of("llama", dtype=dtype, shared=0.5).checked.why_not_shared
