"""Images among tokens.

An image's features take the places of its placeholder tokens. The token column `IMAGE_KEYS` says whose each is: 0 on
any other token, and else the image's key, plus 1 on its last placeholder. So whatever moves tokens moves images too.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

IMAGE_KEYS = "image_keys"
PIXELS = "pixel_values"


@dataclass(frozen=True)
class Image:
    key: int  # an even hash of its file's bytes
    text: str  # what the processor writes in place of its mark
    tokens: int  # placeholders
    values: int  # in its pixels, once it is resized and tiled
    file: Any = None  # the bytes, or their `Location`. It is dropped once `inputs` are made.
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # the tower's, with pixels as bytes

    @property
    def nbytes(self) -> int:
        return self.values if self.inputs or not isinstance(self.file, bytes) else len(self.file)


@dataclass(frozen=True)
class ImageSetup:
    """All that a worker needs of the processor."""

    token: int  # the placeholder
    scale: np.ndarray  # these two normalise pixels
    shift: np.ndarray
    samples: tuple[Image, Image]  # made up, for checks and for a rank that has no image. The first is the smaller.


class Spans(NamedTuple):
    """One entry for each time that an image occurs."""

    starts: np.ndarray  # its first placeholder
    stops: np.ndarray
    keys: list[int]


def spans_of(column: np.ndarray) -> Spans:
    places = np.flatnonzero(column)
    last = column[places] % 2 == 1
    return Spans(places[np.roll(last, 1)], places[last] + 1, (column[places[last]] - 1).tolist())


def keys_of(images: list[Image]) -> np.ndarray:
    """The column's values for their placeholders."""
    counts = np.array([each.tokens for each in images], np.int64)
    keys = np.repeat(np.array([each.key for each in images], np.int64), counts)
    keys[counts.cumsum() - 1] += 1
    return keys


def outside_images(column: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Each cut that lies inside an image moves back to where that begins."""
    starts, stops, _ = spans_of(column)
    return np.minimum(cuts, np.append(starts, len(column))[np.searchsorted(stops, cuts, side="right")])
