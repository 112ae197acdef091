import os
from unittest import mock

import pytest


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working directory of a guide's reader. The variables that the `packing` command sets end with the test."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield tmp_path
