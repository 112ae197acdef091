"""Copies of the user's data are private, and go once they are not needed."""

import os
import signal
import stat
import subprocess
import sys
import time

import pandas as pd
import pytest

from packing.api.load_config import load_config
from packing.storage.location import Location
from packing.stream.read.opening import open_sources
from tests.support import config_of, epoch_of

HOLDS_A_COPY = """
from packing.storage.scratch import scratch_folder
(scratch_folder(None) / "converted/copy").write("secret")
print(flush=True)
input()
"""


def is_private(path):
    return stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0


def test_only_the_owner_can_read_a_copy(model, tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("text\nthe cat\n")
    (tmp_path / "b.jsonl").write_text('{"text": "a bird"}')
    config = config_of(model, file, tmp_path / "b.jsonl", {"path": pd.DataFrame({"text": ["a dog"]})})
    sources = open_sources(load_config(config).data, index=Location.of(tmp_path / "kept/index"))
    assert is_private(sources[0].files[0].stored_at.key) and is_private(sources[2].files[0].stored_at.key)

    config["data"]["cache_dir"] = str(tmp_path / "kept")
    epoch_of(config)
    copies = [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    assert len({path.relative_to(tmp_path).parts[1] for path in copies}) == 4  # converted, tables, tokens and index
    assert all(map(is_private, copies))


def test_the_cache_keeps_no_copy_of_what_a_file_once_held(tmp_path):
    file = tmp_path / "a.csv"
    for text in ("a secret", "redacted text"):
        file.write_text(f"text\n{text}\n")
        (source,) = open_sources(load_config(config_of("model", file, cache_dir=str(tmp_path / "cache"))).data)
    assert [str(path) for path in tmp_path.rglob("*.parquet")] == [source.files[0].stored_at.key]


@pytest.mark.parametrize("is_killed", [False, True])
def test_temporary_copies_go_with_their_process(tmp_path, is_killed):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_A_COPY], env=environment, **pipes) as process:
        process.stdout.readline()
        (folder,) = tmp_path.iterdir()
        assert is_private(folder) and (folder / "converted/copy").exists()
        if is_killed:
            process.send_signal(signal.SIGKILL)
        else:
            process.communicate(b"\n")
    deadline = time.monotonic() + 20 * is_killed
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not folder.exists()
