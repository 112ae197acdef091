"""What other packers, lengths and policies would do to the same documents."""

import math
from typing import Any, get_args

import numpy as np

from packing.config import Packer
from packing.data.packers import lay_out, split
from packing.report.lengths import Mixed


def count_packs(kept: np.ndarray, seq_len: int, packer: Packer, block_documents: float) -> tuple[int, int]:
    """Packs and segments, when the documents are packed a block at a time."""
    layouts = [
        lay_out(part, seq_len, packer) for part in np.array_split(kept, max(1, int(len(kept) / block_documents + 0.25)))
    ]
    return sum(map(len, layouts)), sum(len(each.length) for each in layouts)


def compare_packers(
    mixed: Mixed, seq_len: int, block_documents: float, tokens: int, packs_per_step: int
) -> list[dict[str, Any]]:
    """Scaled to an epoch of `tokens`. A padded batch has `packs_per_step` documents, padded to its longest."""
    kept = mixed.kept(seq_len)
    seen = max(int(kept.sum()), 1)

    def row(name: str, packs: int, segments: int, slots: int) -> dict[str, Any]:
        steps = math.ceil(packs * tokens / seen / packs_per_step)
        return {
            "packer": name,
            "fill": seen / max(slots, 1),
            "documents_per_pack": segments / max(packs, 1),
            "steps": steps,
        }

    rows = []
    for packer in get_args(Packer):
        packs, segments = count_packs(kept, seq_len, packer, block_documents)
        rows.append(row(packer, packs, segments, packs * seq_len))
    pieces = split(kept, seq_len).length
    starts = np.arange(0, len(pieces), packs_per_step)
    slots = np.maximum.reduceat(pieces, starts) @ np.diff(np.append(starts, len(pieces)))
    return [*rows, row("padded batches", len(pieces), len(pieces), int(slots))]


def compare_lengths(mixed: Mixed, packer: Packer, block_documents: float) -> list[dict[str, Any]]:
    rows = []
    for seq_len in mixed.seq_lens:
        kept = mixed.kept(seq_len)
        packs, _ = count_packs(kept, seq_len, packer, block_documents)
        rows.append(
            {
                "seq_len": seq_len,
                "fill": float(kept.sum() / max(packs * seq_len, 1)),
                "overlong_rows": float((mixed.lengths > seq_len).mean()),
                "lost_tokens": float(1 - kept.sum() / mixed.lengths.sum()),
            }
        )
    return rows


def describe_lengths(table: np.ndarray, seq_len: int) -> dict[str, Any]:
    """`table` is one source's, from `Lengths`."""
    lengths, truncated = table[:, 0], table[:, 1]
    too_long, total = lengths > seq_len, max(int(lengths.sum()), 1)
    edges = np.unique(np.geomspace(max(lengths.min(), 1), lengths.max() + 1, 40).round().astype(int))
    return {
        "mean": float(lengths.mean()),
        **{
            name: int(np.percentile(lengths, at))
            for name, at in (("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100))
        },
        "histogram": {"edges": edges.tolist(), "documents": np.histogram(lengths, edges)[0].tolist()},
        "overlong_rows": float(too_long.mean()),
        "lost_tokens": {
            "split": 0.0,
            "truncate": float((lengths - truncated)[too_long].sum() / total),
            "drop": float(lengths[too_long].sum() / total),
        },
    }
