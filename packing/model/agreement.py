"""Taking a decision on all ranks together.

Under FSDP every pass is a collective, so all ranks must run the model in the same way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")

_works_alone = ContextVar("works_alone", default=False)


@contextmanager
def working_alone() -> Iterator[None]:
    """Be the only rank for the length of a `with` block. Any process group is then the user's, and is left alone."""
    token = _works_alone.set(True)
    try:
        yield
    finally:
        _works_alone.reset(token)


def is_in_group() -> bool:
    """Tell whether the default process group exists, and is that of the engine's ranks."""
    return dist.is_initialized() and not _works_alone.get()


def own_rank() -> int:
    return dist.get_rank() if is_in_group() else 0


def rank_count() -> int:
    return dist.get_world_size() if is_in_group() else 1


def gather_from_ranks(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Return every rank's value, in the order of the ranks. All ranks of the group must call it."""
    if not is_in_group():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def first_reason(reason: Value | None, agree: bool) -> Value | None:
    """Return the first objection that any rank has, or None if no rank has one.

    Without `agree`, only this rank's counts, and no process group is needed.
    """
    reasons = gather_from_ranks(reason) if agree else [reason]
    for rank_reason in reasons:
        if rank_reason:
            return rank_reason
    return None
