"""Selective recomputation: a layer keeps attention's output and some of its products, and computes the rest again."""

import collections
import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

_ATTENTION = ("packing", "flash_attn", "flash_attn_3")  # the namespaces of its operators
_RIGHT_OPERAND = {"mm": 1, "addmm": 2, "_grouped_mm": 1, "grouped_mm_fallback": 1, "_scaled_mm": 1}
_NARROW = 16
Kept = tuple[int, ...] | None  # products by their order in the layer; None: every second


def product_shape(operator: Any, args: Any) -> tuple[int, int] | None:
    """The inner and the output width, if the operator is a matrix product."""
    place = _RIGHT_OPERAND.get(getattr(operator, "_opname", ""))
    return None if place is None else args[place].shape[-2:]


def is_numbered(inner: int, width: int) -> bool:
    """Whether keeping a product is a choice. An adapter's or a router's is next to free, to keep or to repeat."""
    return inner < _NARROW * width and width < _NARROW * inner


def _chooser(kept: Kept) -> Callable[[Any, Any], bool]:
    """Says of each operator of one pass through a layer whether its output is kept."""
    numbers = itertools.count()

    def keeps(operator: Any, args: Any) -> bool:
        shape = product_shape(operator, args)
        if shape is None:
            return getattr(operator, "namespace", "") in _ATTENTION
        if not is_numbered(*shape):
            return shape[1] < shape[0]
        number = next(numbers)
        return number % 2 == 0 if kept is None else number in kept

    return keeps


def as_policy(kept: Kept) -> str:
    """As text, since the compiler would take numbers for sizes that may vary."""
    return json.dumps(kept)


def contexts_for(policy: str) -> Callable[[], Any]:
    """A `context_fn` for `torch.utils.checkpoint`. Ask for it in the code that is traced: it is called later."""
    return functools.partial(_compiled_contexts if torch.compiler.is_compiling() else _eager_contexts, policy)


def _eager_contexts(text: str) -> Any:
    outputs: collections.deque[Any] = collections.deque()
    return _Keeping(json.loads(text), outputs), _Reusing(json.loads(text), outputs)


def _compiled_contexts(text: str) -> Any:
    kept = json.loads(text)
    keeps = {False: _chooser(kept), True: _chooser(kept)}

    def policy(context: Any, operator: Any, *args: Any, **_: Any) -> CheckpointPolicy:
        saved = keeps[context.is_recompute](operator, args)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)  # the graph has none


class _Keeping(TorchDispatchMode):
    """torch's own eager modes raise if a model changes a kept product in place, as by adding a bias."""

    def __init__(self, kept: Kept, outputs: collections.deque[Any]) -> None:
        super().__init__()
        self.keeps, self.outputs = _chooser(kept), outputs

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        if self.keeps(operator, args):
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                alias = tree_map(torch.Tensor.detach, output)  # which shares its count of changes
            self.outputs.append((alias, _changes(alias)))
        return output


class _Reusing(_Keeping):
    """Such a product is simply computed again."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.keeps(operator, args):
            output, changes = self.outputs.popleft()
            if changes == _changes(output):
                return output
        return operator(*args, **kwargs or {})


def _changes(output: Any) -> list[int]:
    return [each._version for each in tree_leaves(output)]
