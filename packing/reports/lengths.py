"""The documents' lengths that a survey has seen, and what other packers, lengths and policies would do with them."""

import math
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from packing.config.data import Overlong, Packer
from packing.core import seeded
from packing.core.tokens import IGNORE
from packing.stream.pack.bundles import Bundles, number_groups
from packing.stream.pack.packers import lay_out, split
from packing.stream.pack.tokenized import Tokenized

_MOST_DOCUMENTS = 100_000  # that are recorded of each source, and that a simulation packs
_HISTOGRAM_EDGES = 40
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class ExampleDocument:
    """One document of a source, to show to the user."""

    origin: tuple[int, int, int]  # source, file and row
    ids: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class LengthTable:
    """The sizes, in tokens, of some documents."""

    # int64 [documents, 3 + 2 * len(seq_lens)]: the length, what truncation would keep, the seq_len that it needs, what
    # is kept at each seq_len, and the room that it takes at each.
    values: np.ndarray
    seq_lens: list[int]

    @property
    def lengths(self) -> np.ndarray:
        return self.values[:, 0]

    @property
    def truncated_lengths(self) -> np.ndarray:
        """What `data.overlong: truncate` would keep at the config's seq_len."""
        return self.values[:, 1]

    @property
    def needed_lengths(self) -> np.ndarray:
        """The shortest seq_len that each fits: for a pair, its longer side."""
        return self.values[:, 2]

    def kept_at(self, seq_len: int) -> np.ndarray:
        """Return what the config's data.overlong keeps at one of `seq_lens`."""
        return self.values[:, 3 + self.seq_lens.index(seq_len)]

    def rooms_at(self, seq_len: int) -> np.ndarray:
        """Return what each takes of a pack. The first of a group has the room of them all: see `Bundles`."""
        return self.values[:, 3 + len(self.seq_lens) + self.seq_lens.index(seq_len)]


class LengthRecorder:
    """Records the lengths of each source's documents, and picks one example of each source."""

    def __init__(self, source_count: int, seq_len: int, overlong: Overlong) -> None:
        self.seq_len = seq_len
        # `error` cannot be simulated at a shorter seq_len, where it would stop the run.
        self.overlong: Overlong = "split" if overlong == "error" else overlong
        candidates = {seq_len // 4, seq_len // 2, seq_len, 2 * seq_len, 4 * seq_len}
        self.seq_lens = sorted(candidate for candidate in candidates if candidate >= 2)
        self.examples: dict[int, ExampleDocument] = {}  # by source
        self._values_by_source: list[list[np.ndarray]] = [[] for _ in range(source_count)]

    def add(self, tokenized: Tokenized) -> None:
        lengths = tokenized.documents.lengths
        columns = [lengths, tokenized.kept_at(self.seq_len, "truncate"), tokenized.needed_lengths]
        groups = number_groups(tokenized)
        variants = [replace(tokenized, seq_len=seq_len, overlong=self.overlong) for seq_len in self.seq_lens]
        columns += [variant.kept for variant in variants]
        columns += [Bundles.of(variant, groups, variant.seq_len).rooms for variant in variants]
        values = np.stack(columns, axis=1)
        for source, recorded in enumerate(self._values_by_source):
            in_source = tokenized.origins["source"] == source
            if sum(len(part) for part in recorded) < _MOST_DOCUMENTS:
                recorded.append(values[in_source & (lengths > 0)])
            usable = np.flatnonzero(in_source & (tokenized.kept > 1))
            if source not in self.examples and len(usable):
                self.examples[source] = _pick_example(tokenized, usable)

    def source_table(self, source: int) -> LengthTable:
        no_documents = np.zeros((0, 3 + 2 * len(self.seq_lens)), np.int64)
        return LengthTable(np.concatenate([no_documents, *self._values_by_source[source]]), self.seq_lens)

    def mix_sources(self, epoch_rows: list[int], seed: int) -> LengthTable:
        """Make a scale model of an epoch: shuffled documents, from each source in proportion to its `epoch_rows`."""
        sources = [(self.source_table(source).values, rows) for source, rows in enumerate(epoch_rows)]
        # The model is just large enough to use all documents of the best-covered source. The others' are repeated.
        best_coverage = max(len(values) / max(rows, 1) for values, rows in sources)
        scale = min(1, _MOST_DOCUMENTS / max(sum(epoch_rows), 1), best_coverage)
        drawn = [
            values[np.resize(seeded.permutation(len(values), "mixed"), round(rows * scale))]
            for values, rows in sources
            if len(values)
        ]
        mixed = np.concatenate(drawn)
        return LengthTable(mixed[seeded.permutation(len(mixed), seed, "survey")], self.seq_lens)


def _pick_example(tokenized: Tokenized, candidates: np.ndarray) -> ExampleDocument:
    """Pick the candidate at the lower quartile of length: short enough to read, but no oddity."""
    by_length = candidates[np.argsort(tokenized.kept[candidates], kind="stable")]
    index = by_length[len(candidates) // 4]
    document = tokenized.documents.select_rows(np.array([index]))
    kept = tokenized.kept[index]
    labels = document.labels[:kept].copy()
    labels[0] = IGNORE  # as in a pack
    return ExampleDocument(tokenized.origins[index].item(), document.ids[:kept].copy(), labels)


def describe_lengths(table: LengthTable, seq_len: int) -> dict[str, Any]:
    """Summarise one source's lengths, and the share of its tokens that each data.overlong would lose."""
    lengths = table.needed_lengths
    too_long = lengths > seq_len
    total = max(int(table.lengths.sum()), 1)
    edges = np.geomspace(max(lengths.min(), 1), lengths.max() + 1, _HISTOGRAM_EDGES)
    edges = np.unique(edges.round().astype(int))
    documents, _ = np.histogram(lengths, edges)
    return {
        "mean": float(lengths.mean()),
        **{name: int(np.percentile(lengths, percent)) for name, percent in _PERCENTILES.items()},
        "histogram": {"edges": edges.tolist(), "documents": documents.tolist()},
        "overlong_rows": float(too_long.mean()),
        "lost_tokens": {
            "split": 0.0,
            "truncate": float((table.lengths - table.truncated_lengths)[too_long].sum() / total),
            "drop": float(table.lengths[too_long].sum() / total),
        },
    }


@dataclass(frozen=True)
class PackCount:
    packs: int
    segments: int


@dataclass(frozen=True)
class PackingSimulation:
    """Packs the lengths of a scale model of the epoch, with the config's settings or with others."""

    table: LengthTable
    block_documents: float  # how many documents a block holds, on average

    def count_packs(self, seq_len: int, packer: Packer) -> PackCount:
        """Pack the documents a block at a time, as the stream does."""
        rooms = self.table.rooms_at(seq_len)
        in_anothers_room = np.count_nonzero(self.table.kept_at(seq_len)[rooms == 0])
        block_count = max(1, int(len(rooms) / self.block_documents + 0.25))  # rounded up only if nearly one more
        layouts = [lay_out(block, seq_len, packer) for block in np.array_split(rooms, block_count)]
        return PackCount(
            packs=sum(len(layout) for layout in layouts),
            segments=sum(len(layout.length) for layout in layouts) + int(in_anothers_room),
        )

    def _fill(self, seq_len: int, count: PackCount) -> float:
        return float(self.table.rooms_at(seq_len).sum() / max(count.packs * seq_len, 1))

    def compare_packers(self, seq_len: int, epoch_tokens: int, packs_per_step: int) -> list[dict[str, Any]]:
        """Compare every packer, and padded batches of `packs_per_step` documents. Steps are scaled up to an epoch."""
        kept = self.table.kept_at(seq_len)
        tokens = max(int(kept.sum()), 1)

        def describe(name: str, count: PackCount, fill: float) -> dict[str, Any]:
            return {
                "packer": name,
                "fill": fill,
                "documents_per_pack": count.segments / max(count.packs, 1),
                "steps": math.ceil(count.packs * epoch_tokens / tokens / packs_per_step),
            }

        comparisons = []
        for packer in get_args(Packer):
            count = self.count_packs(seq_len, packer)
            comparisons.append(describe(packer, count, fill=self._fill(seq_len, count)))

        # Each batch is padded to its longest sequence.
        sequences = split(kept, seq_len).length
        batch_starts = np.arange(0, len(sequences), packs_per_step)
        batch_sizes = np.diff(np.append(batch_starts, len(sequences)))
        padded_tokens = int(np.maximum.reduceat(sequences, batch_starts) @ batch_sizes)
        one_in_each = PackCount(packs=len(sequences), segments=len(sequences))
        comparisons.append(describe("padded batches", one_in_each, fill=tokens / max(padded_tokens, 1)))
        return comparisons

    def compare_seq_lens(self, packer: Packer) -> list[dict[str, Any]]:
        """Compare the config's seq_len with shorter and longer ones."""
        lengths = self.table.lengths
        comparisons = []
        for seq_len in self.table.seq_lens:
            kept_tokens = self.table.kept_at(seq_len).sum()
            comparisons.append(
                {
                    "seq_len": seq_len,
                    "fill": self._fill(seq_len, self.count_packs(seq_len, packer)),
                    "overlong_rows": float((self.table.needed_lengths > seq_len).mean()),
                    "lost_tokens": float(1 - kept_tokens / lengths.sum()),
                }
            )
        return comparisons
