"""The undocumented parts of torch.distributed.checkpoint (DCP): its hooks for files, and its copy to host memory.

DCP's own remote storage needs fsspec and renames. Its writer and reader do all their I/O through an attribute `fs`,
so replacing that lets the caller open every file itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from queue import Queue
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.futures import Future

from packing.compat.lookup import MissingPrivateName, PrivateName

_FILESYSTEM_BASE = PrivateName("torch.distributed.checkpoint.filesystem:FileSystemBase")
_WRITE_FILES = PrivateName("torch.distributed.checkpoint:FileSystemWriter._write_data")
_STAGER = PrivateName("torch.distributed.checkpoint.staging:BlockingAsyncStager")

OpenFile = Callable[[str], AbstractContextManager[Any]]  # from a file's name in the checkpoint to a binary stream
Storage = TypeVar("Storage", dcp.FileSystemWriter, dcp.FileSystemReader)


def copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return copies in host memory, once they are complete. A sharded tensor stays sharded."""
    stager = _STAGER.get()()
    return stager.stage(tensors)


def storage_writer(create_file: OpenFile, file_bytes: int) -> dcp.FileSystemWriter:
    """Make a writer for `dcp.save` of tensors on the host. `create_file` must make each file durable itself.

    A rank begins a new file wherever the next tensor would take the last one over `file_bytes`.
    """
    return _with_filesystem(_BoundedFileWriter(file_bytes), create_file)


def storage_reader(open_file: OpenFile) -> dcp.FileSystemReader:
    """Make a reader for any number of calls of `dcp.load`. It reads the checkpoint's metadata only once."""
    return _with_filesystem(_CachingReader(), open_file)


def _with_filesystem(storage: Storage, open_file: OpenFile) -> Storage:
    base = _FILESYSTEM_BASE.get()
    if not isinstance(getattr(storage, "fs", None), base):  # or it would use the working directory, in silence
        raise MissingPrivateName(
            f"The installed torch has no {type(storage).__name__}.fs, which packing needs for checkpoints. "
            "Upgrade packing, or install a version of torch that its README lists."
        )
    filesystem_class = type("FlatFolder", (_FlatFolder, base), {})
    storage.fs = filesystem_class(open_file)
    return storage


class _CachingReader(dcp.FileSystemReader):
    """DCP's own reader unpickles the metadata of all tensors for every load, and an export loads them one by one."""

    def __init__(self) -> None:
        super().__init__(".")
        self._cached_metadata: dcp.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        if self._cached_metadata is None:
            self._cached_metadata = super().read_metadata(*args, **kwargs)
        return self._cached_metadata


class _BoundedFileWriter(dcp.FileSystemWriter):
    """DCP's own writer makes one file for each rank, or else one for each tensor."""

    def __init__(self, file_bytes: int) -> None:
        # Told to copy ahead, the writer would open a CUDA context even for tensors on the host.
        super().__init__(".", sync_files=False, per_thread_copy_ahead=0)
        self._file_bytes = file_bytes

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        items_by_file: list[list[dcp.WriteItem]] = [[]]
        bytes_in_file = 0
        for item in plan.items:
            assert item.tensor_data
            item_bytes = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
            if items_by_file[-1] and bytes_in_file + item_bytes > self._file_bytes:
                items_by_file.append([])
                bytes_in_file = 0
            items_by_file[-1].append(item)
            bytes_in_file += item_bytes

        files: Queue[tuple[str, str, list[dcp.WriteItem]]] = Queue()
        for number, items in enumerate(items_by_file):
            name = f"{plan.storage_data.prefix}{number}.distcp"  # the prefix has the rank
            files.put((name, name, items))
        return _WRITE_FILES.get()(self, planner, files)


class _FlatFolder:
    """The methods of `FileSystemBase`, for a new folder with no subfolders, in which nothing is renamed."""

    def __init__(self, open_file: OpenFile) -> None:
        self._open_file = open_file

    def create_stream(self, path: str, mode: str) -> AbstractContextManager[Any]:
        return self._open_file(path)

    def concat_path(self, path: object, suffix: str) -> str:
        # DCP writes its metadata under a temporary name, and renames it. Here it gets its final name at once.
        return suffix.removesuffix(".tmp")

    def rename(self, path: object, new_path: object) -> None:
        pass

    def init_path(self, path: object) -> object:
        return path

    def mkdir(self, path: object) -> None:
        pass

    def exists(self, path: object) -> bool:
        return False  # DCP asks only whether it would overwrite a checkpoint

    def rm_file(self, path: object) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False
