"""Cells of the caller's own rows that JSON has no type for, in the forms that the row formats read."""

import base64
import datetime
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def as_json_cell(value: Any) -> Any:
    """Convert one value, as the `default` of `json.dumps`. An image becomes a `data:` URI."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # of NumPy or torch
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if type(value).__module__.startswith("PIL."):
        file = io.BytesIO()
        value.save(file, "TIFF" if value.mode == "CMYK" else "PNG", exif=value.getexif(), compress_level=1)
        return _data_uri(file.getvalue())
    if not isinstance(value, bytes):
        raise TypeError(f"a value of type {type(value).__name__} cannot be stored")
    if _is_image(value):
        return _data_uri(value)
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"its bytes are no image, and are not UTF-8 at byte {error.start}") from None


def _is_image(data: bytes) -> bool:
    with suppress(ImportError, OSError):
        from PIL import Image

        Image.open(io.BytesIO(data))  # it reads only the header
        return True
    return False


def _data_uri(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"
