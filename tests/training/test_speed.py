"""train.profile, and the line that gives the measured speed."""

import collections
import json
import re
import statistics

import pytest

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.planner.search import Choice
from packing.planner.tuning import Tuning
from packing.storage.location import Location
from packing.training.worker import setup
from tests.bucket import serving
from tests.support import config_of
from tests.training.ranks import Run, patch_rank


@pytest.fixture
def config(model, corpus):
    return config_of(model, corpus, train={"packs_per_step": 2, "max_steps": 8})


def phases_in(file):
    events = json.loads(Location.of(str(file)).read())["traceEvents"]
    return collections.Counter(event["name"] for event in events if event.get("cat") == "user_annotation")


def test_a_profile_names_the_phases_changes_nothing_and_is_left_out_of_the_speed(config, tmp_path):
    plain = Run(config, tmp_path / "plain")
    assert not (plain.folder / "profile").exists()
    assert re.search(r"Measured over 5 steps: [\d,]+ tokens/s a worker, and a peak of [\d.]+ GB\.", plain.notices)

    Run(config, tmp_path / "run", stop_at=1)
    run = Run(config, tmp_path / "run", "train.profile=true")
    assert (run["batch_digest"], run["loss"]) == (plain["batch_digest"], plain["loss"])
    (file,) = (run.folder / "profile").iterdir()
    assert file.name == "steps-4-6.pt.trace.json" and str(file) in run.notices
    phases = phases_in(file)
    assert [phases[name] for name in ("waiting for data", "gradient reduction", "optimizer")] == [3, 3, 3]
    assert [phases[name] for name in ("making the batch", "forward", "backward")] == [6, 6, 6]
    speed = statistics.median(run["tokens_per_s"][step - 1] for step in (3, 7, 8))
    assert f"Measured over 3 steps: {speed:,.0f} tokens/s" in run.notices


def test_a_short_run_profiles_its_last_steps_into_object_storage_and_shows_the_plan(config):
    def with_a_plan():
        def tune(_blueprint, asked, *_):
            return Tuning(asked.untuned(), planned=Choice(asked.untuned(), peak_memory=2e9, seconds_per_token=1e-4))

        patch_rank(setup, "tune", tune)

    with serving() as bucket:
        run = Run(config, bucket("run"), "train.max_steps=3", "train.profile=1", ranks=2, before=with_a_plan)
        assert phases_in(bucket("run/profile/steps-3-3.pt.trace.json"))["forward"] == 1
    assert re.search(r"over 1 step: .* \(planned: 10,000\), and a peak of \S+ GB \(planned: 2\)", run.notices)


@pytest.mark.parametrize("value", ["-1", "soon", "1.5"])
def test_a_bad_value_is_named(config, value):
    with pytest.raises(PackingError, match=r"train\.profile: should be true, false or a number of steps"):
        load_config(config, [f"train.profile={value}"])
