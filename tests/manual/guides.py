"""Following a guide in docs/guides/ as its reader would, with the files and commands that the page itself shows.

The page's fenced blocks are taken in order:

- A block with `title="NAME"` is saved as that file.
- Each line of a `bash` block is a command, and a `python` block is run.
- Any other block, such as `json` or `text`, only shows something.
"""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch
from markdown_it import MarkdownIt

from packing import cli
from packing.runtime.ray_train.supervisor import Outcome
from packing.training import loop
from tests.support import ROOT
from tests.training.ranks import LocalContext, on_ranks

GUIDES_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def follow(name, *, replace, overrides=(), programs=None):
    """Follow a guide in the working directory, and return what each command printed. Any failure is raised.

    `replace` maps texts of the page to the test's own, such as a model's name to a tiny model's folder. `overrides` are
    added to every `packing` command that is given a config. `programs` maps further programs' names to functions of
    their arguments. The result's keys are the commands as the page has them, and "python" for its Python blocks.
    """
    page = (ROOT / "docs/guides" / name).read_text()
    for text, replacement in replace.items():
        assert text in page, f"{name} does not have {text!r}"
        page = page.replace(text, str(replacement))

    def run_packing(*arguments):
        takes_config = any(argument.endswith(".yaml") for argument in arguments)
        _expect_success(cli.main, [*arguments, *(overrides if takes_config else ())])

    programs = {"packing": run_packing, "python": _run_script, **(programs or {})}
    outputs = {}
    variables = {"__name__": "__main__"}  # of the Python blocks, which go on from one another
    for block in MarkdownIt().parse(page):
        if block.type != "fence":
            continue
        if title := re.search(r'title="(.+?)"', block.info):
            Path(title[1]).write_text(block.content)
        elif block.info == "python":
            outputs["python"] = outputs.get("python", "") + _output_of(exec, block.content, variables)
        elif block.info == "bash":
            for line in block.content.replace("\\\n", "").splitlines():
                if words := shlex.split(line, comments=True):
                    outputs[shlex.join(words)] = _output_of(programs[words[0]], *words[1:])
    return outputs


def train_on_a_forked_rank(monkeypatch):
    """Make `packing train` run its real loop on a forked rank. A Ray job takes ten times as long to start."""

    class ForkingSupervisor:
        def __init__(self, job, *_, **__):
            self.job = job

        def run(self):
            job = self.job
            on_ranks(1, lambda: loop.run(job, LocalContext(job, stop_at=None), torch.device("cpu")))
            return Outcome(stopped_by=None, results=[])

    monkeypatch.setattr("packing.api.train.Supervisor", ForkingSupervisor)
    monkeypatch.setattr("packing.api.train.has_cluster", lambda: False)
    monkeypatch.setattr("packing.api.train.ray_session", lambda: contextlib.nullcontext(lambda cpus: None))


def _run_script(file, *arguments):
    with mock.patch.object(sys, "argv", [file, *arguments]):
        _expect_success(runpy.run_path, file, None, "__main__")


def _expect_success(function, *arguments):
    try:
        function(*arguments)
    except SystemExit as ending:
        assert not ending.code, f"{arguments[0]} ended with the status {ending.code}"


def _output_of(function, *arguments):
    """Call a function, and return what it wrote to both streams. That is also printed, for a failure's report."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            function(*arguments)
    finally:
        text = output.buffer.getvalue().decode()
        print(text)
    return text
