"""Images among tokens.

An image's features take the places of its placeholder tokens. The token column `IMAGE_KEYS` says which image each
placeholder stands for. It is 0 on any other token, the image's key on a placeholder, and the key plus 1 on the image's
last placeholder. So whatever moves tokens moves images too.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

PIXELS = "pixel_values"  # among an image's `inputs`


@dataclass(frozen=True)
class Image:
    """One image: at first only measured, and later decoded."""

    key: int  # a hash of its file's bytes, which is even
    text: str  # what the processor writes in place of the image's mark
    tokens: int  # how many placeholders it takes
    values: int  # how many numbers its pixels have, once it is resized and tiled
    file: Any = None  # the file's bytes, or their `Location`. It is dropped once `inputs` are made.
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # for the vision tower, with the pixels as uint8

    @property
    def nbytes(self) -> int:
        """The size of its file while it holds only that, and otherwise the size of its pixels."""
        if isinstance(self.file, bytes) and not self.inputs:
            return len(self.file)
        return self.values


@dataclass(frozen=True)
class ImageSetup:
    """All that a training worker needs of the model's processor."""

    token: int  # the placeholder's id
    scale: np.ndarray  # with `shift`, it normalises the pixels
    shift: np.ndarray
    samples: tuple[Image, Image]  # made up, for checks and for a rank that has no image. The first is the smaller.


class Spans(NamedTuple):
    """Where images lie among tokens, with one entry for each time that an image occurs."""

    starts: np.ndarray  # the place of its first placeholder
    stops: np.ndarray  # the place after its last
    keys: list[int]


def spans_of(image_keys: np.ndarray) -> Spans:
    """Find the images in the [tokens] values of `IMAGE_KEYS`."""
    places = np.flatnonzero(image_keys)
    is_last = image_keys[places] % 2 == 1
    is_first = np.roll(is_last, 1)
    last_places = places[is_last]
    return Spans(starts=places[is_first], stops=last_places + 1, keys=(image_keys[last_places] - 1).tolist())


def keys_of(images: list[Image]) -> np.ndarray:
    """Make the values of `IMAGE_KEYS` for these images' placeholders, end to end."""
    counts = np.array([image.tokens for image in images], np.int64)
    keys = np.repeat(np.array([image.key for image in images], np.int64), counts)
    keys[counts.cumsum() - 1] += 1
    return keys


def move_cuts_before_images(image_keys: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Move each cut that lies inside an image back to where that image begins."""
    spans = spans_of(image_keys)
    next_to_end = np.searchsorted(spans.stops, cuts, side="right")
    starts = np.append(spans.starts, len(image_keys))
    return np.minimum(cuts, starts[next_to_end])
