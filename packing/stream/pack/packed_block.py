"""What a tokenizer actor makes of one block. A bare GPU host imports this module, so it must not import the config."""

from dataclasses import dataclass, field, replace

import numpy as np

from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts
from packing.stream.pack.row_outcomes import RowOutcomes

IN_NO_PACK = np.iinfo(np.int32).max
_STORED_NUMBER = "<u4"
_PIECE_NUMBERS = 4


@dataclass(frozen=True)
class RowProgress:
    """How far each of a block's packs takes its rows. A row is known by its index among those of the block's spans."""

    last_packs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # [sum of spans], or `IN_NO_PACK`
    # [pieces, 4]: the row, its length, and the start and stop of its tokens in a pack that is not its last
    pieces: np.ndarray = field(default_factory=lambda: np.zeros((0, _PIECE_NUMBERS), np.int64))
    piece_packs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [pieces]

    def after(self, packs: int) -> tuple[bytes, bytes]:
        """Return `Cursor.read` and `Cursor.begun` for the place after so many of the block's packs."""
        is_finished = self.last_packs < packs
        begun = self.pieces[(self.piece_packs < packs) & ~is_finished[self.pieces[:, 0]]]
        return np.packbits(is_finished, bitorder="little").tobytes(), begun.astype(_STORED_NUMBER).tobytes()

    def begins_from(self, pack: int) -> np.ndarray:
        """Return [sum of spans]: whether the row's first tokens lie in this pack or in a later one."""
        begins = (self.last_packs >= pack) & (self.last_packs != IN_NO_PACK)
        begins[self.pieces[self.piece_packs < pack, 0]] = False
        return begins

    @staticmethod
    def read_pieces(begun: bytes) -> list[list[int]]:
        """Turn `Cursor.begun` back into lines of `pieces`."""
        return np.frombuffer(begun, _STORED_NUMBER).reshape(-1, _PIECE_NUMBERS).tolist()


@dataclass(frozen=True)
class PackedBlock:
    """The packs of one block. Where the stream has images, it may be one part of a block."""

    address: Address
    following: Address  # of the next block or part
    packs: Packs
    counts: tuple[Counts, ...]  # for each source
    singles: int = 0  # how many packs of one document (train.unpacked_steps) were still due when the block began
    singles_after: int = 0  # and how many are due after it
    spans: tuple[int, ...] = ()  # these two are as in `Block`
    ordinals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    outcomes: RowOutcomes | None = None
    progress: RowProgress = RowProgress()
    images_digest: str = ""  # of the whole block's images, if any of them is a file of its own
    later_tokens: int = 0  # in the block's further parts

    def count_free_tokens(self, seq_len: int) -> "PackedBlock":
        """Set `Counts.free_tokens` to what the packs now have. A pack's all count under its first segment's source."""
        packs = self.packs
        free_tokens = np.zeros(len(self.counts), np.int64)
        if len(packs):
            sources = packs.origins["source"][packs.bounds[:-1]]
            np.add.at(free_tokens, sources, packs.free_tokens(seq_len))
        counts = [replace(old, free_tokens=int(free)) for old, free in zip(self.counts, free_tokens, strict=True)]
        return replace(self, counts=tuple(counts))

    def counts_ahead(self, pack: int) -> tuple[Counts, ...]:
        """Return `Cursor.counts_ahead` for the place before one of `packs`."""
        packs_read = self.address.part + pack
        if not packs_read or not self.spans or not self.outcomes:
            return ()
        source_count = len(self.counts)
        is_unfinished = self.progress.last_packs[self.ordinals] >= packs_read

        # A part's tokens, and the rows that begin in it, are counted once its first pack is read.
        counted_packs = len(self.packs) if pack else 0
        is_uncounted = self.progress.begins_from(self.address.part + counted_packs)[self.ordinals]
        rows = np.bincount(self.outcomes.sources[is_unfinished & ~is_uncounted], minlength=source_count)
        segments = slice(self.packs.bounds[pack], self.packs.bounds[counted_packs])
        segment_sources = self.packs.origins["source"][segments]
        tokens = np.bincount(segment_sources, self.packs.lengths[segments], source_count)
        targets = np.bincount(segment_sources, self.packs.segment_targets[segments], source_count)
        return tuple(
            replace(
                counts,
                rows=int(rows[source]),
                input_tokens=int(tokens[source]) + counts.truncated_tokens + counts.dropped_tokens,
                tokens=int(tokens[source]),
                target_tokens=int(targets[source]),
            )
            for source, counts in enumerate(self.outcomes.count(is_unfinished, source_count))
        )
