"""Fitting rows into packs of `capacity` tokens: which examples go together, and how much of a long one is kept."""

import numpy as np

from packing.config.data import Overlong
from packing.core.columns import ANSWER_ENDS, GROUP_KEYS, IMAGE_KEYS, LABELS, RECORD_NUMBERS
from packing.core.documents import Documents
from packing.core.image_spans import move_cuts_before_images
from packing.core.ragged import run_starts
from packing.core.tokens import IGNORE


def group_into_documents(table: Documents, together: np.ndarray, prepacked: np.ndarray, capacity: int) -> np.ndarray:
    """Group the segments into documents, which are what a packer places. Give [documents + 1] bounds.

    As a rule each example is a document. The two [rows] masks name the exceptions. The examples of a `prepacked` row
    are one document. So are those of a row that is to stay `together`, as far as they fit in one pack, unless they
    are in one group: that keeps them together too, and counts their common prefixes once.
    """
    opens_example = run_starts(table.examples)
    opens_record = run_starts(table.rows) | run_starts(table.column_by_segment(RECORD_NUMBERS))
    stays_with_row = together[table.rows]
    if GROUP_KEYS in table.columns:
        keys = table.column_by_segment(GROUP_KEYS)
        stays_with_row &= (keys == 0) | run_starts(keys)
    joins_previous = opens_example & ~opens_record & (stays_with_row | prepacked[table.rows])
    opens_document = opens_example & ~joins_previous

    joining = np.flatnonzero(joins_previous & ~prepacked[table.rows])
    joining_rows = table.rows[joining]
    for row in np.unique(joining_rows[table.row_lengths[joining_rows] > capacity]).tolist():
        segments = joining[np.searchsorted(joining_rows, row) : np.searchsorted(joining_rows, row + 1)]
        # This measures through the whole row. If a row function made several records of it, a document may
        # therefore begin sooner than it must. The stream depends on that.
        document_start = table.row_offsets[row]
        stops = np.append(table.offsets[segments[1:]], table.row_offsets[row + 1])
        for segment, stop in zip(segments.tolist(), stops.tolist(), strict=True):
            if stop - document_start > capacity:
                opens_document[segment] = True
                document_start = table.offsets[segment]
    return np.append(np.flatnonzero(opens_document), len(table.lengths))


def kept_lengths(documents: Documents, capacity: int, policy: Overlong) -> np.ndarray:
    """Give how many first tokens of each document are kept: 0 if it is dropped, and over `capacity` if it is split.

    `documents` has one segment for each. Under the policy `error`, long documents are kept, for the caller to name.
    """
    lengths = documents.lengths
    starts = documents.offsets[:-1]
    too_long = lengths > capacity
    is_masked = documents.count_targets(lengths) < lengths - 1  # some later token has no loss: a prompt, as a rule

    kept = lengths
    if policy == "drop":
        kept = np.where(too_long, 0, lengths)
    elif policy in ("truncate", "auto") and too_long.any():
        answer_stops = np.flatnonzero(documents.columns.get(ANSWER_ENDS, ())) + 1
        # These three count answers from the beginning of the block.
        before_document = np.searchsorted(answer_stops, starts, side="right")
        up_to_capacity = np.searchsorted(answer_stops, starts + capacity, side="right")
        up_to_end = np.searchsorted(answer_stops, starts + lengths, side="right")
        # Cut after the last whole answer that fits, and inside an answer only if none does.
        last_fitting_stop = np.append(0, answer_stops)[up_to_capacity]
        cut = np.where(up_to_capacity > before_document, last_fitting_stop - starts, capacity)
        has_prompt = is_masked | (up_to_end > before_document)  # splitting would leave an answer without its prompt
        is_cut = too_long if policy == "truncate" else too_long & has_prompt
        kept = np.where(is_cut, cut, lengths)

    if IMAGE_KEYS in documents.columns:
        kept = move_cuts_before_images(documents.columns[IMAGE_KEYS], starts + kept) - starts
    if LABELS not in documents.columns:
        return kept

    # What keeps no target is dropped. A text of one token has no target either, but every token of a text is kept.
    first_is_labelled = np.zeros(len(lengths), bool)
    first_is_labelled[lengths > 0] = documents.labels[starts[lengths > 0]] != IGNORE
    is_plain_text = first_is_labelled & ~is_masked
    return np.where((documents.count_targets(kept) > 0) | is_plain_text, kept, 0)


def kept_pair_lengths(table: Documents, sides: np.ndarray, capacity: int) -> np.ndarray:
    """Give how many first tokens of each side of some pairs are kept, as [pairs, 2].

    `sides` is [pairs, 2], and has the numbers of their segments. Each side is cut to `capacity`. Both lengths are 0 if
    either side would keep no target or would end inside an image, or if the cut would make the sides equal.
    """
    lengths = table.lengths[sides]
    kept = np.minimum(lengths, capacity)

    starts = table.offsets[sides]
    stops = starts + kept
    targets = np.flatnonzero(table.labels != IGNORE)
    is_usable = np.searchsorted(targets, stops) > np.searchsorted(targets, starts + 1)
    if IMAGE_KEYS in table.columns:
        is_usable &= move_cuts_before_images(table.columns[IMAGE_KEYS], stops) == stops
    for pair in np.flatnonzero((kept < lengths).any(axis=1)).tolist():
        chosen, rejected = map(slice, starts[pair], stops[pair])
        compared = (table.ids, table.columns.get(IMAGE_KEYS, table.ids))
        if all(np.array_equal(values[chosen], values[rejected]) for values in compared):
            is_usable[pair] = False
    return np.where(is_usable.all(axis=1, keepdims=True), kept, 0)
