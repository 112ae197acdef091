"""Putting the rows of a shuffle buffer in an order in which each group's rows follow each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packing.core import seeded
from packing.core.ragged import offsets_of, ranges, run_starts
from packing.stream.read.blocks import Chunk


@dataclass(frozen=True)
class Gathered:
    owners: np.ndarray  # [rows]: the index of each one's chunk
    rows: np.ndarray  # [rows]: its index in that chunk
    sizes: np.ndarray  # [rows]
    bounds: np.ndarray  # [groups + 1]: group i holds the rows `bounds[i]:bounds[i + 1]`


def gather_groups(chunks: Sequence[Chunk], seed_key: tuple[int | str, ...] | None, most_bytes: int | None) -> Gathered:
    """Order the chunks' kept rows by group. A row with no key is a group of its own.

    A group comes where one of its rows would: a seeded one, or with no `seed_key` its first. So the groups of one
    chunk stay near each other, and a block needs few entries of the token cache. A group of over `most_bytes` is
    divided, so that a block's size stays bounded.
    """
    owners = np.repeat(np.arange(len(chunks)), [len(chunk.kept) for chunk in chunks])
    rows = np.concatenate([chunk.kept for chunk in chunks])
    sizes = np.concatenate([chunk.sizes[chunk.kept] for chunk in chunks])
    keys = np.concatenate([chunk.group_keys[chunk.kept] for chunk in chunks if chunk.group_keys is not None])

    by_key = np.argsort(keys, kind="stable")
    opens_key = run_starts(keys[by_key]) | (keys[by_key] == 0)
    opens_group = opens_key
    if most_bytes:
        bytes_before = offsets_of(sizes[by_key])[:-1]
        bytes_into_key = bytes_before - bytes_before[opens_key][opens_key.cumsum() - 1]
        opens_group = opens_key | run_starts(bytes_into_key // most_bytes)
    group_starts = np.flatnonzero(opens_group)
    counts = np.diff(np.append(group_starts, len(rows)))

    if seed_key is None:
        group_order = np.argsort(by_key[group_starts])
    else:
        members = (seeded.fractions(np.arange(len(counts)), *seed_key, "member") * counts).astype(np.int64)
        homes = owners[by_key[group_starts + members]]
        group_order = np.lexsort((seeded.permutation(len(counts), *seed_key, "related rows"), homes))
    order = by_key[ranges(group_starts[group_order], counts[group_order])]
    return Gathered(owners[order], rows[order], sizes[order], bounds=offsets_of(counts[group_order]))
