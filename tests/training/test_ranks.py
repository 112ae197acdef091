"""The helper that most training tests stand on: it must report every failure, and carry nothing over."""

import os
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from packing.core.errors import PackingError
from tests.support import config_of
from tests.training.ranks import Run, on_ranks

pytestmark = pytest.mark.slow


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


def refuse():
    raise PackingError("refused")


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (refuse, PackingError, "^refused$"),
        (lambda: 1 / 0, RuntimeError, "(?s)On rank 1.*ZeroDivisionError"),
        (lambda: os._exit(3), RuntimeError, "Rank 1 died"),
    ],
    ids=["a refusal", "an exception", "a crash"],
)
def test_a_rank_that_fails_fails_its_test_and_not_the_next(fault, error, words):
    def fail_on_the_second_rank():
        if dist.get_rank() == 1:
            fault()
        threading.Event().wait()

    with pytest.raises(error, match=words):
        on_ranks(2, fail_on_the_second_rank)
    assert on_ranks(3, sum_of_ranks) == [3, 3, 3]


def test_ranks_that_hang_fail_their_test_and_are_ended():
    (server,) = on_ranks(1, os.getppid)
    with pytest.raises(TimeoutError, match=r"Ranks \[0, 1\]"):
        on_ranks(2, lambda: threading.Event().wait(), timeout_s=0.1)
    assert psutil.Process(server).children() == []


def test_a_rank_has_the_callers_surroundings_and_nothing_of_an_earlier_rank(tmp_path, monkeypatch):
    def look_and_leave_a_mark():
        was_marked = hasattr(torch, "mark")
        torch.mark = True
        return os.environ.get("PACKING_TEST_VARIABLE"), os.getcwd(), was_marked

    with monkeypatch.context() as patch:
        patch.setenv("PACKING_TEST_VARIABLE", "set")
        patch.chdir(tmp_path)
        assert on_ranks(1, look_and_leave_a_mark) == [("set", str(tmp_path), False)]
    assert on_ranks(1, look_and_leave_a_mark) == [(None, os.getcwd(), False)]


def test_a_metric_that_no_step_has_is_an_error(model, corpus, tmp_path):
    run = Run(config_of(model, corpus, train={"packs_per_step": 1, "max_steps": 2}), tmp_path)
    assert run["step"] == [1, 2]
    assert "eval_loss" not in run
    with pytest.raises(KeyError, match="eval_loss"):
        run["eval_loss"]
