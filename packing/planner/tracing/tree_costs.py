"""What attention over a prefix tree takes beyond its FLOPs: gathering keys, and merging the results on stems."""

from dataclasses import dataclass

from packing.model.attention.tree_layout import MOST_KEYS_PER_TOKEN, TreeLayout
from packing.planner.timeline import Kernel

_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class HeadShape:
    heads: int
    kv_heads: int
    size: int
    itemsize: int


def tree_overhead(layout: TreeLayout, shape: HeadShape, backward: bool) -> Kernel:
    """Count one layer's bytes and launches in one pass, beyond those of a single call on the same tokens.

    The counts follow the steps of attention/custom_op.py.
    """
    tokens = sum(int(call.query_lengths.sum()) for call in layout.tails)
    keys = sum(int(call.key_lengths.sum()) for call in layout.tails + layout.stems)
    stem_queries = sum(int(call.query_lengths.sum()) for call in layout.stems)
    narrow = shape.itemsize
    wide = _FLOAT32_BYTES

    # Bytes for one number of a key or value, and of a query. A copy reads and writes.
    if backward:
        in_kernel = 2 * narrow  # it reads the key and writes its gradient
        summing = (narrow + wide) + 3 * wide  # cast, and added in place
        key_bytes = keys * (2 * narrow + summing) + (keys - tokens) * in_kernel + tokens * (2 * wide + narrow)
        # Three copies, the kernel with its float32 accumulator, and the sum.
        query_bytes = stem_queries * (6 * narrow + (4 * narrow + 3 * wide) + 3 * narrow)
        launches = 4 + 7 * len(layout.tails) + 3 * (len(layout.tails) - 1) + 15 * len(layout.stems)
    else:
        key_bytes = keys * 2 * narrow + (keys - tokens) * narrow
        # Three copies, the kernel, and the merge in float32.
        query_bytes = stem_queries * (6 * narrow + 2 * narrow + (3 * narrow + 4 * wide))
        launches = 3 * len(layout.tails) + (len(layout.tails) - 1) + 18 * len(layout.stems)
    moved = shape.size * (2 * shape.kv_heads * key_bytes + shape.heads * query_bytes)
    return Kernel("shared_keys", bytes=moved, launches=launches)


def tree_workspace(tokens: int, shape: HeadShape, backward: bool) -> int:
    """Return the most memory that one call's gathered keys and values take, on any tree of this many tokens."""
    gathered = MOST_KEYS_PER_TOKEN * shape.itemsize
    per_number = 2 * gathered + _FLOAT32_BYTES if backward else gathered  # with their gradients, and the sum of those
    return tokens * 2 * shape.kv_heads * shape.size * per_number
