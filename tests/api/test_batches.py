import json
import runpy
import subprocess
import sys
from itertools import islice

import pytest
import ray.train.torch
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import packing
from packing.core.errors import PackingError
from packing.model.weights.adapter import add_adapter
from packing.model.weights.adapter_settings import Adapter
from packing.runtime.ray_train.process_group import make_backend_config
from tests.formats.chats import jsonl
from tests.model.tiny import gradient
from tests.support import ROOT, config_of, epoch_of, sentences, spec_of, steps_of, write
from tests.training.ranks import Run
from tests.training.reference import plain_loop, summed_losses


@pytest.fixture
def config(model, corpus):
    return config_of(model, corpus, block_bytes=3000, train={"packs_per_step": 3, "max_steps": 6, "lr": 0})


def test_ready_batches_give_the_exact_gradient_through_the_models_own_loss(config, model):
    reference, prepared = (AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    totals, counts = zip(*summed_losses(reference, next(steps_of(spec_of(config), 3)).packs), strict=True)
    (sum(totals) / sum(counts)).backward()
    packing.prepare_model(prepared, 64)
    steps = [next(iter(packing.Batches(config, rank=rank, size=2))) for rank in (0, 1)]
    assert [len(step.batches) for step in steps] == [2, 2]
    for batch in steps[0].batches + steps[1].batches:
        (prepared(**batch).loss / 2).backward()  # as DDP would average them
    torch.testing.assert_close(gradient(prepared), gradient(reference), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("weighting", ["token", "document"])
@pytest.mark.parametrize("lora", [False, True])
def test_weights_and_document_weighting_reach_the_models_own_loss_and_the_trainers(model, tmp_path, weighting, lora):
    rows = [{"text": text, "weight": (0.5, 1, 3)[i % 3]} for i, text in enumerate(sentences(40, longest=12))]
    train = {"packs_per_step": 3, "max_steps": 1, "loss_weighting": weighting}
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows), train=train)
    reference, prepared = (AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    packs = next(steps_of(spec_of(config), 3)).packs
    weights = [rows[row]["weight"] for row in packs.origins["row"]]
    parts = [
        (weight * total, weight * count) if weighting == "token" else (weight * total / count, weight)
        for weight, (total, count) in zip(weights, summed_losses(reference, packs), strict=True)
    ]
    expected = sum(loss for loss, _ in parts) / sum(weight for _, weight in parts)
    expected.backward()

    prepared = packing.prepare_model(add_adapter(prepared, Adapter(2)) if lora else prepared, 64)
    steps = [next(iter(packing.Batches(config, rank=rank, size=2))) for rank in (0, 1)]
    loss = sum(prepared(**batch).loss / 2 for step in steps for batch in step.batches)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    if not lora:
        loss.backward()
        torch.testing.assert_close(gradient(prepared), gradient(reference), rtol=1e-4, atol=1e-6)
        run = Run(config, tmp_path / "run", ranks=2)
        assert run["loss"] + run["grad_norm"] == pytest.approx(
            [expected.item(), gradient(reference).norm().item()], rel=1e-4
        )


@pytest.mark.parametrize("weighting", ["token", "document"])
@pytest.mark.parametrize("fault", ["unshifted", "a mean of its own", "no weights"])
def test_a_models_own_loss_that_would_be_wrong_is_replaced(config, model, capsys, fault, weighting):
    class Faulty(LlamaForCausalLM):
        def forward(self, labels=None, num_items_in_batch=None, loss_weights=None, **inputs):
            output = super().forward(**inputs)
            if labels is not None:
                wanted = labels[0] if fault == "unshifted" else labels[0].roll(-1)
                items = (wanted >= 0).sum() if fault == "a mean of its own" else num_items_in_batch
                output.loss = F.cross_entropy(output.logits[0], wanted, reduction="sum") / items
            return output

    faulty = packing.prepare_model(Faulty.from_pretrained(model), 64)
    plain = packing.prepare_model(LlamaForCausalLM.from_pretrained(model), 64)
    assert ("from its logits instead" in capsys.readouterr().err) == (fault != "no weights")
    batch = next(iter(packing.Batches(config, f"train.loss_weighting={weighting}"))).batches[0]
    assert faulty(**batch).loss.item() == pytest.approx(plain(**batch).loss.item(), rel=1e-6)


def test_a_users_own_loss_is_kept_with_a_warning(config, model, capsys):
    def smoothed(logits, labels, *_, num_items_in_batch, **__):
        return F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum", label_smoothing=0.9) / num_items_in_batch

    customized = LlamaForCausalLM.from_pretrained(model)
    batch = next(iter(packing.Batches(config))).batches[0]
    customized.loss_function = smoothed
    output = packing.prepare_model(customized, 64)(**batch)
    assert output.loss == smoothed(output.logits, **batch) and "It is kept" in capsys.readouterr().err


@pytest.mark.slow
def test_leaving_the_loop_early_leaves_no_traceback(model, tmp_path):
    config = config_of(model, write(tmp_path / "a.parquet", 500, text=sentences(9000)), block_bytes=900)
    code = f"import packing\npacking.kept = steps = iter(packing.Batches({config}))\nnext(steps)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_its_state_resumes_on_any_size_and_refuses_another_stream(config):
    first = packing.Batches(config)
    digests, states = zip(*((step.digest, json.dumps(first.state_dict())) for step in first), strict=True)
    second = packing.Batches(config, rank=2, size=3)
    second.load_state_dict(json.loads(states[1]))
    assert len(digests) == 6 and tuple(step.digest for step in second) == digests[2:]
    with pytest.raises(PackingError, match=r"data\.seed"):
        packing.Batches(config, "data.seed=1").load_state_dict(json.loads(states[1]))


@pytest.fixture
def no_dashboard_polling(monkeypatch):
    """Leave out Ray Train's cleaner of placement groups, which waits 12 s for a dashboard that the tests lack."""
    monkeypatch.setattr("ray.train.v2.api.data_parallel_trainer.PlacementGroupCleanerCallback", ray.train.UserCallback)


@pytest.mark.usefixtures("cluster", "no_dashboard_polling")
def test_the_example_job_runs(config, model, tmp_path):
    main = runpy.run_path(str(ROOT / "jobs/own_loop.py"))["main"]
    result = main(
        config,
        f"run.dir={tmp_path}",
        "train.workers=2",
        "run.checkpoint_every=6",
        torch_config=make_backend_config(False, 99),
    )
    steps = list(islice(steps_of(spec_of(config), 3), 6))
    assert result.metrics["digest"] == steps[-1].info.digest
    assert result.metrics["loss"] == pytest.approx(plain_loop(model, steps, [0] * 6)[0][-1], abs=1e-5)


@pytest.mark.usefixtures("cluster", "no_dashboard_polling")
def test_peers_get_identical_batches_and_the_dataset_can_be_sharded(config, tmp_path):
    def work():
        steps = [[batch["input_ids"].tolist() for batch in step.batches] for step in packing.Batches(config)]
        packs = [row["input_ids"] for row in ray.train.get_dataset_shard("train").iter_rows()]
        (tmp_path / f"{ray.train.get_context().get_world_rank()}.json").write_text(
            json.dumps([steps, packs], default=lambda a: a.tolist())
        )

    dataset = packing.dataset(config, "data.actors=1")
    expected = epoch_of(config)[0]
    assert [token for row in dataset.take_all() for token in row["input_ids"]] == expected.ids.tolist()
    ray.train.torch.TorchTrainer(
        work,
        datasets={"train": dataset},
        torch_config=make_backend_config(False, 99),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first[0] == second[0] and len(first[0]) == 6
    assert len(first[1]) == len(second[1]) == len(expected) // 2 and first[1] != second[1]


def test_a_dataset_of_an_epoch_before_the_first_is_refused(config):
    with pytest.raises(PackingError, match="epoch should be a whole number from 1"):
        packing.dataset(config, epoch=0)
