"""The Hugging Face hub as a filesystem, in which an outage never looks like a missing file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfFileSystem


class HubFileSystem(HfFileSystem):
    """`HfFileSystem` answers False to these questions after any error, such as a 429. This one lets the error out."""

    def exists(self, path: str, **options: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type_of(path) == "directory"

    def ls(self, *arguments: Any, **options: Any) -> Any:
        with self._forgetting_unfinished_listings():
            return super().ls(*arguments, **options)

    def find(self, *arguments: Any, **options: Any) -> Any:
        with self._forgetting_unfinished_listings():
            return super().find(*arguments, **options)

    def _type_of(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except FileNotFoundError:
            return None

    @contextmanager
    def _forgetting_unfinished_listings(self) -> Iterator[None]:
        """Empty the cache after a failure. It may hold a listing's first pages, which would pass for all of it."""
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception:
            self.dircache.clear()
            raise
