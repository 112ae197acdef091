"""The packs of the file that `pack` has open, saved as it goes. A parquet file cannot be read until it is closed."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import xxhash

from packing.storage.location import Location, writing_to

_FOLDER = "_journal"  # readers of parquet skip a name that begins with an underscore
_READ_BYTES = 16 << 20


class Journal:
    """Keeps the tables of one open file. Each `save` stores those that were added since the last, as one entry.

    Until then they wait in a temporary file, so a part file that fills up before a save is due costs no upload.
    """

    def __init__(self, output_folder: Location, digests: Sequence[str] = ()) -> None:
        self.digests = list(digests)  # of the entries that are saved
        self._folder = output_folder / _FOLDER
        self._unsaved: IO[bytes] | None = None

    def add(self, table: pa.Table) -> None:
        with writing_to(Location.of(tempfile.gettempdir())):
            if self._unsaved is None:
                self._unsaved = tempfile.TemporaryFile()  # noqa: SIM115
            with pa.ipc.new_stream(self._unsaved, table.schema) as stream:
                stream.write_table(table)

    def save(self) -> None:
        if self._unsaved is None:
            return
        self._unsaved.seek(0)
        digest = _digest_of(self._unsaved)
        with writing_to(self._folder):
            self._folder.make_folder()
            self._entry(len(self.digests)).upload(self._unsaved)
        self.digests.append(digest)
        self.discard_unsaved()

    def discard_unsaved(self) -> None:
        if self._unsaved is not None:
            self._unsaved.close()
            self._unsaved = None

    def is_intact(self) -> bool:
        """Return whether every entry is as it was saved, which it may not be after a power cut."""
        for number, digest in enumerate(self.digests):
            if not self._entry(number).is_file():
                return False
            with self._entry(number).open() as file:
                if _digest_of(file) != digest:
                    return False
        return True

    def saved_tables(self) -> Iterator[pa.Table]:
        """Yield the saved tables, as they were added."""
        for number in range(len(self.digests)):
            with self._entry(number).open() as entry:
                file = io.BufferedReader(entry, _READ_BYTES)  # in object storage, each small read would be a request
                while file.peek(1):
                    yield pa.ipc.open_stream(file).read_all()

    def delete(self) -> None:
        """Delete every entry, also those that an earlier command has left."""
        self._folder.delete()

    def _entry(self, number: int) -> Location:
        return self._folder / f"{number:06}.journal"


def _digest_of(file: IO[bytes]) -> str:
    state = xxhash.xxh3_128()
    while data := file.read(_READ_BYTES):
        state.update(data)
    return state.hexdigest()
