"""What the tests of stored forms share: copies of the fixtures, and a round trip through JSON."""

import json
import shutil
import sys

from pydantic import TypeAdapter

from packing.checkpoint.record import StoredForm
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"


def stored_and_read(value):
    """Return a part of a record, such as a cursor, as it comes back from a checkpoint."""
    adapter = TypeAdapter(list[type(value)], config=StoredForm.model_config)
    text = json.dumps(adapter.dump_python([value], mode="json"))
    return adapter.validate_python(json.loads(text))[0]


def expected_of(fixture_set):
    """Return what the released code went on to do, by item."""
    return json.loads((FIXTURES / fixture_set / "expected.json").read_text())


def enter_copy(fixture_set, tmp_path, monkeypatch):
    """Copy a set of fixtures with the models that it uses, and make the copy the working directory."""
    for folder in ("v1/model", "released/models/llama", fixture_set):
        shutil.copytree(FIXTURES / folder, tmp_path / folder, dirs_exist_ok=True)
    for row_function_module in ("rows", "filters"):
        monkeypatch.delitem(sys.modules, row_function_module, raising=False)
    monkeypatch.chdir(tmp_path / fixture_set)
    return tmp_path / fixture_set


def told(capsys):
    """Return what the user has been told since the last call, as one line."""
    return " ".join(capsys.readouterr().err.split())
