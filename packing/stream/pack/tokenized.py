"""A block's tokens, ready for a packer: its segments, grouped into documents, and how much of each is kept."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from packing.config.data import Overlong
from packing.core.columns import ANSWER_ENDS, ORIGINS
from packing.core.documents import Documents
from packing.core.image_spans import Image
from packing.core.ragged import run_starts
from packing.stream.pack.fitting import kept_lengths, kept_pair_lengths


@dataclass(frozen=True)
class Tokenized:
    """A document is what a packer places. It is one example, or several examples of a row that go into one pack.

    Only a document of one segment is ever split across packs.
    """

    segments: Documents  # with the column ORIGINS
    bounds: np.ndarray  # [documents + 1]: document i holds the segments bounds[i]:bounds[i + 1]
    prepacked: np.ndarray  # [documents]: it is a whole pack already
    is_pair: np.ndarray  # [documents]: it is a preference pair, which is cut as a pair, or a pack of such pairs
    cache_hit: np.ndarray  # [documents]: it is the first of a row that was found in the token cache
    cache_miss: np.ndarray  # [documents]: it is the first of a row that was tokenized and stored there
    images: dict[int, Image]  # by key; measured, and not yet decoded
    seq_len: int
    overlong: Overlong
    image_files: dict[str, int] = field(default_factory=dict)  # the key of each image file, by a name for messages
    decided_kept: np.ndarray | None = None  # `kept`, if the length policy was applied to other documents than these

    def with_documents(
        self, segments: Documents, *, bounds: np.ndarray, originals: np.ndarray, kept: np.ndarray
    ) -> "Tokenized":
        """Replace the documents by parts of them. `originals` has the number of the document that each is a part of."""
        opens_row = run_starts(segments.rows[bounds[:-1]])
        first_documents = np.flatnonzero(self.opens_row)[opens_row.cumsum() - 1]
        return replace(
            self,
            segments=segments,
            bounds=bounds,
            prepacked=self.prepacked[originals],
            is_pair=self.is_pair[originals],
            cache_hit=self.cache_hit[first_documents] & opens_row,
            cache_miss=self.cache_miss[first_documents] & opens_row,
            decided_kept=kept,
        )

    @cached_property
    def documents(self) -> Documents:
        """The same tokens with one row and one segment for each document, for the length policies and the counts."""
        table = self.segments
        if len(table.lengths) == len(table):
            return table
        columns = {column: values for column, values in table.columns.items() if column.level == "token"}
        columns[ORIGINS] = table.origins[self.bounds[:-1]]
        if ANSWER_ENDS in columns and (self.segment_counts > 1).any():
            columns[ANSWER_ENDS] = self._cut_points()
        first_documents = np.flatnonzero(self.opens_row).tolist()
        return Documents.from_flat(
            ids=table.ids,
            lengths=np.diff(table.offsets[self.bounds]),
            columns=columns,
            problems={first_documents[row]: problem for row, problem in table.problems.items()},
            omitted={first_documents[row]: what for row, what in table.omitted.items()},
        )

    def _cut_points(self) -> np.ndarray:
        """Give `ANSWER_ENDS`, but in a document of several segments the segments' ends: it divides only there."""
        table = self.segments
        has_neighbours = np.repeat(self.segment_counts > 1, self.segment_counts)
        cut_points = table.columns[ANSWER_ENDS] & ~np.repeat(has_neighbours, table.lengths)
        cut_points[table.offsets[1:][has_neighbours] - 1] = True
        return cut_points

    @property
    def origins(self) -> np.ndarray:
        """[documents] of the dtype `ORIGIN`."""
        return self.documents.origins

    @cached_property
    def segment_counts(self) -> np.ndarray:
        """[documents]"""
        return np.diff(self.bounds)

    @cached_property
    def opens_row(self) -> np.ndarray:
        """[documents]: false for all but a row's first."""
        return run_starts(self.segments.rows[self.bounds[:-1]])

    @cached_property
    def is_indivisible(self) -> np.ndarray:
        """[documents]: it has an example of several segments, which is kept whole or dropped."""
        examples = self.segments.examples
        example_counts = examples[self.bounds[1:] - 1] - examples[self.bounds[:-1]] + 1
        return (example_counts < self.segment_counts) & ~self.prepacked & ~self.is_pair

    @cached_property
    def needed_lengths(self) -> np.ndarray:
        """[documents]: the shortest data.seq_len that it fits. Each side of a pair may have that length."""
        lengths = self.documents.lengths
        if not self.is_pair.any():
            return lengths
        longest_segments = np.maximum.reduceat(self.segments.lengths, self.bounds[:-1])
        return np.where(self.is_pair, np.maximum(longest_segments, -(-lengths // 2)), lengths)

    @cached_property
    def kept(self) -> np.ndarray:
        """[documents]: how many of its tokens are packed."""
        if self.decided_kept is not None:
            return self.decided_kept
        return self.kept_at(self.seq_len, self.overlong)

    @property
    def is_split(self) -> np.ndarray:
        """[documents]: it is one segment that is kept, and is too long for one pack."""
        return (self.kept > self.seq_len) & (self.segment_counts == 1)

    def kept_at(self, capacity: int, policy: Overlong) -> np.ndarray:
        """Give what `kept` would be under another data.seq_len and data.overlong."""
        lengths = self.documents.lengths
        fits = self.needed_lengths <= capacity
        whole_or_nothing = np.where(fits, lengths, 0)
        kept = kept_lengths(self.documents, capacity, policy)
        kept = np.where(self.is_indivisible | self.prepacked, whole_or_nothing, kept)
        if self.is_pair.any():
            kept[self.is_pair & ~self.prepacked] = 0  # this stands for those that lack a side
            kept[self._full_pairs] = kept_pair_lengths(self.segments, self._sides, capacity).sum(axis=1)
            if policy not in ("auto", "truncate"):
                kept[self.is_pair & ~fits] = 0
        return kept

    def kept_segment_lengths(self) -> np.ndarray:
        """Give [segments] lengths for the kept documents of several segments. Only a pair's may be less than whole."""
        if not self.is_pair.any():
            return self.segments.lengths
        lengths = self.segments.lengths.copy()
        lengths[self._sides] = kept_pair_lengths(self.segments, self._sides, self.seq_len)
        return lengths

    @property
    def _full_pairs(self) -> np.ndarray:
        """[documents]: it is a pair that has both its sides. A bad row has neither."""
        return self.is_pair & ~self.prepacked & (self.segment_counts == 2)

    @property
    def _sides(self) -> np.ndarray:
        """[pairs, 2]: the numbers of their segments."""
        return self.bounds[:-1][self._full_pairs, None] + np.arange(2)
