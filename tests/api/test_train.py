"""Whole runs on Ray Train."""

import json
import os
import signal
from types import SimpleNamespace

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packing
from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.core.tokens import Packs
from packing.runtime.placement import Demand, place_on_cluster
from packing.runtime.ray_train.supervisor import Patience, Supervisor
from packing.training.trackers import Trackers
from tests.support import config_of, spec_of, steps_of
from tests.training.ranks import Run, job_of
from tests.training.reference import plain_loop, summed_losses

pytestmark = pytest.mark.usefixtures("cluster")


def column(result, key):
    values = [line[key] for line in result.metrics if key in line]
    assert values, f"no step has {key}"
    return values


def test_an_elastic_run_with_a_real_clusters_process_group_equals_a_plain_loop(
    model, corpus, tmp_path, monkeypatch, capsys
):
    # So that Ray's own TorchConfig sets up the process group.
    monkeypatch.setattr("packing.runtime.ray_train.process_group.is_on_loopback", lambda: False)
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


@pytest.fixture(scope="module")
def watched_run(cluster, model, corpus, tmp_path_factory):
    """A run with FSDP, sequence parallelism, LoRA and three evaluations, which gets SIGTERM in its last step."""
    train = {"packs_per_step": 3, "max_steps": 6, "lr": 1e-2, "eval_every": 2}
    config = load_config(config_of(model, corpus, holdout=0.1, train=train), ["model.lora.rank=4"])
    layout = ("train.workers=2", "train.sharding=fsdp", "train.sequence_parallel=2")
    folder = tmp_path_factory.mktemp("watched")
    feeder_counts = []  # after each evaluation

    def watch(_trackers, metrics):
        if "eval_loss" in metrics:
            actors = ray._private.state.actors().values()
            feeders = [actor for actor in actors if actor["ActorClassName"] == "_Feeder"]
            feeder_counts.append(sum(feeder["State"] == "ALIVE" for feeder in feeders))
        if metrics["step"] == 6:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Trackers, "on_step", watch)
        result = packing.train(config, f"run.dir={folder}", *layout)
    return SimpleNamespace(config=config, folder=folder, result=result, feeder_counts=feeder_counts)


def test_fsdp_sequence_parallelism_lora_and_evaluation_equal_one_worker(watched_run, tmp_path):
    result = watched_run.result
    single = Run(watched_run.config, tmp_path)
    assert column(result, "batch_digest") == single["batch_digest"] and len(single["eval_loss"]) == 3
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(result, key) == pytest.approx(single[key], rel=1e-4)
    merged = AutoModelForCausalLM.from_pretrained(result.model_dir)
    packs = Packs.join([step.packs for step in steps_of(single.job.evaluation)])
    loss, targets = torch.tensor(list(summed_losses(merged, packs))).sum(0)
    assert (loss / targets).item() == pytest.approx(single["eval_loss"][-1], abs=1e-4)
    assert (watched_run.folder / "adapter/adapter_model.safetensors").exists()


def test_evaluations_leave_no_actor(watched_run):
    after_first, _, after_third = watched_run.feeder_counts
    assert after_first > 0  # the training stream's
    assert after_third <= after_first + 1  # the last may not have ended yet


def test_a_signal_in_the_last_step_is_reported_and_the_model_is_still_written(watched_run):
    assert watched_run.result.stopped_by == signal.SIGTERM and watched_run.result.model_dir


def fail_on_one_rank(job, context, device):
    """The first rank waits in a collective, and so fails too."""
    if torch.distributed.get_rank() == 0:
        torch.distributed.barrier()
    os.write(2, b"a word from native code\n")
    try:
        {}["the first cause"]
    except KeyError:
        raise ValueError("the real error\nhas\nseveral\nlines, and is long" + "." * 400 + " to its end") from None


def test_a_workers_error_is_named_and_its_whole_traceback_is_kept(model, corpus, tmp_path):
    job = job_of(
        config_of(model, corpus, train={"workers": 2, "use_gpu": False}, run={"dir": str(tmp_path), "max_failures": 0})
    )
    placement = place_on_cluster(Demand.from_config(job.config))
    supervisor = Supervisor(job, placement, f"{__name__}:fail_on_one_rank", Patience.from_config(job.config.run))
    with pytest.raises(PackingError, match=r"ValueError: the real error has several .*\(rank 1 on ") as caught:
        supervisor.run()
    (log,) = (tmp_path / "logs").iterdir()
    assert str(caught.value).endswith(f"The traceback is in {log}") and len(str(caught.value)) < 700
    for words in ("in fail_on_one_rank", "KeyError: 'the first cause'", "to its end", "a word from native code"):
        assert words in log.read_text()


@pytest.mark.parametrize(
    ("workers", "message"), [(9, "train.workers=9 is more than the cluster"), (8, "tokenizing needs 1")]
)
def test_a_cluster_that_is_too_small_is_an_error_not_a_hang(model, corpus, tmp_path, monkeypatch, workers, message):
    monkeypatch.setattr("packing.runtime.placement._JOIN_WAIT_S", 0)
    with pytest.raises(PackingError, match=message):
        packing.train(config_of(model, corpus, train={"workers": workers}, run={"dir": str(tmp_path)}))
