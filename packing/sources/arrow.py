"""Arrow IPC files, as `datasets` writes them with `save_to_disk`. A group is a run of record batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, digest_of, read_ends
from packing.storage.location import Location
from packing.storage.retries import is_storage_failure

_GROUP_BYTES = 16 << 20
_FILE_MAGIC = b"ARROW1\0\0"  # Arrow's file format is this, then its stream format, then a footer


@dataclass(frozen=True)
class ArrowFile(DataFile):
    offsets: tuple[int, ...]  # in bytes, of each group's first record batch

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_unchanged()
        first_row = sum(self.groups[:group])
        rows_read = 0
        with self.location.open() as file:  # not memory-mapped: a mapped file that is cut short kills the process
            file.seek(self.offsets[group])
            while rows_read < self.groups[group]:
                batch = self._read_batch(file, columns)
                places = np.arange(rows_read, rows_read + len(batch))
                yield Rows(batch, places, numbers=first_row + places)
                rows_read += len(batch)
        self.check_unchanged()

    def _read_batch(self, file: pa.NativeFile, columns: list[str]) -> pa.RecordBatch:
        try:
            return pa.ipc.read_record_batch(pa.ipc.read_message(file), self.schema).select(columns)
        except (pa.ArrowException, OSError, EOFError) as error:
            if not is_storage_failure(error):
                self.check_unchanged()  # a replaced file is the likeliest cause, and has the clearer message
            raise


def open_arrow(location: Location, name: str, size: int) -> ArrowFile:
    """Walk the file's record batches, since a stream has no index. On a local disk that touches only their headers."""
    head, tail = read_ends(location, size)
    group_offsets: list[int] = []
    group_rows: list[int] = []
    try:
        with pa.memory_map(location.path) if location.is_local else location.open() as file:
            file.seek(len(_FILE_MAGIC) if head.startswith(_FILE_MAGIC) else 0)
            reader = pa.ipc.open_stream(file)
            batch_offset = file.tell()
            for batch in reader:
                if not group_offsets or batch_offset - group_offsets[-1] >= _GROUP_BYTES:
                    group_offsets.append(batch_offset)
                    group_rows.append(0)
                group_rows[-1] += len(batch)
                batch_offset = file.tell()
            if reader.stats.num_dictionary_batches:
                raise PackingError(f"{location} has dictionary-encoded columns. Save it as parquet instead.")
            if file.tell() == batch_offset:  # nothing follows the last batch
                raise PackingError(f"{location} has no end marker: it is cut off.")
    except (pa.ArrowException, OSError) as error:
        if is_storage_failure(error):
            raise
        raise PackingError(f"{location} is cut off, or is not an Arrow file: {brief(error)}") from None
    return ArrowFile(
        location=location,
        name=name,
        size=size,
        digest=digest_of(head, tail),
        schema=reader.schema.remove_metadata(),
        groups=tuple(group_rows),
        offsets=tuple(group_offsets),
    )
