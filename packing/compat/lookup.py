"""Looking up a library's private name when it is used, so that a rename upstream breaks only the code that needs it."""

import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from packing.core.errors import PackingError


class MissingPrivateName(PackingError):
    """The installed version of a library lacks a private name that this package uses."""


@dataclass(frozen=True)
class PrivateName:
    """A name that its library may move or remove in any release.

    Declare each one at the top level of a module of this folder. A test looks all of those up.
    """

    path: str  # "module:attribute" or "module:Class.attribute"

    def get(self) -> Any:
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            library = self.path.replace(":", ".").partition(".")[0]
            raise MissingPrivateName(
                f"The installed {library} has no {self.path}, which packing needs here. "
                f"Upgrade packing, or install a version of {library} that its README lists."
            ) from error

    def replaced_by(self, value: Any) -> AbstractContextManager[None]:
        """Put `value` in this name's place for the length of a `with` block."""
        self.get()
        module, _, attributes = self.path.partition(":")
        owner, _, attribute = attributes.rpartition(".")
        return replaced_attribute(pkgutil.resolve_name(f"{module}:{owner}"), attribute, value)


def require_all(values: Iterable[object]) -> None:
    """Look up each `PrivateName` among `values`, such as a module's globals."""
    for value in list(values):
        if isinstance(value, PrivateName):
            value.get()


@contextmanager
def replaced_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a `with` block. One that `owner` only inherited is inherited again after."""
    attributes = getattr(owner, "__dict__", {})
    was_own = name in attributes
    original = attributes[name] if was_own else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if not was_own and name in getattr(owner, "__dict__", {}):
            delattr(owner, name)
        else:
            setattr(owner, name, original)
