"""The cursor: a place in the stream, and the account of everything before it."""

from dataclasses import dataclass

from packing.data.blocks import Address
from packing.data.counts import Counts


@dataclass(frozen=True)
class Cursor:
    address: Address  # of the block that holds the next pack
    pack: int  # the next pack's place in that block
    step: int  # steps so far
    packs: int
    documents: int
    target_tokens: int
    source_tokens: tuple[int, ...]
    counts: tuple[Counts, ...]  # of every block that has been begun

    @classmethod
    def start(cls, sources: int) -> "Cursor":
        return cls(Address(), 0, 0, 0, 0, 0, (0,) * sources, (Counts(),) * sources)

    @property
    def tokens(self) -> int:
        return sum(self.source_tokens)
