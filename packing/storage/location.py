"""`Location`: one name for a file or folder, whether it is on a local disk or in object storage."""

import errno
import functools
import os
import posixpath
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs as arrow_fs

from packing.core.console import printable
from packing.core.errors import PackingError, brief
from packing.core.uris import USER_PART, without_secrets
from packing.storage.remote_file import RemoteFile
from packing.storage.retries import Outage, StoreError, call_with_retries, is_outage, wait_out_outages, without_retries

_LOCAL_FILESYSTEM = arrow_fs.LocalFileSystem()
_UPLOAD_BYTES = 64 << 20  # how much of an upload is held in memory at a time
_PARTIAL_SUFFIX = ".partial"
_GCS_CLIENT_RETRY_S = 5  # left alone, that client resends a request for 15 minutes, with no warning or heartbeat

Result = TypeVar("Result")


@functools.cache
def _connect(root: str, query: str) -> tuple[arrow_fs.FileSystem, str]:
    """Return the client for one bucket, and the bucket's path in that client. Each process makes its own."""
    if root.startswith("hf://"):
        from packing.storage.hub_filesystem import HubFileSystem

        # With the default block size, each small read would fetch 5 MB.
        hub = HubFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), block_size=1 << 16, skip_instance_cache=True)
        return arrow_fs.PyFileSystem(arrow_fs.FSSpecHandler(hub)), root.removeprefix("hf://")

    if root.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in query:
        query = f"{query}&retry_limit_seconds={_GCS_CLIENT_RETRY_S}".lstrip("&")
    uri = f"{root}?{query}" if query else root
    store = without_secrets(root)
    try:
        # This asks S3 for the bucket's region, unless the URI gives one.
        return wait_out_outages(store, lambda: arrow_fs.FileSystem.from_uri(uri))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, Outage) or is_outage(error, store):
            raise
        raise PackingError(f"Cannot open {root}: {brief(error)}") from None


def _escape_user_part(match: re.Match[str]) -> str:
    """Percent-encode a URI's "user:password@". A secret key may hold "/" or "@", which would end the host's name."""
    return quote(match[0].removesuffix("@"), safe=":%") + "@"


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path or a URI. It holds only text, so it means the same on every node.

    Every request to object storage waits out an outage, as `retries.py` lays down. `str` leaves out any secret.
    """

    root: str  # "scheme://bucket", or "" on a local disk
    key: str  # the path below the root, starting with "/"
    query: str = ""  # options for pyarrow's client, such as the endpoint

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Location":
        """Parse a URI, or a local path that may be relative or start with "~"."""
        text = os.fspath(given).removeprefix("file://")
        text = USER_PART.sub(_escape_user_part, text, count=1)
        if "://" not in text:
            return cls("", os.path.abspath(os.path.expanduser(text)))

        scheme, _, address = text.partition("://")
        before_query, question_mark, query = address.rpartition("?")
        if question_mark and "=" in query:
            address = before_query
        else:
            query = ""  # a "?" with no option after it is a wildcard
        bucket, _, key = address.partition("/")
        return cls(f"{scheme}://{bucket}", "/" + key.strip("/"), query)

    def __truediv__(self, name: str) -> "Location":
        if not name:
            return self
        return Location(self.root, posixpath.join(self.key, name), self.query)

    def __repr__(self) -> str:
        return self.store + self.key

    @property
    def uri(self) -> str:
        """The text that `of` turns back into this location. Unlike `str`, it keeps the options and any password."""
        if self.query:
            return f"{self.root}{self.key}?{self.query}"
        return self.root + self.key

    @property
    def is_local(self) -> bool:
        return not self.root

    @property
    def store(self) -> str:
        """The root without its password, as messages show it."""
        return without_secrets(self.root)

    @property
    def name(self) -> str:
        """The last part of the path, or the bucket's name if there is no path."""
        return posixpath.basename(self.key) or self.store.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.root, posixpath.dirname(self.key), self.query)

    @property
    def fs(self) -> arrow_fs.FileSystem:
        """pyarrow's client. What is done through it directly does not wait out an outage."""
        if self.is_local:
            return _LOCAL_FILESYSTEM
        filesystem, _ = _connect(self.root, self.query)
        return filesystem

    @property
    def path(self) -> str:
        """The name that `fs` knows this location by."""
        if self.is_local:
            return self.key
        filesystem, bucket_path = _connect(self.root, self.query)
        path = (bucket_path.rstrip("/") + self.key).rstrip("/")
        if filesystem.type_name == "abfs":  # in abfs://HOST/CONTAINER/..., the root has no path of its own
            return path.lstrip("/")
        return path

    def info(self) -> arrow_fs.FileInfo:
        return self._request(lambda: self.fs.get_file_info(self.path))

    def size(self) -> int:
        info = self.info()
        if not info.is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return info.size

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.info().type == arrow_fs.FileType.File

    def children(self) -> list[str]:
        """Return the sorted names of the files and folders directly in this folder, which need not exist."""
        return sorted(info.base_name for info in self._list(recursive=False))

    def infos(self, recursive: bool = True) -> dict[str, arrow_fs.FileInfo]:
        """Return the size and time of each file below this folder, by relative name, in name order."""
        prefix_length = len(self.path.rstrip("/")) + 1
        by_name = {info.path[prefix_length:]: info for info in self._list(recursive) if info.is_file}
        return {name: by_name[name] for name in sorted(by_name)}

    def files(self) -> dict[str, int]:
        """Return the size of each file below this folder, by relative name, in name order."""
        return {name: info.size for name, info in self.infos().items()}

    def broken_links(self, recursive: bool = True) -> list[str]:
        """Return the relative names of the symbolic links below this folder that lead nowhere. `infos` omits them."""
        if not self.is_local:
            return []
        links = []
        for folder, _, names in os.walk(self.key):
            for name in names:
                path = os.path.join(folder, name)
                if not os.path.exists(path):
                    links.append(os.path.relpath(path, self.key))
            if not recursive:
                break
        return sorted(links)

    def open(self) -> pa.NativeFile:
        """Open this file for reading, with random access."""
        if self.is_local:
            return self.fs.open_input_file(self.path)
        return pa.PythonFile(RemoteFile(self.store, self._open_remote_file), "r")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders
            os.makedirs(self.key, exist_ok=True)

    def create(self, durable: bool = False, private: bool = False) -> AbstractContextManager[IO[bytes]]:
        """Open a file to write, which appears whole or not at all. A `durable` one also survives a power cut.

        On a local disk, only its owner may read a `private` one. That is for every copy of the user's data.
        """
        if self.is_local:
            return self._create_by_renaming(durable, mode=0o600 if private else 0o666)
        return self._create_by_uploading()

    def write(self, data: bytes | memoryview | str, durable: bool = False) -> None:
        """Write the whole file at once, so that it appears whole or not at all."""
        content = data.encode() if isinstance(data, str) else data

        def send() -> None:
            with self.fs.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

        if self.is_local:
            with self.create(durable) as file:
                file.write(content)
        else:
            self._request(send)

    def upload(self, source: IO[bytes]) -> None:
        """Copy all of a local file, which is open for reading, to this location."""

        def send() -> None:
            source.seek(0)
            with self.fs.open_output_stream(self.path, compression=None) as stream:
                while data := source.read(_UPLOAD_BYTES):
                    stream.write(data)
                    stream.flush()  # or pyarrow would queue the whole file in memory

        self._request(send)

    def delete(self) -> None:
        """Remove this file or folder, if it is there."""
        with suppress(FileNotFoundError):
            if self.is_file():
                self._request(lambda: self.fs.delete_file(self.path))
            elif self.exists():
                self._request(lambda: self.fs.delete_dir(self.path))

    def _request(self, request: Callable[[], Result]) -> Result:
        if self.is_local:
            return request()
        return call_with_retries(self.store, request)

    def _open_remote_file(self) -> pa.NativeFile:
        file = self.fs.open_input_file(self.path)
        if not file.closed:
            return file
        # On GCS, that question starts the download, and any failure reads as "closed". A stream says what it was.
        with self.fs.open_input_stream(self.path, compression=None):
            raise StoreError(f"{self} was UNAVAILABLE for a moment.")  # GCS's word, so that it is tried again

    def _list(self, recursive: bool) -> list[arrow_fs.FileInfo]:
        selector = arrow_fs.FileSelector(self.path, recursive=recursive, allow_not_found=True)
        return self._request(lambda: self.fs.get_file_info(selector))

    @contextmanager
    def _create_by_renaming(self, durable: bool, mode: int) -> Iterator[IO[bytes]]:
        self.parent.make_folder()
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}"
        try:
            with open(partial.key, "wb", opener=functools.partial(os.open, mode=mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial.key, self.key)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial.key)

    @contextmanager
    def _create_by_uploading(self) -> Iterator[IO[bytes]]:
        # An upload appears when it is closed, even after an error, so nothing is sent until the file is finished.
        with tempfile.SpooledTemporaryFile(_UPLOAD_BYTES) as spool:
            yield spool
            self.upload(spool)


@contextmanager
def writing_to(place: Location, comfort: str = "") -> Iterator[None]:
    """Turn a local disk's refusal, such as a full disk, into an error that names `place` and ends with `comfort`."""
    try:
        yield
    except OSError as error:
        if not place.is_local or isinstance(error, ConnectionError | TimeoutError):
            raise
        reason = os.strerror(error.errno) if error.errno else brief(error)
        raise PackingError(f"Cannot write to {place}: {reason}. {comfort}".rstrip()) from None


def is_partial(name: str) -> bool:
    """Return whether a file was left behind by a process that was killed inside `Location.create`."""
    return name.startswith(".") and name.endswith(_PARTIAL_SUFFIX)


def files_in(folder: str) -> dict[str, bytes]:
    """Read every file below a local folder, by relative name."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def log_failure(folder: Location, text: str) -> str:
    """Write a traceback to a new file in `folder`. Return a sentence that names it, or "" if it cannot be written."""
    file = folder / f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"
    try:
        with without_retries():
            file.write(printable(without_secrets(text)))
    except OSError:
        return ""
    return f" The traceback is in {file}"
