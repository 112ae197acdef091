import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
assert NOTEBOOKS


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_from_top_to_bottom(model, chat_model, tmp_path, monkeypatch, file):
    is_grpo = "grpo" in file.stem
    monkeypatch.setenv("PACKING_MODEL", str(chat_model if is_grpo else model))
    monkeypatch.setenv("PACKING_STEPS", "2")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(file, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert ("held-out reward" if is_grpo else 'class="packing') in notebook.cells[-1].outputs[-1].data["text/html"]
