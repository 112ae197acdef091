"""Image files: finding the one that a row names, reading its size, and decoding it."""

import base64
import io
import os
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import xxhash

from packing.core.errors import brief
from packing.sources import base
from packing.sources.base import BadRow
from packing.storage.location import Location

Reference = bytes | str  # a file's bytes, or what the row says of its place
# Pillow knows more, and for some of those it runs another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class ImageFolders:
    """Where the paths in one data file may lead."""

    beside: Location  # the file's own folder
    source: Location
    root: Location | None

    def find(self, reference: Reference) -> bytes | Location:
        if isinstance(reference, bytes):
            return reference
        if reference.startswith("data:"):
            with _reading():
                return base64.b64decode(reference.partition(",")[2])
        if reference.lower().startswith(("http:", "https:", "ftp:")):
            raise BadRow("an image is a web address, and those are never fetched", reference)
        name, allowed = reference.removeprefix("file://"), list(filter(None, (self.root, self.source)))
        if "\0" in name:
            raise BadRow("an image is neither a path nor a file's bytes")
        if "://" in name:
            root, key = (given := Location.of(name)).root, given.key
            places = [Location(root, key, each.query) for each in allowed if each.root == root]
        else:
            places = [folder / name.replace("\\", "/") for folder in (self.root, self.beside) if folder]
        inside = [place for place in map(_real, places) if any(_holds(_real(each), place) for each in allowed)]
        if not inside:
            raise BadRow("an image's path leads out of the source's folder and its `image_root`", reference)
        return next((each for each in inside[:-1] if _is_file(each)), inside[-1])


def _real(place: Location) -> Location:
    return Location(place.root, (os.path.realpath if place.is_local else posixpath.normpath)(place.key), place.query)


def _holds(folder: Location, place: Location) -> bool:
    return folder.root == place.root and place.key.startswith(folder.key.rstrip("/") + "/")


def _is_file(place: Location) -> bool:
    return os.path.isfile(place.key) if place.is_local else place.is_file()


def read(file: bytes | Location) -> bytes:
    if isinstance(file, bytes):
        return file
    if not _is_file(file):
        raise BadRow("an image's file is missing", str(file)[-200:])
    try:
        with file.open() as stream:
            if stream.size() > base.MAX_ROW_BYTES:
                raise BadRow(f"an image's file is over the limit of {base.MAX_ROW_BYTES:,} bytes", str(file)[-200:])
            return stream.read()
    except PermissionError:
        raise BadRow("an image's file may not be read", str(file)[-200:]) from None


def key_of(data: bytes) -> int:
    return (xxhash.xxh3_64_intdigest(data) >> 2 << 1) or 2


def size_of(data: bytes) -> tuple[int, int]:
    """The width and height that `decode` will give, from the header."""
    import PIL.Image

    with _reading():
        image = _open(data)
        # To look for EXIF data behind a PNG's pixels, Pillow decodes them.
        exif = image.getexif() if b"eXIf" in data else PIL.Image.Image.getexif(image)
        turned = exif.get(_ORIENTATION) in (5, 6, 7, 8) and image.format != "TIFF"  # a TIFF's size allows for it
        return image.size[::-1] if turned else image.size


def decode(data: bytes) -> Any:
    """Upright and in RGB."""
    from transformers.image_utils import load_image

    with _reading():
        return load_image(_open(data))


def _open(data: bytes) -> Any:
    import PIL.Image

    PIL.Image.init()
    warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
    too_large = f"an image is over Pillow's limit of {PIL.Image.MAX_IMAGE_PIXELS or 0:,} pixels"
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in PIL.Image.OPEN])
    except PIL.Image.DecompressionBombError:
        raise BadRow(too_large) from None
    except PIL.UnidentifiedImageError:
        raise BadRow("an image cannot be decoded", f"it is none of {', '.join(_FORMATS)}") from None
    if PIL.Image.MAX_IMAGE_PIXELS and image.width * image.height > PIL.Image.MAX_IMAGE_PIXELS:
        raise BadRow(too_large, f"it is {image.width:,} × {image.height:,}")
    return image


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRow("an image cannot be decoded", brief(error)) from None
