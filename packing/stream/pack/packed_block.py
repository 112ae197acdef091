"""What a tokenizer actor makes of one block. A bare GPU host imports this module, so it must not import the config."""

from dataclasses import dataclass, field

import numpy as np

from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts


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
    # [sum of spans]: for each of those rows, the first pack that holds any of it
    first_packs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    later_tokens: int = 0  # in the block's further parts
