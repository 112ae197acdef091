"""The files of a checkpoint's tensors. engine/state.py says which tensors those are.

They go through torch.distributed.checkpoint (DCP) to their `Location`, in files of bounded size, with a checksum of
each. No folder is renamed: the checkpoint's record, which is written last, shows that it is complete.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor

from packing.checkpoint.pieces import PiecePlanner
from packing.compat.torch_checkpoint import storage_reader, storage_writer
from packing.model.agreement import is_in_group
from packing.storage.location import Location

# Of tensor data in one file. A file is made in memory, and S3 takes no object of much over 98 GB from pyarrow.
_FILE_BYTES = 256 << 20
_READ_BUFFER_BYTES = 1 << 20  # torch.load makes many small reads, and in object storage each would be a request


class TensorStore:
    """The files of one checkpoint's folder, as one rank writes and reads them."""

    def __init__(self, folder: Location, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`heartbeat` is called as the work goes on, so that a long save or load does not look like a hang."""
        self.folder = folder
        self.written: dict[str, tuple[int, str]] = {}  # the size and checksum of each file, by name
        # The storage's own error, if a write has failed. DCP hides it behind an error of its own.
        self.write_error: OSError | None = None
        self._heartbeat = heartbeat
        self._reader = storage_reader(self._open_file)

    def __str__(self) -> str:
        return str(self.folder)

    def shapes(self) -> dict[str, Any]:
        """Return DCP's metadata of each stored tensor, which has its `size` and its `properties.dtype`."""
        return self._reader.read_metadata().state_dict_metadata

    def load(self, tensors: dict[str, Tensor], alone: bool = False) -> None:
        """Fill the tensors in place. Every rank calls it, unless this process loads `alone`."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is no process group
            dcp.load(tensors, storage_reader=self._reader, no_dist=alone or not is_in_group())

    def save(self, tensors: dict[str, Tensor], group: dist.ProcessGroup | None) -> None:
        """Write this rank's part of tensors that are on the host.

        Every rank calls it. If any of them fails, all raise `dcp.CheckpointException`.
        """
        self._reader = storage_reader(self._open_file)  # the last one may remember an earlier save
        writer = storage_writer(self._create_file, _FILE_BYTES)
        planner = PiecePlanner(_FILE_BYTES)
        if is_in_group():
            dcp.save(tensors, storage_writer=writer, planner=planner, process_group=group)
            return
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is no process group
            dcp.save(tensors, storage_writer=writer, planner=planner, no_dist=True)

    def read_folder(self, name: str) -> dict[str, bytes]:
        """Read the files in one of the checkpoint's subfolders, by their names there."""
        folder = self.folder / name
        return {file: (folder / file).read() for file in folder.files()}

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Add a file. In object storage, an outage costs the upload of this file alone."""
        (self.folder / name).write(data, durable=True)
        self.written[name] = (len(data), xxhash.xxh3_128_hexdigest(data))
        self._heartbeat()

    @contextmanager
    def _open_file(self, name: str) -> Iterator[IO[bytes]]:
        file = self.folder / name
        with file.open() as stream:
            self._heartbeat()
            yield stream if file.is_local else io.BufferedReader(stream, _READ_BUFFER_BYTES)

    @contextmanager
    def _create_file(self, name: str) -> Iterator[IO[bytes]]:
        buffer = _Buffer()
        yield buffer
        try:
            self.write(name, buffer.getbuffer())
        except OSError as error:
            self.write_error = error
            raise


class _Buffer(io.BytesIO):
    """A file in memory that keeps its content when DCP closes it."""

    def close(self) -> None:
        pass
