"""Image files: finding the one that a row names, reading its size, and decoding it."""

import base64
import io
import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from packing.core.errors import brief
from packing.sources import base
from packing.sources.records import BadRow
from packing.storage.location import Location

if TYPE_CHECKING:  # Pillow is an optional dependency
    import PIL.Image

Reference = bytes | str  # what a row holds for an image: the file's bytes, or its path or URI

# Pillow knows more formats, and for some of those it runs another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
# A file's bytes in base64, with nothing to say so. It is known by how a JPEG, PNG, GIF, WebP, BMP or TIFF begins.
_BARE_BASE64 = re.compile(rb"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[A-Za-z0-9+/\s]{32,}={0,2}\s*")
# A processor that scales the shorter side up needs memory in proportion to this ratio, however small the file is.
_MAX_ASPECT_RATIO = 500
_NEARLY_WHITE = 224
_EXIF_ORIENTATION = 0x0112
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class ImageFolders:
    """Where the image paths in one data file may lead. Data must not be able to read any file of the machine."""

    beside: Location  # the data file's own folder
    source: Location  # the source's folder
    root: Location | None  # the source's `image_root`

    def find(self, reference: Reference) -> bytes | Location:
        """Return the image's bytes if the row holds them, or else its file, which may not exist."""
        if _BARE_BASE64.fullmatch(reference if isinstance(reference, bytes) else reference.encode()):
            with _failures_as_bad_row():
                return base64.b64decode(reference)
        if isinstance(reference, bytes):
            return reference
        if reference.startswith("data:"):
            _, _, encoded = reference.partition(",")
            with _failures_as_bad_row():
                return base64.b64decode(encoded)
        if reference.lower().startswith(("http:", "https:", "ftp:")):
            raise BadRow("an image is a web address, and those are never fetched", reference)
        if "\0" in reference:
            raise BadRow("an image is neither a path nor a file's bytes")

        candidates = [_resolve(file) for file in self._candidates(reference.removeprefix("file://"))]
        allowed = [file for file in candidates if self._allows(file)]
        if not allowed:
            raise BadRow("an image's path leads out of the source's folder and its `image_root`", reference)
        for file in allowed[:-1]:
            if _is_file(file):
                return file
        return allowed[-1]  # `read` reports it if it is missing, so looking now would only cost a request

    @property
    def _allowed_folders(self) -> list[Location]:
        return [self.root, self.source] if self.root else [self.source]

    def _candidates(self, path: str) -> list[Location]:
        """Return the files that a path or URI may mean, the likeliest first."""
        if "://" in path:
            # A row does not choose the client's options, such as the endpoint. They are the allowed folder's.
            given = Location.of(path)
            return [replace(given, query=folder.query) for folder in self._allowed_folders if folder.root == given.root]
        folders = [self.root, self.beside] if self.root else [self.beside]
        return [folder / path.replace("\\", "/") for folder in folders]

    def _allows(self, file: Location) -> bool:
        return any(_is_inside(file, _resolve(folder)) for folder in self._allowed_folders)


def read(file: bytes | Location) -> bytes:
    """Return the bytes of an image that `ImageFolders.find` has found."""
    if isinstance(file, bytes):
        return file
    shown_name = str(file)[-200:]  # a problem's detail is cut to this length, and the end says the most
    if not _is_file(file):
        raise BadRow("an image's file is missing", shown_name)
    try:
        with file.open() as stream:
            if stream.size() > base.MAX_ROW_BYTES:
                raise BadRow(f"an image's file is over the limit of {base.MAX_ROW_BYTES:,} bytes", shown_name)
            return stream.read()
    except PermissionError:
        raise BadRow("an image's file may not be read", shown_name) from None


def key_of(data: bytes) -> int:
    """Hash an image's bytes to a positive, even int64. Its tokens' column uses 0 for no image, and the lowest bit."""
    key = (xxhash.xxh3_64_intdigest(data) >> 2) << 1
    return key or 2


def size_of(data: bytes) -> tuple[int, int]:
    """Return the width and height that `decode` will give, from the header alone."""
    import PIL.Image

    with _failures_as_bad_row():
        image = _open(data)
        # A PNG's own `getexif` decodes all the pixels, to look for EXIF data behind them. Do that only if it has some.
        exif = image.getexif() if b"eXIf" in data else PIL.Image.Image.getexif(image)
        width, height = image.size
        is_sideways = exif.get(_EXIF_ORIENTATION) in _SIDEWAYS_ORIENTATIONS
        if is_sideways and image.format != "TIFF":  # Pillow has already turned a TIFF's size
            return height, width
        return width, height


def decode(data: bytes) -> "PIL.Image.Image":
    """Decode an image as a viewer shows it: upright, on a background, and in 8-bit RGB."""
    import PIL.ImageOps

    with _failures_as_bad_row():
        image = _in_eight_bits(PIL.ImageOps.exif_transpose(_open(data)))
        return _on_background(image) if image.has_transparency_data else image.convert("RGB")


def _in_eight_bits(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Scale a grey image of 16 bits or of floats to 0..255. Pillow would clip it, to nearly all white or all black."""
    import PIL.Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    highest = float(values.max())
    white = 255.0
    if highest > 255:
        white = max(highest, 65535.0)
    elif image.mode == "F" and highest <= 1:
        white = 1.0
    grey = PIL.Image.fromarray(np.rint(values.clip(0) * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(PIL.Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _on_background(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Put an image with transparency on white, or on black if it is drawn in white and would vanish."""
    import PIL.Image

    layer = image.convert("RGBA")
    pixels = np.asarray(layer)  # [height, width, 4]
    ink = pixels[pixels[..., 3] > 0, :3]
    is_drawn_in_white = ink.size > 0 and ink.min() >= _NEARLY_WHITE
    background = PIL.Image.new("RGBA", layer.size, "black" if is_drawn_in_white else "white")
    return PIL.Image.alpha_composite(background, layer).convert("RGB")


def _resolve(location: Location) -> Location:
    """Remove each "..", and on a disk follow symbolic links."""
    if location.is_local:
        return replace(location, key=os.path.realpath(location.key))
    return replace(location, key=posixpath.normpath(location.key))


def _is_inside(file: Location, folder: Location) -> bool:
    return file.root == folder.root and file.key.startswith(folder.key.rstrip("/") + "/")


def _is_file(location: Location) -> bool:
    if location.is_local:
        return os.path.isfile(location.key)  # unlike pyarrow, it does not raise on a name that is too long
    return location.is_file()


def _open(data: bytes) -> "PIL.Image.Image":
    """Read an image's header, and refuse an unknown format, too many pixels or too thin a shape."""
    import PIL.Image

    PIL.Image.init()
    formats = [name for name in _FORMATS if name in PIL.Image.OPEN]  # those that this build of Pillow has
    # Pillow only warns at its limit, and raises at twice that. Here the limit itself makes a bad row.
    warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
    max_pixels = PIL.Image.MAX_IMAGE_PIXELS or 0
    too_large = f"an image is over Pillow's limit of {max_pixels:,} pixels"
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=formats)
    except PIL.Image.DecompressionBombError:
        raise BadRow(too_large) from None
    except PIL.UnidentifiedImageError:
        raise BadRow("an image cannot be decoded", f"it is none of {', '.join(_FORMATS)}") from None
    if max_pixels and image.width * image.height > max_pixels:
        raise BadRow(too_large, f"it is {image.width:,} × {image.height:,}")
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        too_thin = f"an image is over the limit of {_MAX_ASPECT_RATIO} to 1 for the ratio of its sides"
        raise BadRow(too_thin, f"it is {image.width:,} × {image.height:,}")
    return image


@contextmanager
def _failures_as_bad_row() -> Iterator[None]:
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRow("an image cannot be decoded", brief(error)) from None
