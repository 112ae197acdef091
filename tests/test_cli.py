import subprocess

import packing
from packing.config.loading import load_config
from tests.support import PACKING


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
    assert load_config(tmp_path / "a.yaml").data.seq_len == 2048
    assert again.returncode == 1 and "already exists" in again.stderr
