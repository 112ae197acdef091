"""The first rank's part in scoring: putting each block's segments back in order, and writing them."""

from collections.abc import Sequence

import numpy as np
import pyarrow.parquet as pq

from packing.core.columns import PLACES, REJECTED, SOURCE_IDS
from packing.core.segments import SegmentTable, join_tables
from packing.core.tokens import IGNORE
from packing.storage.location import writing_to
from packing.stream.cursor import Cursor
from packing.stream.pack.output import name_part
from packing.tokenization.encoder import Encoder, SpanEncoder
from packing.training.job.scoring import ScoringJob
from packing.training.scoring.progress import ScoreProgress, Sums
from packing.training.scoring.table import TableMaker, segment_scores, sum_by_segment

_PARQUET = {"compression": "zstd", "use_dictionary": ["source", "file"], "write_page_checksum": True}


class Output:
    """A block becomes one file, named after the block. So no file depends on the workers, or on a restart."""

    def __init__(self, job: ScoringJob, progress: ScoreProgress) -> None:
        self.job = job
        self.progress = progress
        self._make_table = TableMaker(job.spec, with_digests=job.may_be_reference)
        self._token_bytes = SpanEncoder(Encoder(job.spec.tokenizer)).text_sizes()
        self._waiting: dict[int, list[SegmentTable]] = {}  # by block

    def add(self, scored: Sequence[SegmentTable], cursor: Cursor) -> bool:
        """Take all micro-batches of the next step, and its cursor. Returns whether the saved progress has moved on."""
        step = join_tables(scored)
        blocks = step.columns[PLACES][:, 0]
        for block in np.unique(blocks).tolist():
            self._waiting.setdefault(block, []).append(_take(step, np.flatnonzero(blocks == block)))
        if cursor.address == self.progress.cursor.address:
            return False

        self.job.confirm_lease()
        sums = self.progress.sums
        for block in sorted(self._waiting):
            if cursor.address.epoch or block < cursor.address.block:
                segments = join_tables(self._waiting.pop(block))
                segments = _take(segments, np.argsort(segments.columns[PLACES][:, 1]))
                self._write(block, segments)
                sums = tuple(before + more for before, more in zip(sums, self._sum(segments), strict=True))
        self.progress = self.progress.model_copy(update={"cursor": cursor, "sums": sums})
        self.progress.save(self.job.progress_folder)
        return True

    def _write(self, block: int, segments: SegmentTable) -> None:
        if self.job.out:
            table = self._make_table(segments)
            with writing_to(self.job.out), (self.job.out / name_part(block)).create(durable=True) as file:
                pq.write_table(table, file, row_group_size=len(table), **_PARQUET)  # no row group ends within a pair

    def _sum(self, segments: SegmentTable) -> list[Sums]:
        """Sum a block up, for each of the stream's names."""
        is_target = segments.labels != IGNORE
        label_bytes = self._token_bytes[np.clip(segments.labels, 0, len(self._token_bytes) - 1)]
        targets = sum_by_segment(segments, is_target)
        text_bytes = sum_by_segment(segments, label_bytes * is_target)
        scores = segment_scores(segments)
        source_ids = segments.columns.get(SOURCE_IDS, segments.origins["source"])
        is_rejected = segments.column(REJECTED)[segments.offsets[:-1]]
        has_lost = is_rejected & (scores < np.roll(scores, 1))  # a rejected side follows its chosen one
        sums = []
        for source_id in range(len(self.job.spec.names)):
            in_source = source_ids == source_id
            source_sums = Sums(
                segments=int(in_source.sum()),
                target_tokens=int(targets[in_source].sum()),
                text_bytes=int(text_bytes[in_source].sum()),
                score=float(scores[in_source].sum()),
                pairs=int(is_rejected[in_source].sum()),
                pairs_won=int(has_lost[in_source].sum()),
            )
            sums.append(source_sums)
        return sums


def _take(table: SegmentTable, segments: np.ndarray) -> SegmentTable:
    return table.take_pieces(segments, 0, table.lengths[segments])
