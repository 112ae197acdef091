import os
import shutil
import subprocess
import sys

import packing
from packing.config_file import load_config
from tests.support import PACKING, ROOT


def test_a_wheel_has_every_file_and_runs_outside_the_checkout(model, corpus, tmp_path):
    shutil.copytree(ROOT / "packing", tmp_path / "source/packing")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, tmp_path / "source"], check=True)

    def run(*arguments):
        env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, check=True
        ).stdout

    assert run("-c", "import packing; print(packing.__file__)").startswith(str(tmp_path / "site"))
    run("-m", "packing", "init", "my.yaml")
    run("-m", "packing", "inspect", "my.yaml", f"model.name={model}", f"data.sources=[{corpus}]", "--html", "a.html")
    assert load_config(tmp_path / "my.yaml").data.seq_len == 2048 and "<svg" in (tmp_path / "a.html").read_text()


def test_version_help_and_init_import_nothing_slow(tmp_path):
    for arguments in (["--version"], ["--help"], ["init", "a.yaml"]):
        done = subprocess.run(
            [PACKING[0], "-X", "importtime", *PACKING[1:], *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {
            "torch",
            "ray",
            "transformers",
            "pyarrow",
        }
        assert arguments != ["--version"] or packing.__version__ in done.stdout
    again = subprocess.run([*PACKING, "init", "a.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert again.returncode == 1 and "already exists" in again.stderr
