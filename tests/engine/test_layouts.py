"""Every way of spreading the work gives the one-worker result."""

import shutil
from dataclasses import dataclass

import pytest

from packing.core.errors import PackingError
from tests.model.tiny import tiny_model
from tests.support import config_of, sentences, write
from tests.training.ranks import Run, assert_same_training

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Layout:
    ranks: int
    settings: tuple[str, ...] = ()

    def run(self, config, folder):
        return Run(config, folder, *self.settings, ranks=self.ranks)


LAYOUTS = {
    "one worker": Layout(1),
    "ddp": Layout(2),
    "fsdp": Layout(2, ("train.sharding=fsdp",)),
    "fsdp on 4": Layout(4, ("train.sharding=fsdp",)),
    "sequence": Layout(2, ("train.sequence_parallel=2",)),
    "2x2": Layout(4, ("train.sharding=fsdp", "train.sequence_parallel=2")),
    "shard group": Layout(4, ("train.sharding=fsdp", "train.shard_group=2", "train.activation_checkpointing=true")),
    "offloaded": Layout(2, ("train.offload=true",)),
    "2x2 offloaded": Layout(4, ("train.sharding=fsdp", "train.sequence_parallel=2", "train.offload=true")),
    "token budget": Layout(1, ("train.forward_tokens=130",)),
    "experts": Layout(2, ("train.expert_parallel=2",)),
    "experts on 4": Layout(4, ("train.expert_parallel=2", "train.activation_checkpointing=selective")),
    "experts in shard groups": Layout(4, ("train.expert_parallel=2", "train.shard_group=2")),
}


def assert_equal_to_one_worker_and_resumes(config, single, folder, first, then):
    """Train four steps under the layout `first`, and then the last two again under the layout `then`."""
    assert_same_training(LAYOUTS[first].run(config, folder), single)
    shutil.rmtree(folder / "checkpoints/step-00000004")
    resumed = LAYOUTS[then].run(config, folder)
    assert "Resuming after step 2" in resumed.notices
    assert_same_training(resumed, single)


@pytest.fixture(scope="module")
def config(model, corpus, tmp_path_factory):
    """Neither the three packs of a step nor the 63 tokens of a pack divide by two ranks."""
    folder = tmp_path_factory.mktemp("eval")
    held_out = [
        write(folder / "a.parquet", text=sentences(9, seed=9)),
        write(folder / "b.parquet", text=sentences(14, seed=14)),
    ]
    train = {"packs_per_step": 3, "max_steps": 4, "lr": 3e-3, "eval_every": 3}
    return config_of(model, corpus, seq_len=63, eval=held_out, train=train, run={"checkpoint_every": 2})


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("single"))


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("ddp", "fsdp"),
        ("fsdp", "sequence"),
        ("sequence", "2x2"),
        ("2x2", "shard group"),
        ("shard group", "token budget"),
        ("token budget", "ddp"),
        ("offloaded", "2x2 offloaded"),
    ],
)
def test_a_layout_equals_one_worker_and_its_checkpoint_resumes_under_the_next(config, single, tmp_path, first, then):
    assert_equal_to_one_worker_and_resumes(config, single, tmp_path, first, then)


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "sharding"),
    [
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, 2, "fsdp"),
        ("gpt_oss", {"router_aux_loss_coef": 0.0}, 3, "ddp"),
    ],
    ids=["fewer key-value heads than ranks", "heads that do not divide, a window and sinks"],
)
def test_sequence_parallel_handles_awkward_heads(config, model, tmp_path, kind, changes, ranks, sharding):
    tiny_model(kind, vocab_size=320, **changes).save_pretrained(tmp_path / "model")
    common = (
        f"model.name={tmp_path / 'model'}",
        f"model.tokenizer={model}",
        "train.max_steps=2",
        "train.loss_weighting=document",
    )
    layout = (f"train.sharding={sharding}", f"train.sequence_parallel={ranks}")
    split = Run(config, tmp_path / "split", *common, *layout, ranks=ranks)
    assert_same_training(split, Run(config, tmp_path / "whole", *common))


@pytest.fixture(scope="module")
def mixture(model, corpus, tmp_path_factory):
    """The config of a model with two experts."""
    folder = tmp_path_factory.mktemp("mixture")
    tiny_model("mixtral", vocab_size=320, num_local_experts=2, num_experts_per_tok=1).save_pretrained(folder)
    train = {"packs_per_step": 3, "max_steps": 4, "lr": 1e-3, "max_grad_norm": 0.5, "eval_steps": 1}
    base = {"name": str(folder), "tokenizer": str(model), "dtype": "float32"}
    return config_of(base, corpus, holdout=0.1, train=train, run={"checkpoint_every": 2})


@pytest.fixture(scope="module")
def single_mixture(mixture, tmp_path_factory):
    run = Run(mixture, tmp_path_factory.mktemp("single"))
    assert min(run["grad_norm"]) > 0.5  # so every step is clipped
    return run


@pytest.mark.parametrize(
    ("first", "then"),
    [("experts", "fsdp on 4"), ("experts on 4", "one worker"), ("one worker", "experts in shard groups")],
)
def test_split_experts_equal_one_worker_with_clipping_and_resume_under_another_layout(
    mixture, single_mixture, tmp_path, first, then
):
    assert_equal_to_one_worker_and_resumes(mixture, single_mixture, tmp_path, first, then)


@pytest.mark.parametrize(
    ("ranks", "settings", "words"),
    [
        (3, [], "does not divide the model's 2 experts"),
        (2, ["model.lora.targets=[q_proj, w1, w2, w3]"], "no LoRA on them"),
    ],
)
def test_experts_that_cannot_be_split_are_refused(mixture, tmp_path, ranks, settings, words):
    with pytest.raises(PackingError, match=words):
        Run(mixture, tmp_path, f"train.expert_parallel={ranks}", *settings, ranks=ranks)
