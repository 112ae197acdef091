"""How much of each document is kept."""

import numpy as np

from packing.config import Overlong
from packing.data.documents import IGNORE, Documents


def kept_lengths(documents: Documents, capacity: int, policy: Overlong) -> np.ndarray:
    """The length of each document's kept prefix: 0 if it is dropped, over `capacity` if it is to be split.

    Under `error`, long documents are kept, for the caller to name.
    """
    lengths = documents.lengths
    too_long = lengths > capacity
    masked = documents.masked()
    if policy == "drop":
        kept = np.where(too_long, 0, lengths)
    elif policy == "truncate":
        kept = np.minimum(lengths, capacity)
    elif policy == "auto":  # splitting would leave an answer without its prompt
        kept = np.where(too_long & masked, capacity, lengths)
    else:
        kept = lengths
    if documents.labels is None:
        return kept
    # A one-token text has no target either, but it is no masked row, and every token of a text is kept.
    labelled = np.zeros(len(lengths), bool)
    labelled[lengths > 0] = documents.labels[documents.offsets[:-1][lengths > 0]] != IGNORE
    return np.where((documents.targets(kept) > 0) | (labelled & ~masked), kept, 0)
