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
    elif policy in ("truncate", "auto") and too_long.any():
        answers = np.zeros(0, np.int64) if documents.marks is None else np.flatnonzero(documents.marks) + 1
        starts = documents.offsets[:-1]
        before, fitting, held = (np.searchsorted(answers, starts + n, side="right") for n in (0, capacity, lengths))
        # After the last whole answer that fits, and inside one only when none does.
        cut = np.where(fitting > before, np.append(0, answers)[fitting] - starts, capacity)
        has_prompt = masked | (held > before)  # splitting would leave an answer without it
        kept = np.where(too_long & (has_prompt | (policy == "truncate")), cut, lengths)
    else:
        kept = lengths
    if documents.labels is None:
        return kept
    # A one-token text has no target either, but it is no masked row, and every token of a text is kept.
    labelled = np.zeros(len(lengths), bool)
    labelled[lengths > 0] = documents.labels[documents.offsets[:-1][lengths > 0]] != IGNORE
    return np.where((documents.targets(kept) > 0) | (labelled & ~masked), kept, 0)
