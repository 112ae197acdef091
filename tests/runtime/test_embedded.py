"""The command on its embedded Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.processes import Command
from tests.support import ROOT, config_of

pytestmark = pytest.mark.slow

# Appended to the installed training loop, to show that the workers run that copy and not the checkout's.
SAY_WHOSE_COPY = """
_run = run

def run(job, context, device):
    context.log("installed copy")
    _run(job, context, device)
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes.txt").write_text("mine")
    yield {**os.environ, "HOME": str(tmp_path / "home")}
    assert os.listdir(tmp_path / "home") == ["notes.txt"]


def install(folder):
    """From a git URL, which has pip build a wheel of the committed files. Gives the folder that it is in."""
    shutil.copytree(ROOT / "packing", folder / "source/packing")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder / "source")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
    ):
        subprocess.run(["git", *words], cwd=folder / "source", check=True, capture_output=True)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, f"git+{(folder / 'source').as_uri()}"], check=True
    )
    return folder / "site"


def test_the_installed_package_trains_stays_on_loopback_speaks_plainly_and_leaves_nothing(
    model, corpus, tmp_path, home
):
    config = config_of(model, corpus, train={"max_steps": 30, "workers": 2}, run={"dir": "run"})
    site = install(tmp_path)
    files = {file.relative_to(ROOT) for file in (ROOT / "packing").rglob("*.*") if file.suffix != ".pyc"}
    assert len(files) > 100
    assert [file for file in files if not (site / file).exists()] == []
    with (site / "packing/training/loop.py").open("a") as file:
        file.write(SAY_WHOSE_COPY)
    with Command(tmp_path, "train", config, env=home | {"PYTHONPATH": str(site)}, watch_addresses=True) as command:
        assert command.wait() == 0, command.output
        assert len(command.family) > 5 and not command.alive()
    assert command.addresses and command.addresses <= {"127.0.0.1", "::1"}
    for expected in (
        "installed copy",
        "Attention: sdpa",
        "Isolation check passed",
        "step 30/30  epoch 2",
        "rows read",
        "run/model",
    ):
        assert expected in command.output
    phases = [line.split()[0] for line in command.output.splitlines() if line.endswith("...")]
    assert [phase for phase in phases if phase not in ("Opening", "Checking")] == [  # these depend on the machine
        *("Loading", "Starting", "Starting", "Loading", "Choosing", "Training...", "Saving", "Writing")
    ]
    assert re.search(r"^step 1/30 .* lr \d.*  grad norm \d.*  left \d+:\d\d:\d\d$", command.output, re.MULTILINE)
    other_lines = command.output.replace("Starting Ray...\n", "").replace(str(tmp_path), "")
    assert "ray" not in other_lines.lower() and "\x1b" not in other_lines


def test_an_error_in_a_worker_is_one_line_and_leaves_nothing(model, corpus, tmp_path, home):
    with Command(
        tmp_path, "train", config_of(model, corpus), "model.attention=flash", "train.workers=1", env=home
    ) as command:
        assert command.wait() == 1
        assert not command.alive()
    assert command.output.splitlines()[-1].startswith("Error: model.attention=flash is unsupported")
    assert "Traceback" not in command.output


def test_ctrl_c_during_start_up_leaves_nothing(model, corpus, tmp_path, home):
    with Command(tmp_path, "train", config_of(model, corpus, train={"epochs": 999}), env=home) as command:
        command.until(lambda: command.alive("ray::RayTrainWorker"))
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.wait() == 130
        assert not command.alive()
    assert "Traceback" not in command.output


@pytest.mark.parametrize(
    ("override", "message"),
    [("train.workers=5000", "can ever hold"), ("data.sources=[gone]", "gone does not exist")],
)
def test_what_the_config_shows_is_reported_before_ray_starts(model, corpus, tmp_path, override, message):
    with Command(tmp_path, "train", config_of(model, corpus), override) as command:
        assert command.wait() == 1
    assert len(command.family) == 1
    assert message in command.output and len(command.output.splitlines()) == 1
