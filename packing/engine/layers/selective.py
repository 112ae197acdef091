"""Selective activation checkpointing: a layer saves only the outputs of attention and of some matmuls.

With split experts, it also saves the tokens that it has been sent.
"""

import collections
import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from packing.compat import torch as torch_compat
from packing.engine.distributed.expert_exchange import OUTWARD_EXCHANGES, READ_SIZES

_ATTENTION_NAMESPACES = ("packing", "flash_attn", "flash_attn_3")
_RIGHT_OPERAND = {"mm": 1, "addmm": 2, "_grouped_mm": 1, "grouped_mm": 1, "_scaled_mm": 1}  # its argument
_NARROW_RATIO = 16

SavedMatmuls = tuple[int, ...] | None  # by their order in the layer; None: every other one
# The policy of a layer with split experts that is recomputed whole. It saves only the sizes of their exchange.
ONLY_SIZES = "only sizes"


def matmul_shape(operator: Any, args: Any) -> tuple[int, int] | None:
    """Return the inner width and the output width if the operator is a matmul, and otherwise None."""
    place = _RIGHT_OPERAND.get(torch_compat.operator_name(operator))
    return None if place is None else args[place].shape[-2:]


def is_numbered(inner_width: int, output_width: int) -> bool:
    """Return whether a matmul counts in `SavedMatmuls`.

    A narrow one does not. An adapter's or a router's is next to free, either to save or to repeat.
    """
    return inner_width < _NARROW_RATIO * output_width and output_width < _NARROW_RATIO * inner_width


def as_policy(saved: SavedMatmuls) -> str:
    """Write the choice as text, since the compiler would take numbers for sizes that may vary."""
    return json.dumps(saved)


def contexts_for(policy: str) -> Callable[[], Any]:
    """Return a `context_fn` for `torch.utils.checkpoint`. Ask for it inside the traced code: it is called later."""
    return functools.partial(_compiled_contexts if torch.compiler.is_compiling() else _eager_contexts, policy)


def _make_chooser(policy: str, saves_return: bool = False) -> Callable[[Any, Any], bool]:
    """Return a function that says, for each operator of one pass through a layer, whether its output is saved.

    `saves_return` is for the rows that come back from split experts. Few models need them in backward.
    """
    if policy == ONLY_SIZES:
        return lambda operator, _args: torch_compat.operator_name(operator) == READ_SIZES
    saved: SavedMatmuls = json.loads(policy)
    numbers = itertools.count()
    exchanges_to_save = 0

    def is_saved(operator: Any, args: Any) -> bool:
        nonlocal exchanges_to_save
        name = torch_compat.operator_name(operator)
        if name == READ_SIZES:
            exchanges_to_save = OUTWARD_EXCHANGES + 1 if saves_return else OUTWARD_EXCHANGES
            return True
        if name == "all_to_all_single" and exchanges_to_save:
            exchanges_to_save -= 1
            return True
        shape = matmul_shape(operator, args)
        if shape is None:
            return getattr(operator, "namespace", "") in _ATTENTION_NAMESPACES
        inner_width, output_width = shape
        if not is_numbered(inner_width, output_width):
            return output_width < inner_width
        number = next(numbers)
        return number % 2 == 0 if saved is None else number in saved

    return is_saved


def _compiled_contexts(policy: str) -> Any:
    """The compiler drops what is saved here if backward does not need it."""
    in_forward = _make_chooser(policy, saves_return=True)
    in_recomputation = _make_chooser(policy, saves_return=True)

    def decide(context: Any, operator: Any, *args: Any, **_: Any) -> CheckpointPolicy:
        is_saved = in_recomputation if context.is_recompute else in_forward
        return CheckpointPolicy.MUST_SAVE if is_saved(operator, args) else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(decide, allow_cache_entry_mutation=True)  # a graph has no mutation


def _eager_contexts(policy: str) -> Any:
    """torch's own contexts raise if a model changes a saved output in place, as by adding a bias.

    Here such an output is simply computed again.
    """
    in_forward = _make_chooser(policy)
    in_recomputation = _make_chooser(policy)
    saved: collections.deque[tuple[Any, list[int]]] = collections.deque()

    def save(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = operator(*args, **kwargs)
        if in_forward(operator, args):
            alias = torch_compat.alias_tracking_changes(output)
            saved.append((alias, torch_compat.change_counts(alias)))
        return output

    def reuse(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if in_recomputation(operator, args):
            output, changes_when_saved = saved.popleft()
            if torch_compat.change_counts(output) == changes_when_saved:
                return output
        return operator(*args, **kwargs)

    return torch_compat.intercepting_operators(save), torch_compat.intercepting_operators(reuse)
