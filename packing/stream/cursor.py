"""The cursor: a place in the stream, and the account of everything before it."""

from dataclasses import asdict, dataclass
from typing import Any

from packing.data.blocks import Address
from packing.data.counts import Counts
from packing.data.spec import StreamSpec


@dataclass(frozen=True)
class Cursor:
    address: Address  # of the block that holds the next pack
    pack: int  # the next pack's place in that block
    step: int  # steps so far
    packs: int
    documents: int
    target_tokens: int
    source_tokens: dict[str, int]  # a branch also keeps those of the sources that it dropped
    counts: tuple[Counts, ...]  # for each source, of every block that has been begun

    @classmethod
    def start(cls, spec: StreamSpec) -> "Cursor":
        names = [source.name for source in spec.sources]
        return cls(Address(), 0, 0, 0, 0, 0, dict.fromkeys(names, 0), (Counts(),) * len(names))

    @property
    def tokens(self) -> int:
        return sum(self.source_tokens.values())

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Cursor":
        parts = {"address": Address(**saved["address"]), "counts": tuple(Counts(**each) for each in saved["counts"])}
        return cls(**saved | parts)
