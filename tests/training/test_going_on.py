"""What a resume or a branch keeps of a run's best loss, its patience and its schedule."""

import shutil
from pathlib import Path

import pytest

import packing
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import announce_changes
from packing.checkpoint.record import LossRecord
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.training.job.history import continue_history
from tests.support import config_of, sentences, steps_of, write
from tests.training.ranks import Run, job_of


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    """At the rate 0 no evaluation is better than the first, so the run stops early, at step 3."""
    folder = tmp_path_factory.mktemp("going_on")
    documents = write(folder / "long.parquet", text=[" ".join(sentences(12, seed)) for seed in range(12)])
    evaluated = write(folder / "a.parquet", text=sentences(5))
    train = {"packs_per_step": 4, "lr": 0, "eval_every": 1, "early_stopping": 2, "skip_spikes": 6}
    run = {"dir": str(folder / "run"), "keep_best": True, "keep_checkpoints": 1}
    return config_of(model, documents, eval=[{"path": evaluated}], train=train, run=run)


@pytest.fixture(scope="module")
def stopped(config):
    return Run(config, Path(config["run"]["dir"]))


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("data.eval={tmp}/a.parquet", "the file a.parquet has changed"),
        ("data.eval.0.max_rows=2", "max_rows"),
        ("train.eval_steps=1", "train.eval_steps was None and is now 1"),
        ("data.eval={tmp}/moved", None),
        ("train.z_loss=0.1", None),
        ("data.bad_rows=skip", None),
    ],
)
def test_the_best_loss_counts_for_as_long_as_it_is_measured_alike(config, stopped, tmp_path, override, reason):
    write(tmp_path / "a.parquet", text=sentences(5, seed=1))
    write(tmp_path / "moved/a.parquet", text=sentences(5))
    latest = checkpoints.newest(Location.of(stopped.folder))
    job = job_of(config, override.format(tmp=tmp_path))
    history, text = job.history_of(latest)
    assert bool(history.spikes.recent) == ("z_loss" not in override)
    if reason:
        assert reason in text
        assert (history.best_loss, history.best_step, job.has_finished(latest)) == (None, None, None)
        announce_changes(job_of(config, "train.lr=1").config, latest, history=history)
    else:
        assert (text, history.best_step, job.has_finished(latest)) == (None, 1, "train.early_stopping=2")


def test_a_run_that_stopped_early_goes_on_under_other_evaluation_data(config, stopped, tmp_path):
    assert stopped.kept() == ["step-00000001", "step-00000003"]
    folder = shutil.copytree(stopped.folder, tmp_path / "run")
    run = Run(config, folder, f"data.eval={write(tmp_path / 'b.parquet', text=sentences(5, seed=1))}")
    assert "start anew" in run.notices
    assert run.kept() == ["step-00000004", "step-00000006"]
    assert checkpoints.newest(Location.of(folder)).record.history.best_loss == run["eval_loss"][3]


@pytest.mark.parametrize(
    ("before", "now", "reason"),
    [
        (["train.objective=orpo"], ["train.objective=simpo"], "train.objective was orpo and is now simpo"),
        (["train.objective=dpo"], ["train.objective=dpo", "train.beta=0.5"], "train.beta was 0.1 and is now 0.5"),
        (["train.objective=dpo"], ["train.objective=dpo", "train.beta=0.1"], None),
    ],
)
def test_the_best_loss_starts_anew_under_another_objective(config, stopped, before, now, reason):
    record = checkpoints.newest(Location.of(stopped.folder)).record
    record = record.model_copy(update={"config": packing.load_config(config, before).saved()})
    settings = packing.load_config(config, now)
    history, text = continue_history(record, settings, stopped.job.evaluation, branch=False, same_stream=True)
    if reason:
        assert reason in text
        assert (history.best_loss, history.stale) == (None, 0)
    else:
        assert (text, history) == (None, record.history)


def test_an_export_that_is_no_longer_the_best_is_warned_of(config, stopped, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ray.init", None)  # a run that has finished only exports
    folder = shutil.copytree(stopped.folder, tmp_path / "run")
    packing.train(config, f"run.dir={folder}")
    assert "no longer the best" not in capsys.readouterr().err

    changes = ("train.eval_steps=1", "run.keep_best=false", "train.max_steps=4")
    Run(config, folder, *changes)
    packing.train(config, f"run.dir={folder}", *changes)
    assert "best still holds step 1, which is no longer the best" in capsys.readouterr().err


def test_a_release_stored_no_fingerprint_of_its_evaluation_so_the_configs_are_compared(config, stopped, tmp_path):
    latest = checkpoints.newest(Location.of(stopped.folder))
    record = latest.record.model_copy(update={"losses": LossRecord()})
    other = job_of(config, f"data.eval={write(tmp_path / 'a.parquet', text=sentences(5, seed=1))}")
    best_steps = [
        continue_history(record, job.config, job.evaluation, branch=False, same_stream=True)[0].best_step
        for job in (stopped.job, other)
    ]
    assert best_steps == [1, None]


def test_a_branchs_schedule_is_as_long_as_what_is_left(config, stopped, tmp_path):
    branch = (f"run.branch_from={stopped.folder}", f"run.dir={tmp_path}")
    same = job_of(config, *branch)
    assert same.schedule.steps == stopped.job.schedule.steps
    history, text = same.history_of(None)
    assert history.best_loss is None
    assert "start anew" in text

    job = job_of(config, *branch, "data.seq_len=32")
    *_, last = steps_of(job.spec, 4, cursor=job.start)
    assert job.schedule.steps == pytest.approx(last.info.number, abs=2)


def test_a_branch_that_is_left_no_row_says_so(config, tmp_path):
    """Of its rows, only the short one fits, and that is trained on in the parent's only step."""
    source = write(tmp_path / "a.parquet", text=["a cat", "a dog " * 200])
    tree = config_of(config["model"], source, shuffle=False, packing="none", train={"packs_per_step": 1})
    Run(tree, tmp_path / "parent", stop_at=1)
    with pytest.raises(PackingError, match="No row is left to train on after step 1"):
        Run(tree, tmp_path / "branch", f"run.branch_from={tmp_path / 'parent'}", "data.overlong=drop")
