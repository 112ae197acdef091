"""Fitting examples of several segments into a pack: a chat's segments are spread, and a pair is cut as a pair."""

from dataclasses import replace

import numpy as np

from packing.core.image_spans import IMAGE_KEYS, outside_images
from packing.core.tokens import IGNORE, REJECTED, Documents, ranges, sums


def spread(documents: Documents, capacity: int) -> Documents:
    """Where a row's next segment would not fit, its break becomes the start of another document."""
    if "breaks" not in documents.token_columns:
        return documents
    breaks, starts = documents.token_columns["breaks"].copy(), documents.column("starts", bool).copy()
    places, offsets = np.flatnonzero(breaks), documents.offsets
    for row in np.flatnonzero(documents.lengths > capacity).tolist():
        start, stop = offsets[row : row + 2]
        own = places[np.searchsorted(places, start) : np.searchsorted(places, stop)]
        for place, end in zip(own, [*own[1:], stop], strict=False):
            if end - start > capacity:
                breaks[place], starts[place], start = False, True, place
    return replace(documents, token_columns=documents.token_columns | {"breaks": breaks, "starts": starts})


def with_segments_marked(documents: Documents) -> tuple[Documents, np.ndarray]:
    """And which documents have several. Those are not cut, so their `marks` can end segments in place of answers."""
    columns = dict(documents.token_columns)
    if (breaks := columns.pop("breaks", None)) is None:
        return documents, np.zeros(len(documents), bool)
    several = sums(breaks, documents.offsets) > 0
    columns["marks"] = np.where(np.repeat(several, documents.lengths), documents.segment_ends(breaks), columns["marks"])
    return replace(documents, token_columns=columns), several


def kept_sides(documents: Documents, capacity: int) -> np.ndarray:
    """[documents, 2]: the first tokens of each side that fit together. The longer side gives way first.

    Both are 0 if either would have no target, or would end inside an image.
    """
    rejected = sums(documents.column(REJECTED, bool), documents.offsets)
    sides = np.stack([documents.lengths - rejected, rejected], axis=1)
    kept = np.minimum(sides, np.maximum(capacity // 2, capacity - sides.min(axis=1))[:, None])
    starts = documents.offsets[:-1, None] + sides[:, :1] * [0, 1]
    targets = np.flatnonzero(documents.labels != IGNORE)
    found = np.searchsorted(targets, starts + kept) - np.searchsorted(targets, starts + 1)
    if (keys := documents.token_columns.get(IMAGE_KEYS)) is not None:
        found *= outside_images(keys, starts + kept) == starts + kept
    return kept * (found > 0).all(axis=1)[:, None]


def with_pairs_cut(documents: Documents, cut: np.ndarray, capacity: int) -> Documents:
    """In each of the documents `cut`, what is kept of both sides moves to the front."""
    if not cut.any():
        return documents
    (chosen, rejected), start = kept_sides(documents, capacity)[cut].T, documents.offsets[:-1][cut]
    second = start + (documents.lengths - sums(documents.token_columns[REJECTED], documents.offsets))[cut]
    order = np.arange(len(documents.ids))
    order[ranges(start + chosen, rejected)] = ranges(second, rejected)
    columns = {name: each[order] for name, each in documents.token_columns.items()}
    columns["marks"][ranges(start, documents.lengths[cut])] = False
    columns["marks"][np.append(start + chosen, start + chosen + rejected) - 1] = True
    return replace(documents, ids=documents.ids[order], token_columns=columns)
