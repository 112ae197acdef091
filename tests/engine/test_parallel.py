"""Experts across ranks, and what FSDP and DDP hold and send."""

import shutil

import pytest
import torch

from packing.core.errors import PackingError
from packing.engine.parallel import local
from tests.engine.steps import figures_of, step_of, work_of
from tests.engine.test_layouts import assert_close
from tests.model.tiny import tiny_config, tiny_model
from tests.support import config_of
from tests.training.ranks import Run, on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    tiny_model("mixtral", vocab_size=320, num_local_experts=2, num_experts_per_tok=1).save_pretrained(folder)
    train = {"packs_per_step": 3, "max_steps": 6, "lr": 1e-3, "max_grad_norm": 0.5, "eval_steps": 1}
    names = {"name": str(folder), "tokenizer": str(model), "dtype": "float32"}
    return config_of(names, corpus, holdout=0.1, train=train, run={"checkpoint_every": 3})


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("single"))


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((2, "train.expert_parallel=2"), (4, "train.sharding=fsdp")),
        ((4, "train.expert_parallel=2", "train.activation_checkpointing=selective"), (1,)),
        ((1,), (4, "train.expert_parallel=2", "train.shard_group=2")),
    ],
)
def test_split_experts_equal_one_worker_with_clipping_and_resume_under_another_layout(
    config, single, tmp_path, first, then
):
    assert min(single["grad_norm"]) > 0.5
    assert_close(Run(config, tmp_path, *first[1:], ranks=first[0]), single)
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    resumed = Run(config, tmp_path, *then[1:], ranks=then[0])
    assert "Resuming after step 3" in resumed.notices
    assert_close(resumed, single)


def test_a_rank_whose_experts_get_no_token_hangs_nothing():
    def ignore_the_last_expert(model):
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, output: (*output[:2], torch.zeros_like(output[2])))

    def figures(**settings):
        config = tiny_config("mixtral", num_local_experts=2, num_experts_per_tok=1)
        return figures_of(step_of(config, before=ignore_the_last_expert, **settings), [[5, 9], [3]])

    split, whole = on_ranks(2, lambda: (figures(expert_parallel=2), figures()))[0]
    assert split == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["train.expert_parallel=3"], "does not divide the model's 2 experts"),
        (["train.expert_parallel=2", "model.lora.targets=[q_proj, w1, w2, w3]"], "no LoRA on them"),
    ],
)
def test_experts_that_cannot_be_split_are_refused(config, tmp_path, settings, words):
    with pytest.raises(PackingError, match=words):
        Run(config, tmp_path, *settings, ranks=int(settings[0][-1]))


def test_fewer_experts_than_ranks_are_sharded_without_padding():
    def held():
        experts = step_of(tiny_config("mixtral", num_local_experts=2), sharding="fsdp").packed.model.model.layers[0]
        return [local(each).untyped_storage().nbytes() / each.nbytes for each in experts.mlp.experts.parameters()]

    assert on_ranks(4, held) == [[1 / 4] * 2] * 4


def test_layers_that_stay_gathered_are_gathered_once_a_step_and_change_no_result():
    def take(layers):
        step = step_of("llama", sharding="fsdp", gathered_layers=layers)
        with torch.profiler.profile() as profile:
            step(work_of([9], [7], [5]), 1e-3)
        step.evaluate([work_of([9])], 1)
        gathers = sum(event.name == "c10d::_allgather_base_" for event in profile.events())
        return gathers, figures_of(step)

    (none, expected), (one, partly), (both, wholly) = on_ranks(2, lambda: [take(each) for each in range(3)])[0]
    assert (none, one, both) == (1 + 6 + 6, 1 + 6 + 1, 1 + 1 + 1)  # the root, and each of the two layers
    assert expected == partly == wholly


def test_the_next_layer_is_gathered_before_this_one_computes():
    def order():
        step = step_of("llama", sharding="fsdp")
        with torch.profiler.profile() as profile:
            step(work_of([9]), 1e-3)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events if event.name in ("c10d::_allgather_base_", "packing::attention")]

    assert on_ranks(2, order)[0].index("packing::attention") == 3


def test_ddp_holds_the_gradients_once():
    def storages():
        step, seen = step_of("llama"), []
        step(work_of([9], [7]), 1e-3), step(work_of([9], [7]), 1e-3)  # DDP remakes its buckets after the first
        step.heartbeat = lambda: seen.append(
            {each.grad.untyped_storage().data_ptr() for each in step.packed.parameters()}
        )
        step(work_of([9], [7]), 1e-3)
        return seen

    accumulating, reduced = on_ranks(2, storages)[0]
    assert accumulating == reduced and len(reduced) == 1
