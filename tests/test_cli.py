"""The `packing` command itself. Each subcommand's work is tested in tests/api."""

import subprocess

import packing
from tests.support import PACKING

SLOW_MODULES = {"torch", "ray", "transformers", "pyarrow"}


def run_command(folder, *arguments, python_options=()):
    python, *module = PACKING
    return subprocess.run([python, *python_options, *module, *arguments], cwd=folder, capture_output=True, text=True)


def test_version_help_and_init_import_nothing_slow(tmp_path):
    outputs = {}
    for arguments in (["--version"], ["--help"], ["init", "a.yaml"]):
        done = run_command(tmp_path, *arguments, python_options=["-X", "importtime"])
        assert done.returncode == 0, done.stderr
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & SLOW_MODULES
        outputs[arguments[0]] = done.stdout
    assert outputs["--version"] == f"packing {packing.__version__}\n"


def test_init_writes_a_config_that_loads_and_never_overwrites_one(tmp_path):
    first = run_command(tmp_path, "init", "a.yaml")
    assert first.returncode == 0
    assert first.stderr.startswith("Wrote a.yaml.")
    assert packing.load_config(tmp_path / "a.yaml").data.seq_len == "auto"
    again = run_command(tmp_path, "init", "a.yaml")
    assert again.returncode == 1
    assert again.stderr == "Error: Cannot write a.yaml: it already exists.\n"
