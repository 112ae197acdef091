"""Walking nested arguments and outputs with torch's pytree, which has no public name.

transformers registers its output classes there. These wrappers are not for code that the compiler traces.
"""

from collections.abc import Callable, Iterable
from typing import Any

from packing.compat.lookup import PrivateName

TREE_FLATTEN = PrivateName("torch.utils._pytree:tree_flatten")
TREE_FLATTEN_WITH_PATH = PrivateName("torch.utils._pytree:tree_flatten_with_path")
TREE_LEAVES = PrivateName("torch.utils._pytree:tree_leaves")
TREE_MAP = PrivateName("torch.utils._pytree:tree_map")
TREE_UNFLATTEN = PrivateName("torch.utils._pytree:tree_unflatten")

TreeStructure = Any  # the containers of a tree, without its leaves
TreePath = tuple[Any, ...]  # the keys that lead to a leaf; hashable


def tree_flatten(tree: Any) -> tuple[list[Any], TreeStructure]:
    return TREE_FLATTEN.get()(tree)


def tree_flatten_with_path(tree: Any) -> tuple[list[tuple[TreePath, Any]], TreeStructure]:
    return TREE_FLATTEN_WITH_PATH.get()(tree)


def tree_leaves(tree: Any) -> list[Any]:
    return TREE_LEAVES.get()(tree)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return TREE_MAP.get()(function, tree)


def tree_unflatten(leaves: Iterable[Any], structure: TreeStructure) -> Any:
    return TREE_UNFLATTEN.get()(leaves, structure)
