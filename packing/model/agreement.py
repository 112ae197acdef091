"""Taking a decision on all ranks together.

Under FSDP every pass is a collective, so all ranks must run the model in the same way.
"""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def gather_from_ranks(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Return every rank's value, in the order of the ranks. All ranks of the group must call it."""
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
