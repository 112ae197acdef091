"""Arrow IPC files, as `datasets` writes them with `save_to_disk`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, digest_of, read_ends
from packing.storage.location import Location

_GROUP_BYTES = 16 << 20
_FILE_MAGIC = b"ARROW1\0\0"  # the file format is this, the stream format, and a footer


@dataclass(frozen=True)
class ArrowFile(DataFile):
    offsets: tuple[int, ...]  # of each group's first record batch

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_ends()
        first, done = sum(self.groups[:group]), 0
        with self.location.open() as file:  # not mapped: a mapped file that is cut short kills the process
            file.seek(self.offsets[group])
            while done < self.groups[group]:
                try:
                    batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), self.schema).select(columns)
                except (pa.ArrowException, OSError, EOFError):
                    self.check_ends()
                    raise
                places = np.arange(done, done + len(batch))
                yield Rows(batch, places, places + first)
                done += len(batch)
        self.check_ends()


def open_arrow(location: Location, name: str, size: int) -> ArrowFile:
    """A stream has no index, so this walks its batches. On a local disk that touches only their headers."""
    head, tail = read_ends(location, size)
    offsets: list[int] = []
    groups: list[int] = []
    try:
        with _open(location) as file:
            file.seek(len(_FILE_MAGIC) if head.startswith(_FILE_MAGIC) else 0)
            reader = pa.ipc.open_stream(file)
            at = file.tell()
            for batch in reader:
                if not offsets or at - offsets[-1] >= _GROUP_BYTES:
                    offsets.append(at)
                    groups.append(0)
                groups[-1] += len(batch)
                at = file.tell()
            if reader.stats.num_dictionary_batches:
                raise PackingError(f"{location} has dictionary-encoded columns. Save it as parquet instead.")
            if file.tell() == at:
                raise PackingError(f"{location} has no end marker: it is cut off.")
    except (pa.ArrowException, OSError) as error:
        raise PackingError(f"{location} is cut off, or is not an Arrow file: {brief(error)}") from None
    schema = reader.schema.remove_metadata()
    return ArrowFile(location, name, size, digest_of(head, tail), schema, tuple(groups), tuple(offsets))


def _open(location: Location) -> pa.NativeFile:
    return pa.memory_map(location.path) if location.is_local else location.open()
