"""What a tokenizer actor makes of one block. A bare GPU host imports this module, so it needs no config."""

from dataclasses import dataclass, field

import numpy as np

from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts


@dataclass(frozen=True)
class PackedBlock:
    address: Address
    following: Address
    packs: Packs
    counts: tuple[Counts, ...]  # for each source
    singles: int = 0  # how many packs of one document were still due when it began
    singles_after: int = 0
    spans: tuple[int, ...] = ()  # the block's
    first_packs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # for each of those rows
    later_tokens: int = 0  # of the block's further parts
