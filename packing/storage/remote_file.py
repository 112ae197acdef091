"""Reading a file in object storage, so that an outage costs one request and not the whole read."""

import io
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from packing.storage.retries import call_with_retries


class RemoteFile(io.RawIOBase):
    """A read-only file. Each read names its own offset, so one that fails is simply made again."""

    def __init__(self, store: str, open_file: Callable[[], pa.NativeFile]) -> None:
        self._store = store
        self._file = call_with_retries(store, open_file)
        self._size: int = self._file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = self._size - self._position
        if size < 0 or size > remaining:
            size = remaining
        if size <= 0:
            return b""
        data = call_with_retries(self._store, partial(self._file.read_at, size, self._position))
        self._position += len(data)
        return data
