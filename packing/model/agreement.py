"""Taking a decision together. Under FSDP every pass is a collective, so all ranks must run the model the same way."""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def from_ranks(value: Value, agree: bool) -> list[Value]:
    """With `agree`, every rank's value. Without it, this rank's alone, and no process group is needed."""
    if not agree:
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def first_reason(reason: Value | None, agree: bool) -> Value | None:
    """The first objection that any rank has, or None."""
    return next(filter(None, from_ranks(reason, agree)), None)
