"""The documents' lengths in a survey, and what other packers, lengths and policies would do to them."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from packing.config.schema import Packer
from packing.core import seeded
from packing.core.tokens import IGNORE
from packing.stream.pack.packers import lay_out, split
from packing.stream.pack.row_tokenizer import Tokenized
from packing.stream.spec import StreamSpec

_MOST_DOCUMENTS = 100_000  # of each source


@dataclass(frozen=True)
class ShownRow:
    origin: tuple[int, int, int]
    ids: np.ndarray
    labels: np.ndarray


class Lengths:
    """One row for each document: its length, what `truncate` keeps, and what is kept at each of `seq_lens`."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec, seq_len = spec, spec.config.seq_len
        self.seq_lens = sorted(
            {each for each in (seq_len // 4, seq_len // 2, seq_len, 2 * seq_len, 4 * seq_len) if each >= 2}
        )
        self.parts: list[list[np.ndarray]] = [[] for _ in spec.sources]
        self.examples: dict[int, ShownRow] = {}

    def add(self, rows: Tokenized) -> None:
        documents, config = rows.documents, self.spec.config
        policy = "split" if config.overlong == "error" else config.overlong
        columns = [documents.lengths, rows.kept_at(config.seq_len, "truncate")]
        table = np.stack(columns + [rows.kept_at(each, policy) for each in self.seq_lens], axis=1)
        for source, parts in enumerate(self.parts):
            in_source = rows.origins["source"] == source
            if sum(map(len, parts)) < _MOST_DOCUMENTS:
                parts.append(table[in_source & (documents.lengths > 0)])
            usable = np.flatnonzero(in_source & (rows.kept > 1))
            if source not in self.examples and len(usable):
                typical = usable[np.argsort(rows.kept[usable], kind="stable")[len(usable) // 4]]
                one, kept = documents.select(np.array([typical])), rows.kept[typical]
                labels = one.labels[:kept].copy()
                labels[0] = IGNORE
                self.examples[source] = ShownRow(rows.origins[typical].item(), one.ids[:kept].copy(), labels)

    def of(self, source: int) -> np.ndarray:
        return np.concatenate([np.zeros((0, 2 + len(self.seq_lens)), np.int64), *self.parts[source]])

    def mixed(self, rows: list[int]) -> "Mixed":
        """Documents in a seeded order, from each source in proportion to its `rows` in an epoch."""
        tables = [self.of(source) for source in range(len(rows))]
        share = min(
            1,
            _MOST_DOCUMENTS / max(sum(rows), 1),
            max(len(each) / max(n, 1) for each, n in zip(tables, rows, strict=True)),
        )
        drawn = [
            table[np.resize(seeded.permutation(len(table), "mixed"), round(count * share))]
            for table, count in zip(tables, rows, strict=True)
            if len(table)
        ]
        table = np.concatenate(drawn)
        return Mixed(table[seeded.permutation(len(table), self.spec.config.seed, "survey")], self.seq_lens)


@dataclass(frozen=True)
class Mixed:
    table: np.ndarray
    seq_lens: list[int]

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, 0]

    def kept(self, seq_len: int) -> np.ndarray:
        return self.table[:, 2 + self.seq_lens.index(seq_len)]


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
