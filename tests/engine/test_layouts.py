"""Every way of spreading the work gives the one-worker result."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from packing.engine.engine import TrainStep
from tests.model.tiny import tiny_model
from tests.support import config_of, epoch_of, sentences, write
from tests.training.ranks import Run, weights_of
from tests.training.reference import summed_losses

pytestmark = pytest.mark.slow

LAYOUTS = {
    "ddp": (2,),
    "fsdp": (2, "train.sharding=fsdp"),
    "sequence": (2, "train.sequence_parallel=2"),
    "2x2": (4, "train.sharding=fsdp", "train.sequence_parallel=2"),
    "shard group": (4, "train.sharding=fsdp", "train.shard_group=2", "train.activation_checkpointing=true"),
    "budget": (1, "train.forward_tokens=130"),
}


@pytest.fixture(scope="module")
def config(model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    held = [write(folder / f"{name}.parquet", text=sentences(count, count)) for name, count in (("a", 9), ("b", 14))]
    train = {"packs_per_step": 3, "max_steps": 20, "lr": 3e-3, "eval_every": 8}
    return config_of(model, corpus, seq_len=63, eval=held, train=train, run={"checkpoint_every": 10})


@pytest.fixture(scope="module")
def single(config, tmp_path_factory):
    return Run(config, tmp_path_factory.mktemp("single"))


def assert_close(run, expected):
    assert run["batch_digest"] == expected["batch_digest"]
    assert run["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert run["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert run["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_equals_one_worker_and_its_checkpoint_resumes_under_the_next(config, single, tmp_path, name):
    ranks, *settings = LAYOUTS[name]
    assert_close(Run(config, tmp_path, *settings, ranks=ranks), single)
    shutil.rmtree(tmp_path / "checkpoints/step-00000020")
    names = list(LAYOUTS)
    ranks, *settings = LAYOUTS[names[(names.index(name) + 1) % len(names)]]
    resumed = Run(config, tmp_path, *settings, ranks=ranks)
    assert "Resuming after step 10" in resumed.notices
    assert_close(resumed, single)


@torch.no_grad()
def test_evaluation_equals_a_plain_loop_and_leaves_training_alone(config, model, single, tmp_path):
    assert [line["step"] for line in single.metrics if "eval_loss" in line] == [8, 16, 20]
    trained = AutoModelForCausalLM.from_pretrained(model)
    trained.load_state_dict(
        {name[6:]: each for name, each in weights_of(single.folder).items() if name[:6] == "model/"}
    )
    totals = {}
    for name, file in zip("ab", config["data"]["eval"], strict=True):
        totals[name] = torch.tensor(list(summed_losses(trained, epoch_of(config_of(model, file, seq_len=63))[0]))).sum(
            0
        )
    last, (loss, targets) = single.metrics[-1], sum(totals.values()).tolist()
    assert (last["eval_loss"], last["eval_perplexity"]) == pytest.approx(
        (loss / targets, math.exp(loss / targets)), rel=1e-5
    )
    assert last["eval_source_loss"] == pytest.approx(
        {name: (a / b).item() for name, (a, b) in totals.items()}, abs=1e-5
    )
    assert Run(config, tmp_path, "data.eval=[]", "train.eval_every=null")["loss"] == single["loss"]


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "settings"),
    [
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, 2, ["train.sharding=fsdp"]),
        ("gpt_oss", {"router_aux_loss_coef": 0.0}, 3, []),
    ],
    ids=["fewer key-value heads than ranks", "heads that do not divide, a window and sinks"],
)
def test_sequence_parallel_handles_awkward_heads(config, model, tmp_path, kind, changes, ranks, settings):
    tiny_model(kind, vocab_size=320, **changes).save_pretrained(tmp_path / "model")
    common = (
        f"model.name={tmp_path / 'model'}",
        f"model.tokenizer={model}",
        "train.max_steps=4",
        "train.loss_weighting=document",
    )
    split = Run(config, tmp_path / "split", *common, *settings, f"train.sequence_parallel={ranks}", ranks=ranks)
    assert_close(split, Run(config, tmp_path / "whole", *common))


def test_under_fsdp_only_the_first_rank_loads_weights_and_bfloat16_keeps_them_float32(config, single, tmp_path):
    def forbid():
        if torch.distributed.get_rank():
            AutoModelForCausalLM.from_pretrained = None

    run = Run(config, tmp_path, "train.sharding=fsdp", "model.dtype=bfloat16", ranks=2, stop_at=3, before=forbid)
    assert run["loss"] == pytest.approx(single["loss"][:3], abs=2e-2) and run["loss"] != single["loss"][:3]
    assert {each.dtype for each in weights_of(tmp_path).values()} == {torch.float32}


@pytest.mark.parametrize("name", ["ddp", "shard group"])
def test_ddp_all_reduces_gradients_on_the_last_micro_batch_only(config, tmp_path, name):
    ranks, *settings = LAYOUTS[name]

    def reductions(packs):
        log = tmp_path / f"{packs}.txt"

        def watch():
            step = TrainStep.__call__

            def watched(*arguments):
                with torch.profiler.profile() as profile:
                    outcome = step(*arguments)
                if torch.distributed.get_rank() == 0:
                    log.write_text(str(sum(event.name == "c10d::allreduce_" for event in profile.events())))
                return outcome

            TrainStep.__call__ = watched

        sizes = (f"train.packs_per_step={packs}", "train.max_steps=1")
        Run(config, tmp_path / str(packs), *settings, *sizes, ranks=ranks, before=watch)
        return int(log.read_text())

    assert reductions(3 * ranks) == reductions(ranks) > 1
