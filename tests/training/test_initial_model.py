"""model.name as an earlier run, a checkpoint or an adapter; and a run's resolved.yaml as a config."""

import json
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.checkpoint.stamps import read_stamp
from packing.core.errors import PackingError
from packing.exporting.named_model import resolve_model
from packing.storage.location import Location
from packing.stream.fingerprint import fingerprint
from packing.training.job.initial_model import keep_initial_model
from packing.training.worker.settings import engine_settings
from tests.bucket import serving
from tests.exporting.test_export import loss_of
from tests.support import config_of
from tests.training.ranks import Run, assert_identical, job_of

LORA = ("model.lora.rank=4", "model.add_tokens=<|stop|>", "model.eos_token=<|stop|>")


@pytest.fixture(scope="module")
def tree(model, corpus):
    train = {"packs_per_step": 2, "max_steps": 2, "lr": 1e-2, "warmup": 0, "eval_on_start": True, "eval_steps": 99}
    return config_of(model, corpus, holdout=0.03, train=train)


@pytest.fixture(scope="module")
def first(tree, tmp_path_factory):
    """A LoRA run with a token of its own, which has written model/ and adapter/."""
    run = Run(tree, tmp_path_factory.mktemp("first"), *LORA)
    packing.train(tree, f"run.dir={run.folder}", *LORA)
    return run


@pytest.fixture
def earlier(first, tmp_path):
    return shutil.copytree(first.folder, tmp_path / "earlier")


def test_the_export_stops_on_the_eos_that_was_asked_for(first):
    assert AutoTokenizer.from_pretrained(first.folder / "model").eos_token_id == 320
    assert 320 in GenerationConfig.from_pretrained(first.folder / "model").eos_token_id


@pytest.mark.parametrize(
    ("inside", "overrides", "is_lora"),
    [("", (), False), ("checkpoints/step-00000002", ("model.lora.rank=2",), True), ("adapter", (), True)],
)
def test_a_run_starts_where_the_earlier_ended_and_outlives_it(
    tree, first, earlier, tmp_path, inside, overrides, is_lora
):
    if "checkpoints" in inside:
        shutil.rmtree(earlier / "model")  # so that it has to be exported
    overrides = (f"model.name={earlier / inside}", *overrides)
    begun = Run(tree, tmp_path / "second", *overrides, stop_at=1)
    assert begun["initial_eval_loss"][0] == pytest.approx(first["eval_loss"][-1], abs=1e-5)
    assert bool(begun.job.model.adapter) == is_lora

    shutil.rmtree(earlier)
    second = Run(tree, begun.folder, *overrides)
    result = packing.train(tree, f"run.dir={second.folder}", *overrides)
    assert loss_of(result.model_dir, second) == pytest.approx(second["eval_loss"][-1], abs=1e-4)
    branch = job_of(
        tree, f"run.dir={tmp_path / 'branch'}", f"run.branch_from={second.folder}", *overrides, "train.max_steps=3"
    )
    assert branch.parent.step == 2


def test_an_adapter_that_goes_on_training_is_exported_for_its_own_base(tree, first, model, tmp_path):
    same_keys = (*LORA, "model.lora.targets=all-linear", f"model.name={first.folder / 'adapter'}")
    job = job_of(tree, f"run.dir={tmp_path}", *same_keys)
    assert job.model.source.name == str(model)
    assert (job.saved_config["model"]["lora"]["rank"], job.saved_config["model"]["lora"]["alpha"]) == (4, 8)
    assert job_of(job.saved_config).model.adapter == job.model.adapter
    with pytest.raises(PackingError, match=r"model.lora.rank=8 differs .* has 4"):
        job_of(tree, f"run.dir={tmp_path}", *same_keys, "model.lora.rank=8")


@pytest.mark.parametrize("inside", ["", "checkpoints/step-00000002", "adapter"])
def test_the_commands_that_only_read_take_one_too(tree, first, earlier, tmp_path, inside):
    shutil.rmtree(earlier / "model")
    overrides = (f"model.name={earlier / inside}", f"run.dir={tmp_path / 'run'}")
    expected = packing.inspect(tree, *LORA)["tokens"]
    assert packing.inspect(tree, *overrides)["tokens"] == expected
    assert packing.Batches(tree, *overrides).state_dict() == packing.Batches(tree, *LORA).state_dict()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_an_engine_and_verify_load_its_weights(tree, first, earlier, inside):
    shutil.rmtree(earlier / "model")
    ids = torch.arange(3, 20)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(first.folder / "model")(ids[None]).logits[0]
    expected = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    with packing.Engine(tree, f"model.name={earlier / inside}") as engine:
        (log_probs,) = engine.log_probs([{"input_ids": ids.tolist()}])
    assert log_probs == pytest.approx(expected.numpy(), abs=1e-4)
    if inside:
        packing.verify(tree, f"model.name={earlier / inside}")


def test_plan_takes_a_checkpoint_that_has_no_export(tree, earlier, forked_planner):
    expected = packing.plan(tree, f"model.name={earlier / 'model'}")
    shutil.rmtree(earlier / "model")
    planned = packing.plan(tree, f"model.name={earlier}")
    assert {key for key in expected if planned[key] != expected[key]} <= {"model"}


def test_a_run_whose_checkpoints_are_deleted_stands_for_its_export(tree, earlier, tmp_path):
    shutil.rmtree(earlier / "checkpoints")
    job = job_of(tree, f"model.name={earlier}", f"run.dir={tmp_path / 'second'}")
    assert read_stamp(Location.of(job.model.source.name)) == read_stamp(Location.of(earlier / "model"))
    named = packing.load_config(tree, [f"model.name={earlier}"]).model
    assert resolve_model(named, tmp_path / "scratch").name == str(earlier / "model")


def test_the_first_runs_own_keys_do_not_undo_what_it_has_learnt(tree, model, tmp_path):
    keys = (f"model.tokenizer={model}", "model.add_tokens=<|stop|>", "train.eval_on_start=false")
    run = Run(tree, tmp_path / "first", *keys, stop_at=1)
    second = (*keys, f"model.name={run.folder}", f"run.dir={tmp_path / 'second'}")
    assert run.job.model.new_tokens == (320,)
    assert job_of(tree, *second).model.new_tokens == ()
    with pytest.raises(PackingError, match=r"Set model\.from_scratch=false"):
        job_of(tree, *second, "model.from_scratch=true")


def test_a_new_adapter_finds_its_base_after_its_run_has_moved(tree, earlier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ("model.name=earlier", "model.lora.rank=2", "train.eval_on_start=false")
    Run(tree, tmp_path / "second", *keys, stop_at=1)
    packing.export("second", out="second/adapter", adapter=True)
    by_another_path = job_of(tree, "run.dir=second", *keys, "model.name=earlier/checkpoints/step-00000002")
    assert by_another_path.model.source.name == str(tmp_path / "second/initial_model")

    shutil.rmtree(earlier)
    (tmp_path / "moved").mkdir()
    monkeypatch.chdir(tmp_path / "moved")
    base = shutil.move(tmp_path / "second", tmp_path / "moved/second") / "initial_model"
    packing.export("second", out="merged")
    assert job_of(tree, "run.dir=second", *keys).model.source.name == str(base)
    assert job_of(tree, "run.dir=third", "model.name=second/adapter").model.source.name == str(base)


def test_an_engines_adapter_names_a_base_that_lasts(tree, first, earlier, tmp_path):
    shutil.rmtree(earlier / "model")
    with packing.Engine(tree, f"model.name={earlier}", "model.lora.rank=2") as engine:
        engine.export(tmp_path / "adapter", adapter=True)
    base = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert [str(folder) for folder in (earlier / "bases").iterdir()] == [base]
    assert read_stamp(Location.of(base)) == read_stamp(Location.of(first.folder / "model"))


def test_a_run_on_object_storage_resumes_after_the_first_has_gone_on(tree, first, earlier):
    with serving() as bucket:
        config = packing.load_config(tree, [f"model.name={earlier}", f"run.dir={bucket('second')}"])
        base = keep_initial_model(config, resumes=False).model.name
        shutil.rmtree(earlier / "model")
        shutil.rmtree(earlier / "checkpoints")
        assert keep_initial_model(config, resumes=True).model.name == base
    assert read_stamp(Location.of(base)) == read_stamp(Location.of(first.folder / "model"))


def test_a_run_cannot_start_from_itself(tree, first):
    with pytest.raises(PackingError, match="this run's own folder"):
        job_of(tree, f"model.name={first.folder}", f"run.dir={first.folder}")


def test_resolved_yaml_repeats_the_run_and_resumes_it(tree, first, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(first.folder.parent)
    job = job_of(tree, f"run.dir={first.folder.name}", *LORA)
    assert job.saved_config == yaml.safe_load((first.folder / "resolved.yaml").read_text())
    monkeypatch.chdir(tmp_path)

    lora = job.saved_config["model"]["lora"]
    exported = json.loads((first.folder / "adapter/adapter_config.json").read_text())
    assert lora["alpha"] == exported["lora_alpha"]
    assert set(lora["targets"]) == {name.rpartition(".")[2] for name in exported["target_modules"]}

    resumed = job_of(first.folder / "resolved.yaml")
    assert resumed.folder == job.folder
    assert engine_settings(resumed.config) == engine_settings(job.config)
    assert set(engine_settings(resumed.config).may_split) == {"sequence_parallel", "expert_parallel"}
    assert fingerprint(resumed.spec, resumed.config.train) == fingerprint(job.spec, job.config.train)
    for config in (job.config, resumed.config):
        announce_changes(config, checkpoints.newest(job.folder))
    assert "Changed" not in capsys.readouterr().err

    assert_identical(Run(first.folder / "resolved.yaml", tmp_path / "again").folder, first.folder)


def test_intervals_in_epochs_end_at_the_same_steps_for_every_key(model, corpus, tmp_path):
    every = [f"{key}=0.5 epochs" for key in ("train.eval_every", "run.keep_every", "run.export_every")]
    tree = config_of(model, {"path": str(corpus), "max_rows": 40}, holdout=0.1)
    run = Run(tree, tmp_path, *every, "train.epochs=1.5", "train.packs_per_step=4", "run.keep_checkpoints=1")
    evaluated = [line["step"] for line in run.metrics if "eval_loss" in line]
    steps_per_epoch = run["epoch"].count(1)
    assert evaluated == pytest.approx([steps_per_epoch / 2, steps_per_epoch, 1.5 * steps_per_epoch], abs=1)
    assert evaluated[1] == steps_per_epoch > 4
    assert run.kept() == [f"step-{step:08}" for step in evaluated]
    assert sorted(path.name for path in (tmp_path / "snapshots").iterdir()) == [
        "epoch-0000.5",
        "epoch-0001",
        "epoch-0001.5",
    ]
