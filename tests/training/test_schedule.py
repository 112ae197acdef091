import pytest

from packing.checkpoint.limits import limit_reached
from packing.config.train import TrainConfig
from packing.engine.optimizer import make_optimizer
from packing.stream.cursor import Address, Cursor
from packing.training.job.schedule import make_schedule
from tests.model.tiny import tiny_model
from tests.support import config_of, spec_of, steps_of


@pytest.fixture(scope="module")
def spec(model, corpus):
    return spec_of(config_of(model, corpus))


@pytest.fixture
def schedule(spec):
    return lambda **keys: make_schedule(TrainConfig(lr=1, **keys), spec, spec.start(), True)


def at(step, tokens=0):
    """The cursor before that step."""
    return Cursor(step=step - 1, source_tokens={"": tokens})


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4]),
        ("cosine", [1, 0.8828, 0.6, 0.3172]),
        ("wsd", [1, 1, 0.7333, 0.4667]),
    ],
)
def test_the_rate_warms_up_and_decays_towards_its_floor(schedule, name, rates):
    made = schedule(schedule=name, max_steps=6, warmup=2, decay=2, min_lr_ratio=0.2)
    assert [made.rate(at(step)) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-4)


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd"])
def test_steps_past_an_estimate_still_train(spec, schedule, name):
    made = schedule(schedule=name, epochs=2, min_lr_ratio=0)
    steps = len(list(steps_of(spec, 8, 2)))
    assert f"about {steps} steps (an estimate)" in str(made)
    assert made.rate(at(500)) == made.rate(at(steps)) > 0


def test_the_first_limit_decides_the_length(spec, schedule):
    limits = ({}, {"max_steps": 99}, {"max_steps": 99, "max_tokens": 1400})
    assert [schedule(**keys).steps for keys in limits] == [len(list(steps_of(spec, 8))), 99, 3]
    assert not schedule(max_steps=5, epochs=1).estimated


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd"])
def test_under_max_tokens_the_rate_follows_tokens_whatever_the_batch_size(schedule, name):
    keys = {"schedule": name, "max_tokens": "1e12", "warmup": 0.1, "min_lr_ratio": 0}
    rates = {"linear": [1, 0.5, 0.1 / 0.9], "cosine": [1, 0.5, 0.0302], "wsd": [1, 1, 0.5]}[name]
    for packs in (8, 32, [[0, 1], [5e11, 64]]):
        made = schedule(packs_per_step=packs, **keys)
        marks = (5e10, 1e11, 5.5e11, 9e11)
        assert [made.rate(at(7, mark)) for mark in marks] == pytest.approx([0.5, *rates], abs=1e-4)
        assert made.rate(at(1)) > 0 < made.rate(at(9, 10**12 - 10**5))


def test_a_ramp_counts_in_the_length(spec, schedule):
    ramp = ((0, 1), (5000, 4), (20_000, 16))
    assert schedule(packs_per_step=ramp, epochs=2).steps == pytest.approx(len(list(steps_of(spec, ramp, 2))), abs=2)


def test_a_run_ends_at_whichever_limit_comes_first():
    cursor = Cursor(Address(epoch=1), step=7, source_tokens={"a": 500})
    assert limit_reached(TrainConfig(), cursor) == "train.epochs=1"
    assert limit_reached(TrainConfig(max_steps=8), cursor) is None
    assert limit_reached(TrainConfig(max_steps=8, max_tokens=500), cursor) == "train.max_tokens=500"


def test_norms_and_biases_have_no_weight_decay():
    model = tiny_model("gpt2")
    decayed, plain = make_optimizer(model, TrainConfig(lr=1e-3)).param_groups
    names = {id(p): name for name, p in model.named_parameters()}
    assert (decayed["weight_decay"], plain["weight_decay"]) == (0.01, 0)
    assert {names[id(p)] for p in plain["params"]} == {
        name for name in names.values() if "ln_" in name or "bias" in name
    }
