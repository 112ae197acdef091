"""Messages go through the logger "packing", and reach standard error once."""

import io
import itertools
import logging
import logging.handlers
import subprocess
import sys
import time

import pytest

from packing.core.console import Progress, bypassing_root_logger, log_error, notice, notice_if_slow, warn

LOGGER = logging.getLogger("packing")
ROOT_LOGGER = logging.getLogger()


@pytest.fixture(autouse=True)
def _logging_is_unconfigured(monkeypatch):
    monkeypatch.setattr(ROOT_LOGGER, "handlers", [])
    monkeypatch.setattr(LOGGER, "handlers", list(LOGGER.handlers))
    level = LOGGER.level
    yield
    LOGGER.setLevel(level)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def use_terminal(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return terminal


def capture(logger):
    """Give `logger` a handler, and return a function that lists the (level, message) of all that it has got."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    return lambda: [(record.levelname, record.getMessage()) for record in handler.buffer]


def test_without_configuration_messages_are_plain_lines_on_standard_error(capsys):
    notice("100% of %s rows")
    warn("slow")
    notice("Isolation: masks\nWarning: no kernel\n  install it")
    log_error("no such file")
    written = capsys.readouterr()
    assert written.out == ""
    assert written.err == (
        "100% of %s rows\nWarning: slow\nIsolation: masks\nWarning: no kernel\n  install it\nError: no such file\n"
    )


@pytest.mark.parametrize("logger", [LOGGER, ROOT_LOGGER], ids=["packing", "root"])
def test_a_programs_handler_gets_each_message_at_its_level_and_nothing_is_written_twice(logger, capsys):
    messages = capture(logger)
    notice("two\nlines")
    warn("slow")
    notice("Warning: from a worker")
    notice("Isolation: masks\nWarning: no kernel\n  install it\nWarning: another")
    assert messages() == [
        ("INFO", "two\nlines"),
        ("WARNING", "slow"),
        ("WARNING", "from a worker"),
        ("INFO", "Isolation: masks"),
        ("WARNING", "no kernel\n  install it"),
        ("WARNING", "another"),
    ]
    assert capsys.readouterr().err == ""


def test_a_level_silences_what_is_below_it(capsys):
    LOGGER.setLevel(logging.WARNING)
    notice("Isolation: masks\nWarning: no kernel")
    assert capsys.readouterr().err == "Warning: no kernel\n"
    LOGGER.setLevel(logging.ERROR)
    warn("slow")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("log", [notice, warn, log_error])
def test_no_handler_sees_secrets_or_control_characters(log):
    messages = capture(LOGGER)
    log("s3://key:SECRET@bucket/a?sig=SECRET has \x1b[2J")
    assert [text for _, text in messages()] == ["s3://bucket/a has \\x1b[2J"]


def test_the_root_logger_can_be_bypassed(capsys):
    messages = capture(ROOT_LOGGER)
    with bypassing_root_logger():
        notice("inside")
    notice("after")
    assert capsys.readouterr().err == "inside\n"
    assert messages() == [("INFO", "after")]


def test_importing_keeps_the_root_logger_and_a_level_that_was_set_before():
    program = """
import logging
logging.getLogger("packing").setLevel(logging.WARNING)
from packing.core.console import notice, warn
assert logging.root.handlers == [] and logging.root.level == logging.WARNING
notice("hidden")
warn("first")
logging.basicConfig()
warn("second")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == "Warning: first\nWARNING:packing:second\n"


def test_progress_is_logged_at_first_then_every_ten_seconds_and_at_the_end(capsys):
    with Progress(clock=itertools.count().__next__) as progress:  # one second a step
        for step in range(1, 46):
            progress.show(f"step {step}", step / 100)
    lines = capsys.readouterr().err.splitlines()
    assert [int(line.split()[1]) for line in lines] == [*range(1, 21), 30, 40, 45]
    assert lines[:2] == ["step 1", "step 2  left 0:01:38"]


def test_a_terminal_gets_a_live_bar_and_keeps_the_last_line(monkeypatch):
    terminal = use_terminal(monkeypatch)
    with Progress() as progress:
        progress.show("step 1", 0.5)
    assert "━" in terminal.getvalue()
    assert terminal.getvalue().endswith("step 1\n")


def test_there_is_no_live_bar_when_info_is_silenced(monkeypatch):
    terminal = use_terminal(monkeypatch)
    LOGGER.setLevel(logging.WARNING)
    with Progress() as progress:
        progress.show("step 1", 0.5)
    assert terminal.getvalue() == ""


def test_a_programs_handler_gets_the_progress_lines_in_place_of_the_live_bar(monkeypatch):
    terminal = use_terminal(monkeypatch)
    messages = capture(LOGGER)
    with Progress() as progress:
        progress.show("step 1", 0.5)
        progress.show("step 2", 1.5)
    assert messages() == [("INFO", "step 1"), ("INFO", "step 2")]
    assert terminal.getvalue() == ""


def test_only_a_slow_phase_is_named(capsys):
    with notice_if_slow("quick", after_s=60):
        pass
    assert capsys.readouterr().err == ""
    with notice_if_slow("slow", after_s=0):
        while not (said := capsys.readouterr().err):
            time.sleep(0.01)
    assert said.startswith("slow")
