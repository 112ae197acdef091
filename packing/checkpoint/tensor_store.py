"""A checkpoint's tensors, by names that do not depend on how the model is sharded or wrapped.

They go through torch.distributed.checkpoint over pyarrow's filesystems, with a checksum of each file and no renames.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemBase

from packing.core.errors import PackingError
from packing.engine.optimizer import Optimizer
from packing.engine.reference import Reference
from packing.model.weights.towers import parked_tensors
from packing.storage.location import Location

MODEL, OPTIMIZER = "model/", "optimizer/"


class _Hashing(io.RawIOBase):
    def __init__(self, file: Any, store: "TensorStore") -> None:
        self.file, self.store, self.state, self.size = file, store, xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        try:
            self.file.write(data)
        except OSError as error:
            self.store.error = error  # torch.save would hide it behind an error of its own
            raise
        self.state.update(data)
        self.size += memoryview(data).nbytes
        self.store.heartbeat()
        return memoryview(data).nbytes


class TensorStore(FileSystemBase):
    def __init__(self, folder: Location, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.folder, self.heartbeat = folder, heartbeat
        self.written: dict[str, tuple[int, str]] = {}  # each file's size and checksum
        self.error: OSError | None = None

    def writer(self) -> Any:
        """The tensors are on the host already. Told to copy ahead, it would open a CUDA context all the same."""
        writer = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
        writer.fs = self  # type: ignore[assignment]
        return writer

    def reader(self) -> Any:
        reader = dcp.FileSystemReader(".")
        reader.fs = self  # type: ignore[assignment]
        return reader

    def shapes(self) -> dict[str, Any]:
        """The size and type of each stored tensor."""
        return self.reader().read_metadata().state_dict_metadata

    def load(self, tensors: dict[str, Any], alone: bool = False) -> None:
        """Fill the tensors in place. `alone`: without the other ranks."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is no process group
            dcp.load(tensors, storage_reader=self.reader(), no_dist=alone)

    def write(self, name: str, data: bytes) -> None:
        (self.folder / name).write(data, durable=True)
        self.written[name] = (len(data), xxhash.xxh3_128_hexdigest(data))

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        file = self.folder / path
        if "r" in mode:
            with file.open() as stream:
                self.heartbeat()
                yield stream if file.is_local else io.BufferedReader(stream, 1 << 20)
            return
        try:
            file.parent.make_folder()
            with (
                open(file.path, "wb")
                if file.is_local
                else file.fs.open_output_stream(file.path, compression=None) as stream
            ):
                hashing = _Hashing(stream, self)
                yield hashing
                if file.is_local:
                    stream.flush()
                    os.fsync(stream.fileno())
        except OSError as error:
            self.error = error
            raise
        self.written[path] = (hashing.size, hashing.state.hexdigest())

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix.removesuffix(".tmp")  # our own record marks completion, so metadata needs no rename

    def init_path(self, path: Any) -> Any:
        return path

    def rename(self, path: Any, new_path: Any) -> None:
        pass

    def mkdir(self, path: Any) -> None:
        pass

    def exists(self, path: Any) -> bool:
        return False  # every save has a new folder

    def rm_file(self, path: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def model_tensors(model: nn.Module, adapter_only: bool) -> dict[str, Tensor]:
    """A tied weight appears once, under its first name."""
    tensors: dict[str, Tensor] = {
        name: each for name, each in model.named_parameters() if each.requires_grad or not adapter_only
    }
    stored = () if adapter_only else model.state_dict().keys()
    tensors |= {name: each for name, each in model.named_buffers() if name in stored}
    tensors |= {} if adapter_only else parked_tensors(model)
    return {MODEL + name: each.detach() for name, each in tensors.items()}


def training_tensors(model: nn.Module, optimizer: torch.optim.Optimizer, adapter_only: bool) -> dict[str, Tensor]:
    moments = {
        f"{OPTIMIZER}{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    # Under FSDP only the first rank has the towers.
    return {name: each for name, each in model_tensors(model, adapter_only).items() if not each.is_meta} | moments


def restore(model: nn.Module, optimizer: Optimizer, store: TensorStore, adapter_only: bool) -> None:
    """The optimizer's settings come from the config. A weight whose rule has changed starts with no state."""
    stored: dict[str, Any] = store.shapes()
    expected = model_tensors(model, adapter_only)
    for name in expected.keys() | {name for name in stored if name.startswith(MODEL)}:
        if name not in expected or name not in stored or stored[name].size != expected[name].shape:
            raise PackingError(
                f"The checkpoint {store.folder} is of another model: {name.removeprefix(MODEL)} does not fit."
            )
    for name, parameter in model.named_parameters():
        state = optimizer.new_state(parameter) if parameter.requires_grad else {}
        if state and all(f"{OPTIMIZER}{name}/{key}" in stored for key in state):
            optimizer.state[parameter] = state
    store.load(training_tensors(model, optimizer, adapter_only))


def restore_reference(reference: Reference, store: TensorStore | None) -> None:
    """`store` is the run's own checkpoint. Without one, it is a branch that begins with the weights just restored."""
    if store is None:
        return reference.reset()
    if not reference.tensors().keys() <= store.shapes().keys():
        raise PackingError(
            f"This train.objective needs a reference model, and the run that saved {store.folder} kept none. "
            "Give another run.dir, and set run.branch_from to this one."
        )
    store.load(reference.tensors())
