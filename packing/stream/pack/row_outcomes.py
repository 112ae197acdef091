"""What became of each row of a block. A bare GPU host imports this module, so it must not import the config."""

from dataclasses import dataclass

import numpy as np

from packing.stream.cursor import Counts


@dataclass(frozen=True)
class RowOutcomes:
    """Each array has an entry for each row."""

    sources: np.ndarray
    lengths: np.ndarray
    kept: np.ndarray  # how many of its tokens are packed
    is_split: np.ndarray
    is_dropped: np.ndarray  # it keeps no token, though it is neither bad nor filtered out
    omits: dict[str, np.ndarray]  # by kind of content: whether its tokens leave that out

    def count(self, wanted: np.ndarray, source_count: int) -> list[Counts]:
        """Count, by source, the wanted rows and what they lose. The tokens in the packs are not counted."""
        sources = self.sources[wanted]
        lengths = self.lengths[wanted]
        kept = self.kept[wanted]
        is_dropped = self.is_dropped[wanted]

        def by_source(values: np.ndarray | None) -> list[int]:
            return np.bincount(sources, values, source_count).astype(np.int64).tolist()

        rows = by_source(None)
        dropped_rows = by_source(is_dropped)
        truncated_rows = by_source((kept > 0) & (kept < lengths))
        split_rows = by_source(self.is_split[wanted])
        truncated_tokens = by_source((lengths - kept) * ~is_dropped)
        dropped_tokens = by_source(lengths * is_dropped)
        omitted = {what: by_source(omits[wanted]) for what, omits in self.omits.items()}
        return [
            Counts(
                rows=rows[source],
                dropped_rows=dropped_rows[source],
                truncated_rows=truncated_rows[source],
                split_rows=split_rows[source],
                truncated_tokens=truncated_tokens[source],
                dropped_tokens=dropped_tokens[source],
                omitted={what: counts[source] for what, counts in omitted.items() if counts[source]},
            )
            for source in range(source_count)
        ]
