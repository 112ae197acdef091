"""Whole runs on Ray Train."""

import json
import os
import signal

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from packing.config.loading import load_config
from packing.core.errors import PackingError
from packing.core.tokens import Packs
from packing.runtime.cluster import cluster_placement
from packing.runtime.supervisor import Supervisor
from packing.training.context import StepDone
from tests.support import config_of, spec_of, steps_of
from tests.training.ranks import Run, job_of
from tests.training.reference import plain_loop, summed_losses

pytestmark = pytest.mark.usefixtures("cluster")


def column(result, key):
    return [line[key] for line in result.metrics if key in line]


def test_an_elastic_run_with_a_real_clusters_process_group_equals_a_plain_loop(
    model, corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        "packing.runtime.train_job.is_on_loopback", lambda: False
    )  # so Ray's own TorchConfig sets it up
    monkeypatch.chdir(corpus.parent)
    train = {"workers": [1, 9], "cpus_per_worker": 3, "packs_per_step": 4, "max_steps": 20, "lr": 3e-3}
    config = config_of(model, corpus.name, block_bytes=2000, train=train, run={"dir": str(tmp_path)})
    result = packing.train(config)
    steps = list(steps_of(spec_of(config)))[:20]
    losses, norms, trained = plain_loop(model, steps, column(result, "lr"))

    assert "Workers: 2 on cpu" in capsys.readouterr().err
    assert "step-00000020" in (tmp_path / "checkpoints/checkpoint_manager_snapshot.json").read_text()
    assert column(result, "step") == list(range(1, 21))
    assert column(result, "batch_digest") == [step.info.digest for step in steps]
    assert column(result, "loss") == pytest.approx(losses, abs=1e-4) and losses[-1] < losses[0] - 0.5
    assert column(result, "grad_norm") == pytest.approx(norms, rel=1e-4)
    last = result.metrics[-1]
    assert last["consumed_tokens"] == sum(column(result, "tokens")) == last["source_tokens"]["corpus"]
    record = json.loads((tmp_path / "checkpoints/step-00000020/checkpoint.json").read_text())
    assert record["config"]["data"]["sources"][0]["path"] == str(corpus)  # not as a worker would resolve it

    saved = AutoModelForCausalLM.from_pretrained(result.model_dir)
    prompt = AutoTokenizer.from_pretrained(result.model_dir)("the cat", return_tensors="pt")
    torch.testing.assert_close(saved(**prompt).logits, trained(**prompt).logits, atol=1e-3, rtol=0)
    assert saved.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape[1] == prompt["input_ids"].shape[1] + 3


@pytest.mark.extended
def test_fsdp_sequence_parallelism_lora_and_evaluation_equal_one_worker(model, corpus, tmp_path):
    train = {"packs_per_step": 3, "max_steps": 6, "lr": 1e-2, "eval_every": 3}
    config = load_config(config_of(model, corpus, holdout=0.1, train=train), ["model.lora.rank=4"])
    layout = ("train.workers=2", "train.sharding=fsdp", "train.sequence_parallel=2")
    result, single = packing.train(config, f"run.dir={tmp_path / 'ray'}", *layout), Run(config, tmp_path / "single")

    assert column(result, "batch_digest") == single["batch_digest"] and len(single["eval_loss"]) == 2
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(result, key) == pytest.approx(single[key], rel=1e-4)
    merged = AutoModelForCausalLM.from_pretrained(result.model_dir)
    packs = Packs.join([step.packs for step in steps_of(single.job.evaluation)])
    loss, targets = torch.tensor(list(summed_losses(merged, packs))).sum(0)
    assert (loss / targets).item() == pytest.approx(single["eval_loss"][-1], abs=1e-4)
    assert (tmp_path / "ray/adapter/adapter_model.safetensors").exists()


@pytest.mark.extended
def test_evaluations_leave_no_actor_and_a_signal_in_the_last_step_is_reported(model, corpus, tmp_path, monkeypatch):
    feeders, handle = [], Supervisor._handle

    def watching(self, event, progress):
        if isinstance(event, StepDone):
            actors = ray._private.state.actors().values()
            feeders.append(sum(each["ActorClassName"] == "_Feeder" and each["State"] == "ALIVE" for each in actors))
            if event.metrics["step"] == 4:
                signal.raise_signal(signal.SIGTERM)
        handle(self, event, progress)

    monkeypatch.setattr(Supervisor, "_handle", watching)
    train = {"workers": 1, "max_steps": 4, "eval_every": 1, "eval_steps": 1, "packs_per_step": 1}
    result = packing.train(config_of(model, corpus, holdout=0.1, train=train, run={"dir": str(tmp_path)}))
    assert len(column(result, "eval_loss")) == 4 and max(feeders) > 0 and feeders[-1] <= feeders[0] + 1
    assert result.stopped_by == signal.SIGTERM and result.model_dir


def fail_on_one_rank(job, context, device):
    """The first rank waits in a collective, and so fails too."""
    if torch.distributed.get_rank() == 0:
        torch.distributed.barrier()
    os.write(2, b"a word from native code\n")
    try:
        {}["the first cause"]
    except KeyError:
        raise ValueError("the real error\nhas\nseveral\nlines, and is long" + "." * 400 + " to its end") from None


@pytest.mark.extended
def test_a_workers_error_is_named_and_its_whole_traceback_is_kept(model, corpus, tmp_path):
    job = job_of(
        config_of(model, corpus, train={"workers": 2, "use_gpu": False}, run={"dir": str(tmp_path), "max_failures": 0})
    )
    with pytest.raises(PackingError, match=r"ValueError: the real error has several .*\(rank 1 on ") as caught:
        Supervisor(job, cluster_placement(job.config), f"{__name__}:fail_on_one_rank").run()
    (log,) = (tmp_path / "logs").iterdir()
    assert str(caught.value).endswith(f"The traceback is in {log}") and len(str(caught.value)) < 700
    for words in ("in fail_on_one_rank", "KeyError: 'the first cause'", "to its end", "a word from native code"):
        assert words in log.read_text()


@pytest.mark.parametrize(
    ("workers", "message"), [(9, "train.workers=9 is more than the cluster"), (8, "tokenizing needs 1")]
)
def test_a_cluster_that_is_too_small_is_an_error_not_a_hang(model, corpus, tmp_path, monkeypatch, workers, message):
    monkeypatch.setattr("packing.runtime.cluster._FORMING_S", 1)
    with pytest.raises(PackingError, match=message):
        packing.train(config_of(model, corpus, train={"workers": workers}, run={"dir": str(tmp_path)}))
