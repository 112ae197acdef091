"""Copies of a trained model that stay as they are, whatever its run goes on to do. Later training starts from them."""

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from packing.checkpoint.folders import CHECKPOINTS, Checkpoint
from packing.checkpoint.run_folder import BASES
from packing.checkpoint.stamps import LAST_FILES, is_exported, read_stamp, stamp_of
from packing.checkpoint.tensor_store import TensorStore
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.exporting.model_folder import write_model
from packing.exporting.named_model import BASE_KEY, find_export, locate_adapters_base, locate_base
from packing.model.weights.saved_adapter import ADAPTER_CONFIG
from packing.storage.location import Location, writing_to

ORIGIN = "origin.json"  # in a run's copy: what it is a copy of
_OTHER_TRAINERS_STATE = (".pt", ".pth")  # such as an optimizer's, beside an adapter
_ID_DIGITS = 8  # of a checkpoint's id, in a folder's name


def is_kept_as_adapter(checkpoint: Checkpoint) -> bool:
    """Tell whether the run's model/ is an adapter."""
    lora = checkpoint.record.model_settings.lora
    return bool(lora and not lora.merge)


def copy_checkpoint(checkpoint: Checkpoint, copy: Location) -> None:
    """Write the checkpoint in the form of its run's model/. If the run has exported it, that export is copied."""
    as_adapter = is_kept_as_adapter(checkpoint)
    if export := find_export(checkpoint, as_adapter):
        copy_model(export, copy)
        return
    notice(f"Exporting {checkpoint.folder}...")
    store = TensorStore(checkpoint.folder)
    write_model(store, checkpoint.record, copy, adapter=as_adapter, source=locate_base(checkpoint))


def copy_model(original: Location, copy: Location) -> None:
    """Copy a model's folder. Our own exports are replaced and never rewritten, so their weights can be hard links."""
    is_ours = read_stamp(original) is not None
    with writing_to(copy):
        for name in sorted(original.files(), key=lambda name: name in LAST_FILES):
            if name == ORIGIN or name.startswith((".", "checkpoint-")) or name.endswith(_OTHER_TRAINERS_STATE):
                continue
            source = os.path.realpath((original / name).path)
            target = Path((copy / name).path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if name == ADAPTER_CONFIG:  # only the original's place tells where its base has moved to
                settings = json.loads((original / name).read())
                settings[BASE_KEY] = locate_adapters_base(original.path, settings.get(BASE_KEY))
                target.write_text(json.dumps(settings, indent=2))
            elif is_ours and name.endswith(".safetensors"):
                with suppress(OSError):  # as on another disk
                    os.link(source, target)
            if not target.exists():
                shutil.copyfile(source, target)


def lasting_export(checkpoint: Checkpoint) -> Location:
    """Return the checkpoint's model in a folder of its own run that is never replaced. It is written if need be."""
    advice = f"Run `packing export {checkpoint.folder} --out DIR`, and set model.name to that folder."
    if not checkpoint.folder.is_local or checkpoint.folder.parent.name != CHECKPOINTS:
        raise PackingError(f"model.name: {checkpoint.folder} is in no run's folder on a disk. {advice}")
    record = checkpoint.record
    as_adapter = is_kept_as_adapter(checkpoint)
    checkpoint_id = stamp_of(record, as_adapter)["checkpoint"][:_ID_DIGITS]
    folder = checkpoint.run_folder / BASES / f"step-{record.cursor.step:08}-{checkpoint_id}"
    if is_exported(folder, record, as_adapter):
        return folder
    if not find_export(checkpoint, as_adapter) and (fault := checkpoint.fault(slice(None))):
        raise PackingError(f"model.name: the checkpoint {checkpoint.folder} is damaged: {fault}.")

    # The runs of a sweep may all be here at once. Each writes a folder of its own, and the first to finish wins.
    partial = folder.parent / f".{folder.name}.{uuid.uuid4().hex[:_ID_DIGITS]}"
    with writing_to(folder, advice):
        partial.make_folder()
        try:
            copy_checkpoint(checkpoint, partial)
            os.rename(partial.path, folder.path)
        except OSError:
            if not is_exported(folder, record, as_adapter):
                raise
        finally:
            partial.delete()
    notice(f"That model is kept in {folder}, since the new training needs it to go on.")
    return folder
