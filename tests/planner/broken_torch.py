"""A torch that has lost one of the planner's private names."""

MISSING = "torch.testing._internal.distributed.fake_pg"


def break_torch_for_the_planner(monkeypatch, folder):
    """Make the module fail to import in the planner's process, which inherits `sys.path`."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(f"import sys\nsys.modules[{MISSING!r}] = None\n")
    monkeypatch.syspath_prepend(folder / "site")
