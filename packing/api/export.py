"""`packing export`: a checkpoint as a `from_pretrained` folder."""

import os
import tempfile

from packing.checkpoint.folders import named
from packing.checkpoint.tensor_store import TensorStore
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.hub import Repository, model_card
from packing.exporting.model_folder import write_model
from packing.storage.location import Location

_DTYPES = ("float32", "bfloat16", "float16")


def export(
    run_dir: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    dtype: str = "float32",
    adapter: bool = False,
    push: str | None = None,
    public: bool = False,
) -> str:
    """Write a run's newest checkpoint, or the checkpoint folder given, to the folder `out`, and return that.

    A LoRA run is merged into its base model, unless `adapter` is set. `push` is a repository on the hub to upload it
    to, which is private unless `public`. Without `out`, that is returned.
    """
    if dtype not in _DTYPES:
        raise PackingError(f"--dtype should be one of {', '.join(_DTYPES)}, not {dtype}.")
    if not push and (out is None or public):
        raise PackingError("--public needs --push." if public else "Give --out, --push or both.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Location.of(scratch if out is None else out)
        if folder.is_file() or folder.children():
            raise PackingError(f"{folder} already exists and is not empty. Delete it, or give another --out.")
        if push and not folder.is_local:
            raise PackingError("--push uploads from a local folder, so --out cannot be a URI beside it.")
        checkpoint = named(os.fspath(run_dir), "RUN_DIR")
        if adapter and not checkpoint.record["config"]["model"]["lora"]:
            raise PackingError(f"--adapter needs a run with model.lora, and {checkpoint.folder} has none.")
        repository = Repository.open(push, public) if push else None  # first, since an export may take long
        write_model(TensorStore(checkpoint.folder), checkpoint.record, folder, dtype, adapter)
        if out is not None:
            notice(f"The model of step {checkpoint.step:,} is in {folder}")
        if repository:
            (folder / "README.md").write(model_card(checkpoint, repository.name, adapter))
            notice(f"It has been pushed to {repository.upload(folder, f'Upload step {checkpoint.step}')}")
    return str(push if out is None else folder)
