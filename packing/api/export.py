"""`packing export`: a checkpoint as a `from_pretrained` folder."""

import json
import os
import tempfile

from packing.checkpoint.folders import Checkpoint, named
from packing.checkpoint.tensor_store import TensorStore
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.hub import Repository
from packing.exporting.model_card import make_model_card
from packing.exporting.model_folder import PRETRAINED, check_dtype, write_model
from packing.exporting.named_model import locate_base
from packing.exporting.serving import serving_advice
from packing.model.weights.load import is_4bit, stored_quantization
from packing.storage.location import Location
from packing.tokenization.model_source import ModelSource


def export(
    run_dir: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    dtype: str = "float32",
    adapter: bool = False,
    into_original: bool = False,
    push: str | None = None,
    public: bool = False,
) -> str:
    """Turn a checkpoint into a model folder that `from_pretrained` loads.

    ```python
    folder = packing.export("runs/main", out="exported", dtype="bfloat16")
    ```

    - `run_dir`: a run, whose newest checkpoint is taken, or one checkpoint's folder.
    - `out`: the folder to write, which must be new or empty. With `push`, it may be left out.
    - `dtype`: `"float32"`, `"bfloat16"` or `"float16"`.
    - `adapter`: for a LoRA run, write the adapter alone. By default the adapter is merged into its base model.
    - `into_original`: for a QLoRA run, merge into the base's
      [unquantized weights](lora.md#run-qlora-again-after-qlora). That is the export to quantize again. By default the
      adapter is merged into the 4-bit weights that it trained on.
    - `push`: a repository on the hub to upload the export to. It is private, unless `public` is true.

    It returns `out`, or without `out` the repository's name. See [Exporting](serving.md).
    """
    check_dtype(dtype, "--dtype")
    if public and not push:
        raise PackingError("--public needs --push.")
    if adapter and into_original:
        raise PackingError("--adapter merges nothing, so it cannot be combined with --into-original.")
    if out is None and not push:
        raise PackingError("Give --out, --push or both.")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Location.of(scratch if out is None else out)
        if folder.is_file() or folder.children():
            raise PackingError(f"{folder} already exists and is not empty. Delete it, or give another --out.")
        if push and not folder.is_local:
            raise PackingError("--push uploads from a local folder, so with --push, --out cannot be a URI.")
        checkpoint = named(os.fspath(run_dir), "RUN_DIR")
        record = checkpoint.record
        base = locate_base(checkpoint)
        if adapter and record.model.adapter is None:
            raise PackingError(f"--adapter needs a run with model.lora, and {checkpoint.folder} has none.")
        if into_original and record.model.adapter is not None:
            _require_original_weights(base)
        # Opened first, so that a bad name or token is reported before a long export.
        repository = Repository.open(push, public) if push else None

        store = TensorStore(checkpoint.folder)
        write_model(store, record, folder, dtype=dtype, adapter=adapter, source=base, into_original=into_original)
        if out is not None:
            notice(f"The model of step {checkpoint.step:,} is in {folder}")
        if advice := serving_advice(folder, record):
            notice(advice)
        if repository:
            card = make_model_card(record, repository.name, adapter, takes_images=_takes_images(checkpoint))
            (folder / "README.md").write(card)
            address = repository.upload(folder, f"Upload step {checkpoint.step}")
            notice(f"The model has been pushed to {address}")
    return str(push if out is None else folder)


def _require_original_weights(source: ModelSource) -> None:
    if is_4bit(stored_quantization(source.load_config())):
        raise PackingError(
            f"--into-original: the base, {source.name}, is stored in 4 bits, so it has no original weights. "
            "Export the --adapter, and merge that into the unquantized model with peft."
        )


def _takes_images(checkpoint: Checkpoint) -> bool:
    """Whether the model that trained has a vision tower, even if the data had no images."""
    config = json.loads((checkpoint.folder / PRETRAINED / "config.json").read())
    return bool(config.get("vision_config"))
