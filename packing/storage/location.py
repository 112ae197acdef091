"""Files on a local disk or in object storage, behind one name."""

import errno
import functools
import os
import posixpath
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs as arrow_fs

from packing.core.console import printable
from packing.core.errors import PackingError, brief
from packing.core.uris import USER_PART, without_secrets
from packing.storage.outages import PROCESS, PatientFile, impatient, patiently

_LOCAL = arrow_fs.LocalFileSystem()
_UPLOAD_BYTES = 64 << 20  # held in memory at a time


@functools.cache
def _filesystem(root: str, query: str) -> tuple[arrow_fs.FileSystem, str]:
    """The client for one bucket, and the bucket's path in it. Each process makes its own."""
    if root.startswith("hf://"):
        from huggingface_hub import HfFileSystem

        # Small reads would otherwise each fetch 5 MB.
        hub = HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), block_size=1 << 16, skip_instance_cache=True)
        return arrow_fs.PyFileSystem(arrow_fs.FSSpecHandler(hub)), root.removeprefix("hf://")
    try:
        return arrow_fs.FileSystem.from_uri(f"{root}?{query}" if query else root)
    except (pa.ArrowException, OSError) as error:
        raise PackingError(f"Cannot open {root}: {brief(error)}") from None


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path or a URI. It holds only text, so it means the same on every node."""

    root: str  # "scheme://bucket", or "" on a local disk
    key: str  # starts with "/"
    query: str = ""  # options for pyarrow's client, such as the endpoint

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Location":
        text = os.fspath(given).removeprefix("file://")
        text = USER_PART.sub(lambda match: quote(match[0][:-1], safe=":%") + "@", text, count=1)
        scheme, is_uri, rest = text.partition("://")
        if not is_uri:
            return cls("", os.path.abspath(os.path.expanduser(text)))
        body, has_query, query = rest.rpartition("?")
        if not has_query or "=" not in query:
            body, query = rest, ""
        bucket, _, key = body.partition("/")
        return cls(f"{scheme}://{bucket}", "/" + key.strip("/"), query)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, posixpath.join(self.key, name) if name else self.key, self.query)

    def __repr__(self) -> str:
        return without_secrets(self.root) + self.key

    @property
    def uri(self) -> str:
        """What `of` takes. Unlike `str`, it keeps the options and any password."""
        return self.root + self.key + f"?{self.query}" * bool(self.query)

    @property
    def is_local(self) -> bool:
        return not self.root

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or without_secrets(self.root).rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.root, posixpath.dirname(self.key), self.query)

    @property
    def fs(self) -> arrow_fs.FileSystem:
        return _filesystem(self.root, self.query)[0] if self.root else _LOCAL

    @property
    def path(self) -> str:
        """The name that `fs` knows this location by."""
        if self.is_local:
            return self.key
        return (_filesystem(self.root, self.query)[1].rstrip("/") + self.key).rstrip("/")

    @property
    def store(self) -> str:
        return without_secrets(self.root)

    def _do(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        return operation(*arguments) if self.is_local else patiently(self.store, lambda: operation(*arguments))

    def info(self) -> arrow_fs.FileInfo:
        return self._do(self.fs.get_file_info, self.path)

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
        """The sorted names directly in this folder; none if it does not exist."""
        infos = self._do(self.fs.get_file_info, arrow_fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in infos)

    def infos(self, recursive: bool = True) -> dict[str, arrow_fs.FileInfo]:
        """Of each file below this folder, by relative name, in name order."""
        selector = arrow_fs.FileSelector(self.path, recursive=recursive, allow_not_found=True)
        skip = len(self.path.rstrip("/")) + 1
        infos = self._do(self.fs.get_file_info, selector)
        return dict(sorted({info.path[skip:]: info for info in infos if info.is_file}.items()))

    def files(self) -> dict[str, int]:
        """Their sizes."""
        return {name: info.size for name, info in self.infos().items()}

    def broken_links(self, recursive: bool = True) -> list[str]:
        """Below this folder, by relative name. `files` does not have them."""
        walk = islice(os.walk(self.key), None if recursive else 1) if self.is_local else ()
        paths = (os.path.join(folder, name) for folder, _, names in walk for name in names)
        return sorted(os.path.relpath(path, self.key) for path in paths if not os.path.exists(path))

    def open(self) -> pa.NativeFile:
        open_file = functools.partial(self.fs.open_input_file, self.path)
        return open_file() if self.is_local else pa.PythonFile(PatientFile(self.store, open_file), "r")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders
            os.makedirs(self.key, exist_ok=True)

    @contextmanager
    def create(self, durable: bool = False) -> Iterator[Any]:
        """Write a file that appears whole or not at all; `durable` also survives a power cut."""
        if not self.is_local:
            # An upload appears when it is closed, even after an error, so send only what is finished.
            with tempfile.SpooledTemporaryFile(_UPLOAD_BYTES) as spool:
                yield spool
                self.upload(spool)
            return
        self.parent.make_folder()
        partial = (self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial").key
        try:
            with open(partial, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial, self.key)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)

    def upload(self, source: Any) -> None:
        """From a local file that is open for reading."""

        def send() -> None:
            source.seek(0)
            with self.fs.open_output_stream(self.path, compression=None) as stream:
                while data := source.read(_UPLOAD_BYTES):
                    stream.write(data)
                    stream.flush()  # or it would queue the whole file

        self._do(send)

    def write(self, data: bytes | str, durable: bool = False) -> None:
        with self.create(durable) as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def delete(self) -> None:
        """Remove this file or folder, if it is there."""
        with suppress(FileNotFoundError):
            if self.is_file():
                self._do(self.fs.delete_file, self.path)
            elif self.exists():
                self._do(self.fs.delete_dir, self.path)


@contextmanager
def writing_to(place: Location, comfort: str = "") -> Iterator[None]:
    """Turn a local disk's refusal into an error that names the place."""
    try:
        yield
    except OSError as error:
        if not place.is_local or isinstance(error, ConnectionError | TimeoutError):
            raise
        reason = os.strerror(error.errno) if error.errno else brief(error)
        raise PackingError(f"Cannot write to {place}: {reason}. {comfort}".rstrip()) from None


def is_partial(name: str) -> bool:
    """Whether a file was left by a `create` that was killed."""
    return name.startswith(".") and name.endswith(".partial")


def scratch_folder(given: str | None) -> Location:
    """For files that can be made again: the given folder, or else this user's temporary one."""
    return Location.of(given or f"{tempfile.gettempdir()}/packing-of-{os.getuid()}")


@dataclass(frozen=True)
class Credentials:
    """The hub token. It travels inside the job, not in a runtime environment, which Ray shows in its logs."""

    hub_token: str | None = field(default=None, repr=False)

    @classmethod
    def of_this_process(cls) -> "Credentials":
        from huggingface_hub import get_token

        return cls(get_token())

    def apply(self) -> None:
        PROCESS.in_job = True
        if self.hub_token:
            os.environ["HF_TOKEN"] = self.hub_token


def files_in(folder: str) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def log_failure(folder: Location, text: str) -> str:
    """Write a traceback to a new file. Returns a sentence that names it, or nothing if the folder refuses."""
    file = folder / f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"
    try:
        with impatient():
            file.write(printable(without_secrets(text)))
    except OSError:
        return ""
    return f" The traceback is in {file}"
