"""What a tokenizer actor makes of one block. A bare GPU host imports this module, so it must not import the config."""

from dataclasses import dataclass, field

import numpy as np

from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts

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
    spans: tuple[int, ...] = ()  # as in `Block`
    progress: RowProgress = RowProgress()
    images_digest: str = ""  # of the whole block's images, if any of them is a file of its own
    later_tokens: int = 0  # in the block's further parts
