"""Replacing a method of one module in a way that `torch.compile` can share between layers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any], method: str = "forward") -> None:
    """Make `module.forward(...)`, or another `method`, call `forward(former_method, module, ...)`.

    The replacement goes on a subclass. Set on the instance, the compiler would compare it by identity, and every
    layer would compile anew.
    """
    module.__class__ = _subclass_with(type(module), forward, method)  # type: ignore[arg-type]


@functools.cache
def _subclass_with(base: type, replacement: Callable[..., Any], method: str) -> type:
    former = getattr(base, method)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(former, self, *args, **kwargs)

    # transformers' `generate` reads the signature to decide which arguments to pass.
    forward.__signature__ = inspect.signature(former)  # type: ignore[attr-defined]
    return type(base.__name__, (base,), {method: forward, "__module__": base.__module__})
