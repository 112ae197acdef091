"""The names of a step's phases, for a profiler's trace."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_UNNAMED = nullcontext()
_naming = False


def phase(name: str) -> AbstractContextManager[Any]:
    """Return a context whose work has this name in a trace. Outside `naming_phases` it does nothing."""
    return torch.profiler.record_function(name) if _naming else _UNNAMED


@contextmanager
def naming_phases() -> Iterator[None]:
    global _naming
    _naming = True
    try:
        yield
    finally:
        _naming = False
