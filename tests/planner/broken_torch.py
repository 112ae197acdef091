"""A torch that has lost one of the planner's private names."""

MISSING = "torch.distributed.device_mesh:DeviceMesh._concatenate"
_DELETION = "from torch.distributed.device_mesh import DeviceMesh; del DeviceMesh._concatenate"


def break_torch_for_the_planner(monkeypatch, folder):
    """Delete the name in the planner's process, which inherits `sys.path`."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(_DELETION)
    monkeypatch.syspath_prepend(folder / "site")
