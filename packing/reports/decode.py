"""Describing packed segments for a report: where each comes from, and its tokens as text with the targets marked."""

import base64
import io
import re
from itertools import groupby
from typing import Any

import numpy as np

from packing.core.columns import IMAGE_KEYS, REJECTED
from packing.core.image_spans import Image, spans_of
from packing.core.tokens import IGNORE, Packs
from packing.sources import image_files
from packing.stream.spec import StreamSpec

_IMAGE_PLACEHOLDERS = re.compile(r"(?P<token><[^<>\s]*image[^<>\s]*>)(?P=token){3,}")
_THUMBNAIL_SIZE = (160, 160)
_MOST_THUMBNAILS = 4  # for one segment


def describe_segments(
    spec: StreamSpec, tokenizer: Any, packs: Packs, most_tokens: int | None = 400, thumbnails: bool = False
) -> list[dict[str, Any]]:
    """Describe each segment as JSON values. `most_tokens` is as in `decode_runs`, and None leaves the text out."""
    offsets = packs.offsets.tolist()
    pack_numbers = np.repeat(np.arange(len(packs)), np.diff(packs.bounds)).tolist()
    target_counts = packs.segment_targets.tolist()
    image_keys = packs.column(IMAGE_KEYS)
    sides = _preference_sides(packs)

    segments = []
    for index, origin in enumerate(packs.origins.tolist()):
        start, stop = offsets[index : index + 2]
        segment = {"pack": pack_numbers[index], **spec.name_origin(*origin)}
        if index in sides:
            segment["side"] = sides[index]
        segment["tokens"] = stop - start
        segment["target_tokens"] = target_counts[index]
        if images := [packs.images[key] for key in spans_of(image_keys[start:stop]).keys]:
            segment["images"] = len(images)
            segment["image_tokens"] = sum(image.tokens for image in images)
            if thumbnails:
                segment["thumbnails"] = [_make_thumbnail(image) for image in images[:_MOST_THUMBNAILS]]
        if most_tokens:
            segment["text"] = decode_runs(tokenizer, packs.ids[start:stop], packs.labels[start:stop], most_tokens)
        segments.append(segment)
    return segments


def _preference_sides(packs: Packs) -> dict[int, str]:
    """Name the segments of preference pairs, by index. A pair is its chosen segment and then its rejected one."""
    first_tokens = packs.offsets[:-1]
    rejected = np.flatnonzero(packs.column_at(REJECTED, first_tokens)).tolist()
    return {index - 1: "chosen" for index in rejected} | dict.fromkeys(rejected, "rejected")


def decode_runs(tokenizer: Any, ids: np.ndarray, labels: np.ndarray, most_tokens: int) -> list[dict[str, Any]]:
    """Decode tokens as runs of text that are, or are not, targets. A run of over `most_tokens` loses its middle."""
    runs = []
    labelled_ids = zip(ids.tolist(), labels.tolist(), strict=True)
    for is_target, pairs in groupby(labelled_ids, lambda pair: pair[1] != IGNORE):
        run = [token for token, _ in pairs]
        if len(run) <= most_tokens:
            text = _decode(tokenizer, run)
        else:
            head = _decode(tokenizer, run[: most_tokens // 2])
            tail = _decode(tokenizer, run[-most_tokens // 2 :])
            text = f"{head} [… {len(run) - most_tokens:,} tokens …] {tail}"
        runs.append({"target": is_target, "text": text})
    return runs


def _decode(tokenizer: Any, ids: list[int]) -> str:
    """Decode ids exactly, except that an image's many placeholders become one and a count."""
    text = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
    return _IMAGE_PLACEHOLDERS.sub(lambda run: f"{run['token']} × {len(run[0]) // len(run['token'])} ", text)


def _make_thumbnail(image: Image) -> str:
    """Make a `data:` URI. The image must still have its file, as it does in a stream with `pixels=False`."""
    picture = image_files.decode(image.file)
    picture.thumbnail(_THUMBNAIL_SIZE)
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
