"""What a LoRA run must know when its base or its `init_from` came out of an earlier run.

It must neither round that run's update away, nor apply it twice.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from packing.checkpoint.run_folder import INITIAL_MODEL, RUN
from packing.checkpoint.stamps import STAMP, Stamp, adapters_in, read_stamp
from packing.compat.tokenization import optional_model_file
from packing.config.model import ModelConfig
from packing.core.errors import PackingError
from packing.exporting.shards import INDEX_FILE, SINGLE_FILE
from packing.model.weights.nf4_grid import lies_near_nf4_levels
from packing.model.weights.saved_adapter import ADAPTER_WEIGHTS, INIT_FROM_KEY, find_adapter_file
from packing.storage.location import Location
from packing.tokenization.downloads import download_files
from packing.tokenization.model_source import locate_model


@dataclass(frozen=True)
class Base:
    """The model that `model.name` names, and its stamp if it is an export."""

    name: str  # a hub id or an absolute path
    revision: str | None
    stamp: Stamp | None

    @classmethod
    def of(cls, model: ModelConfig) -> "Base":
        name = locate_model("model.name", model.name)
        return cls(name, model.revision, _find_stamp(name, model.revision))

    @property
    def merged_adapters(self) -> set[str]:
        """The ids of the adapters that are part of its weights."""
        return adapters_in(self.stamp) if self.stamp else set()

    def is_erased_by_nf4(self) -> bool:
        """Whether it is 4-bit weights plus an update, which quantizing would take back to those weights."""
        if self.stamp and self.stamp.get("merged_into_nf4"):
            return True
        if not self.stamp and not os.path.isabs(self.name):
            return False  # a published model is not downloaded just to look at it
        file = self._find_weights_file()
        try:
            return file is not None and lies_near_nf4_levels(file)
        except SafetensorError:
            return False  # loading the model reports a damaged file

    def _find_weights_file(self) -> str | None:
        """The local path of its safetensors file, or of the shard with the most tensors."""
        file_name = SINGLE_FILE
        if index := _find_file(self.name, self.revision, INDEX_FILE):
            tensor_counts = Counter(json.loads(Path(index).read_bytes())["weight_map"].values())
            file_name, _ = tensor_counts.most_common(1)[0]
        return _find_file(self.name, self.revision, file_name)


def lineage_of(init_from: str) -> set[str]:
    """The ids of a saved adapter and of those that it went on from. Another trainer's is known by its weights."""
    weights = find_adapter_file(init_from, ADAPTER_WEIGHTS)
    is_local = os.path.exists(os.path.expanduser(init_from))
    stamp = _find_stamp(str(weights.parent.absolute()) if is_local else init_from, revision=None)
    if stamp:
        return adapters_in(stamp)
    return {xxhash.xxh3_128_hexdigest(weights.read_bytes())}


def refuse_applying_twice(base: Base, init_from: str, lineage: set[str]) -> None:
    """Raise if the adapter in `init_from`, or another step of it, has been merged into the base."""
    # A stamp that lists no adapters does not link a run's best/ to its adapter/. Their folder does.
    run_folder = Path(base.name).resolve().parent
    adapter_file = find_adapter_file(init_from, ADAPTER_WEIGHTS).resolve()
    is_export_of_run = base.stamp and Path(base.name).name != INITIAL_MODEL
    are_of_one_run = is_export_of_run and (run_folder / RUN).exists() and adapter_file.is_relative_to(run_folder)
    if are_of_one_run or base.merged_adapters & lineage:
        raise PackingError(
            f"{INIT_FROM_KEY}: the adapter in {init_from} is already merged into model.name, {base.name}, and would be "
            f"applied twice. Leave out {INIT_FROM_KEY} to train a new adapter on the merged model, or set model.name "
            "to the adapter's own base."
        )


def _find_stamp(name: str, revision: str | None) -> Stamp | None:
    """The stamp of a local folder or of a hub repository."""
    file = _find_file(name, revision, STAMP)
    return read_stamp(Location.of(Path(file).parent)) if file else None


def _find_file(name: str, revision: str | None, file_name: str) -> str | None:
    """The local path of a model's file, or None if it has none. An outage of the hub is waited out."""
    download_files(name, revision, [file_name])
    return optional_model_file(name, file_name, revision)
