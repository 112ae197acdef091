"""Attention over prefix trees at an 8B model's heads, counted: with stems, and with each branch's keys gathered."""

import numpy as np

from packing.core.prefixes import PrefixTree
from packing.model.attention.tree_layout import lay_out_tree
from packing.planner.tracing.tree_costs import HeadShape, tree_overhead

SHAPE = HeadShape(heads=32, kv_heads=8, size=128, itemsize=2)
# For each level of a tree, how many children a node has, and the tokens of each.
TREES = {
    "4 prompts of 2,000, 8 answers of 100": [(4, 2000), (8, 100)],
    "a prompt of 8,000, 64 answers of 32": [(1, 8000), (64, 32)],
    "a system prompt of 1,000, three forks of 2, 64 chats of 60": [(1, 1000), (4, 2), (4, 2), (2, 2), (2, 60)],
    "8 pairs: a prompt of 1,100, sides of 200": [(8, 1100), (2, 200)],
    "a binary tree, 7 turns of 100": [(1, 100)] + [(2, 100)] * 6,
}


def _tree_of(levels):
    documents = [[]]
    for children, length in levels:
        documents = [document + [child] * length for document in documents for child in range(children)]
    return PrefixTree.of(np.concatenate(documents), np.array([len(document) for document in documents]))


def _count(tree, query_cost):
    layout = lay_out_tree(tree.lengths, tree.key_lengths, len(tree.tokens), window=None, query_cost=query_cost)
    passes = [tree_overhead(layout, SHAPE, backward) for backward in (False, True)]
    return {
        "keys": sum(int(call.key_lengths.sum()) for call in layout.tails + layout.stems),
        "calls": len(layout.tails + layout.stems),
        "gb": sum(kernel.bytes for kernel in passes) / 1e9,
        "launches": sum(kernel.launches for kernel in passes),
    }


def tree_attention(_runs, _scratch):
    results = {}
    for name, levels in TREES.items():
        tree = _tree_of(levels)
        prefixes = tree.key_lengths - tree.lengths
        pairs = (tree.lengths * (prefixes + (tree.lengths + 1) / 2)).sum()
        results[name] = {
            "tokens": len(tree.tokens),
            "tflop": float(14 * pairs * SHAPE.heads * SHAPE.size / 1e12),
            "gathered": _count(tree, query_cost=None),
            "chosen": _count(tree, query_cost=SHAPE.heads / SHAPE.kv_heads),
            "stems wherever possible": _count(tree, query_cost=0),
        }
    return results
