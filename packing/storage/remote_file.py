"""Reading a file in object storage, so that an outage costs one request and not the whole read."""

import io
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from packing.core.errors import brief
from packing.storage.retries import StoreError, call_with_retries, is_storage_failure


class RemoteFile(io.RawIOBase):
    """A read-only file. Each read names its own offset, so one that fails is simply made again.

    A read that fails for good raises an error that `is_storage_failure` knows, whichever client made the request.
    """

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
        try:
            data = call_with_retries(self._store, partial(self._file.read_at, size, self._position))
        except Exception as error:  # each store's client has errors of its own
            if isinstance(error, MemoryError) or is_storage_failure(error):
                raise
            raise StoreError(f"A read from {self._store} has failed: {brief(error)}") from error
        self._position += len(data)
        return data
