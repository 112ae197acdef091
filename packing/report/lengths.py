"""What a survey remembers of the documents that it sees: their lengths, and one example of each source."""

from dataclasses import dataclass

import numpy as np

from packing.data import seeded
from packing.data.overlong import kept_lengths
from packing.data.spec import StreamSpec
from packing.data.tokenize import Tokenized

_MOST_DOCUMENTS = 100_000  # of each source


@dataclass(frozen=True)
class Example:
    origin: tuple[int, int, int]
    ids: np.ndarray
    labels: np.ndarray


class Lengths:
    """One row for each document: its length, what `truncate` keeps, and what is kept at each of `seq_lens`."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec, own = spec, spec.config.seq_len
        self.seq_lens = sorted({each for each in (own // 4, own // 2, own, 2 * own, 4 * own) if each >= 2})
        self.parts: list[list[np.ndarray]] = [[] for _ in spec.sources]
        self.examples: dict[int, Example] = {}

    def add(self, rows: Tokenized) -> None:
        documents, config = rows.documents, self.spec.config
        policy = "split" if config.overlong == "error" else config.overlong
        columns = [documents.lengths, kept_lengths(documents, config.seq_len, "truncate")]
        table = np.stack(columns + [kept_lengths(documents, each, policy) for each in self.seq_lens], axis=1)
        for source, parts in enumerate(self.parts):
            own = rows.origins["source"] == source
            if sum(map(len, parts)) < _MOST_DOCUMENTS:
                parts.append(table[own & (documents.lengths > 0)])
            usable = np.flatnonzero(own & (rows.kept > 1))
            if source not in self.examples and len(usable):
                typical = usable[np.argsort(rows.kept[usable], kind="stable")[len(usable) // 4]]
                one, kept = documents.select(np.array([typical])), rows.kept[typical]
                labels = (one.ids if one.labels is None else one.labels)[:kept].copy()
                labels[0] = -100
                self.examples[source] = Example(rows.origins[typical].item(), one.ids[:kept].copy(), labels)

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
