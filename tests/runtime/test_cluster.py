import os
import pickle

import pytest

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.engine.settings import EngineSettings
from packing.runtime.cluster import Capacity, NodeKind
from packing.runtime.placement import Demand, place_on_cluster
from packing.runtime.visibility import VisibilityCheck, list_data_paths, marking_folder
from packing.storage.credentials import Credentials
from packing.storage.location import Location
from tests.formats.chats import jsonl
from tests.support import config_of, spec_of, steps_of

HEAD = NodeKind(cpus=4, gpus=0, count=1)
CPUS = NodeKind(cpus=16, gpus=0, count=2)
GPUS = NodeKind(cpus=8, gpus=8, count=3)


def demand_of(*overrides):
    return Demand.from_config(load_config(config_of("any", "any"), overrides))


def place(monkeypatch, kinds, *overrides, known=True):
    monkeypatch.setattr("packing.runtime.placement.find_capacity", lambda: Capacity(kinds, known))
    return place_on_cluster(demand_of(*overrides))


def test_auto_counts_gpus_that_are_not_up_yet_and_leaves_their_cpus_alone(monkeypatch):
    placement = place(monkeypatch, [HEAD, GPUS], "train.packs_per_step=48")
    assert (placement.min_workers, placement.use_gpu, placement.pool.most) == (24, True, 4)


@pytest.mark.parametrize(
    ("override", "workers"), [("data.seed=0", 8), ("train.sequence_parallel=2", 16), ("train.shard_group=6", 12)]
)
def test_auto_asks_for_no_gpu_that_would_idle(monkeypatch, capsys, override, workers):
    assert place(monkeypatch, [HEAD, GPUS], override).max_workers == workers
    assert f"takes {workers} of 24 GPUs" in capsys.readouterr().err


def test_explicit_numbers_are_told_what_they_lose_and_what_would_divide():
    (said,) = EngineSettings(64, packs_per_step=8).idle_notices(32)
    assert "up to 75%" in said and "packs_per_step=32 would" in said and "train.workers=8." in said
    assert EngineSettings(64, packs_per_step=8, sequence_parallel=4).idle_notices(32) == []


def test_a_cluster_that_is_still_forming_is_waited_for(monkeypatch, capsys):
    stages = iter([[HEAD], [HEAD], [HEAD, NodeKind(8, 8, 1)], [HEAD, *[NodeKind(8, 8, 1)] * 2]])
    monkeypatch.setattr("packing.runtime.placement.find_capacity", lambda: Capacity(next(stages), True, by_hand=True))
    monkeypatch.setattr("time.sleep", lambda _: None)
    assert place_on_cluster(demand_of("train.workers=16")).use_gpu
    said = capsys.readouterr().err
    assert said.count("for another to join") == 2 and "no GPU" not in said


def test_training_on_cpus_is_never_silent(monkeypatch, capsys):
    assert not place(monkeypatch, [HEAD, CPUS]).use_gpu and "no GPU" in capsys.readouterr().err
    with pytest.raises(PackingError, match=r"train\.use_gpu"):
        place(monkeypatch, [HEAD], "train.workers=16", known=False)
    assert place(monkeypatch, [HEAD], "train.workers=16", "train.use_gpu=true", known=False).min_workers == 16


@pytest.mark.parametrize(
    ("kinds", "override", "message"),
    [
        ([HEAD, GPUS], "train.workers=25", "can ever hold: 24"),
        ([HEAD], "train.use_gpu=true", "can ever hold: 0"),
        ([GPUS], "train.workers=24", "tokenizing needs 1"),
    ],
)
def test_what_can_never_fit_is_an_error(monkeypatch, kinds, override, message):
    with pytest.raises(PackingError, match=message):
        place(monkeypatch, kinds, override)


@pytest.mark.usefixtures("cluster")
def test_a_path_that_another_node_cannot_see_is_named_with_advice(model, tmp_path, monkeypatch):
    """/proc/self/cwd is another folder in each process, as a local disk is on each node."""
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "a.jsonl", [{"text": "a b"}])

    def check(needed):
        visibility = VisibilityCheck(needed)
        visibility.asked_nodes.clear()  # so that the one node is asked too
        visibility.poll(60)

    check(list_data_paths(spec_of(config_of(model, tmp_path / "a.jsonl"))))
    with pytest.raises(PackingError, match=r"cannot see the source 'a'.*object storage"):
        check(list_data_paths(spec_of(config_of(model, "/proc/self/cwd/a.jsonl"))))
    with (
        pytest.raises(PackingError, match=r"cannot see run\.dir"),
        marking_folder(Location.of("/proc/self/cwd"), "run.dir") as needed,
    ):
        check(needed)
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_the_hub_token_travels_with_the_stream_and_is_not_shown(model, corpus, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    sent = pickle.dumps(spec_of(config_of(model, corpus)))
    monkeypatch.delenv("HF_TOKEN")
    next(steps_of(pickle.loads(sent)))
    assert os.environ["HF_TOKEN"] == "hf_secret" and "secret" not in repr(Credentials.of_this_process())
