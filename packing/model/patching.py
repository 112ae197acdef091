"""Giving a module another `forward`, in a way that the compiler shares between layers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` gets the module's former one, the module and the arguments.

    It goes on a subclass. Set on the instance, it would be compared by identity, and every layer would compile anew.
    """
    module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: Any, replacement: Callable[..., Any]) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(base.forward, self, *args, **kwargs)

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
