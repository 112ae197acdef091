"""The files of a checkpoint's tensors. engine/state.py says which tensors those are.

They go through torch.distributed.checkpoint (DCP) straight to their `Location`, with a checksum of each file. Nothing
is renamed: the checkpoint's record, which is written last, shows that it is complete.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor

from packing.compat.torch_checkpoint import storage_reader, storage_writer
from packing.storage.location import Location

_READ_BUFFER_BYTES = 1 << 20  # torch.load makes many small reads, and in object storage each would be a request


class TensorStore:
    """The files of one checkpoint's folder, as one rank writes and reads them."""

    def __init__(self, folder: Location, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`heartbeat` is called as the work goes on, so that a long save or load does not look like a hang."""
        self.folder = folder
        self.written: dict[str, tuple[int, str]] = {}  # the size and checksum of each file, by name
        # The storage's own error, if a write has failed. torch.save and DCP hide it behind errors of theirs.
        self.write_error: OSError | None = None
        self._heartbeat = heartbeat

    def __str__(self) -> str:
        return str(self.folder)

    def shapes(self) -> dict[str, Any]:
        """Return DCP's metadata of each stored tensor, which has its `size` and its `properties.dtype`."""
        return storage_reader(self._open_file).read_metadata().state_dict_metadata

    def load(self, tensors: dict[str, Tensor], alone: bool = False) -> None:
        """Fill the tensors in place. Every rank calls it, unless this process loads `alone`."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is no process group
            dcp.load(tensors, storage_reader=storage_reader(self._open_file), no_dist=alone)

    def save(self, tensors: dict[str, Tensor], group: dist.ProcessGroup) -> None:
        """Write this rank's part of tensors that are on the host.

        Every rank calls it. If any of them fails, all raise `dcp.CheckpointException`.
        """
        dcp.save(tensors, storage_writer=storage_writer(self._create_file), process_group=group)

    def write(self, name: str, data: bytes) -> None:
        """Add a file that holds no tensors."""
        (self.folder / name).write(data, durable=True)
        self.written[name] = (len(data), xxhash.xxh3_128_hexdigest(data))

    @contextmanager
    def _open_file(self, name: str) -> Iterator[IO[bytes]]:
        file = self.folder / name
        with file.open() as stream:
            self._heartbeat()
            yield stream if file.is_local else io.BufferedReader(stream, _READ_BUFFER_BYTES)

    @contextmanager
    def _create_file(self, name: str) -> Iterator["_ChecksumWriter"]:
        with self._noting_write_error(), _open_output(self.folder / name) as stream:

            def write(data: memoryview) -> None:
                with self._noting_write_error():
                    stream.write(data)
                self._heartbeat()

            writer = _ChecksumWriter(write)
            yield writer
        self.written[name] = (writer.tell(), writer.checksum.hexdigest())

    @contextmanager
    def _noting_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = error
            raise


class _ChecksumWriter(io.RawIOBase):
    """A stream that hands what it is given to `write`, and keeps its size and checksum."""

    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self.checksum = xxhash.xxh3_128()
        self._write = write
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._write(view)
        self.checksum.update(view)
        self._size += view.nbytes
        return view.nbytes


@contextmanager
def _open_output(file: Location) -> Iterator[IO[bytes]]:
    """Stream to the file's final name, durably. `Location.create` would copy a whole shard to the local disk first."""
    if not file.is_local:
        with file.fs.open_output_stream(file.path, compression=None) as upload:
            yield upload
        return
    file.parent.make_folder()
    with open(file.path, "wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
