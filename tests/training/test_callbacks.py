"""A user's callbacks."""

import pytest

import packing
from packing.core.errors import PackingError
from tests.support import config_of
from tests.training.ranks import Run

USERS_MODULE = """
import torch

class Recorder:
    def note(self, run, event):
        with open(f"{run.dir}/events-{run.rank}", "a") as file:
            print(event, run.step, file=file)

    def on_step(self, metrics, run):
        metrics["half"] = torch.tensor(metrics["step"] / 2)
        metrics["loss"] = None  # which must not reach the log
        if run.step == 3 and run.rank == 1:
            run.stop()

    def on_evaluate(self, metrics, run):
        self.note(run, "evaluate")

    def on_save(self, checkpoint, run):
        self.note(run, checkpoint.rpartition("/")[2])

    def on_end(self, run):
        self.note(run, "end")
"""


@pytest.fixture
def config(model, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_callbacks.py").write_text(USERS_MODULE)
    train = {"packs_per_step": 2, "max_steps": 6, "eval_every": 2, "eval_steps": 1}
    return config_of(model, corpus, holdout=0.1, train=train, run={"dir": str(tmp_path / "run")})


def test_a_users_callback_sees_every_event_adds_a_metric_and_stops_all_ranks_at_once(config, tmp_path):
    run = Run(config, tmp_path / "run", "train.callbacks=[own_callbacks:Recorder]", ranks=2)
    assert run["half"] == [0.5, 1, 1.5]
    assert None not in run["loss"]
    assert run.kept() == ["step-00000003"]
    for rank in (0, 1):
        assert (run.folder / f"events-{rank}").read_text().splitlines() == ["evaluate 2", "step-00000003 3", "end 3"]


@pytest.mark.parametrize(("event", "step"), [("on_step", 1), ("on_evaluate", 2), ("on_save", 6), ("on_end", 6)])
def test_a_callback_that_raises_on_one_rank_gives_its_traceback_and_a_checkpoint(config, tmp_path, event, step):
    def broken(self, *arguments):
        run = arguments[-1]
        return 1 / (run.rank - 1)

    callback_class = type("Own", (), {event: broken})
    config["train"] |= {"callbacks": [callback_class()], "sharding": "fsdp"}
    message = rf"(?s)Own, in {event}, failed on rank 1.*in broken.*ZeroDivision.*Step {step} has been"
    with pytest.raises(PackingError, match=message):
        Run(config, tmp_path / "run", ranks=2)
    assert (tmp_path / f"run/checkpoints/step-{step:08}/checkpoint.json").exists()


def test_a_misspelt_event_is_refused(config):
    config["train"]["callbacks"] = [type("Own", (), {"on_step_end": print})]
    with pytest.raises(PackingError, match="on_step_end, which is no event"):
        packing.train(config)
