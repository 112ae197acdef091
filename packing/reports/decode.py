"""Tokens as text, with their targets marked."""

import base64
import io
import re
from itertools import groupby
from typing import Any

import numpy as np

from packing.core.image_spans import IMAGE_KEYS, Image, spans_of
from packing.core.tokens import IGNORE, REJECTED, Packs
from packing.sources import image_files as files
from packing.stream.spec import StreamSpec

_REPEATED = re.compile(r"(<[^<>\s]*image[^<>\s]*>)\1{3,}")  # an image's placeholders
_THUMBNAIL, _MOST_THUMBNAILS = (160, 160), 4  # for a document


def decode(tokenizer: Any, ids: np.ndarray, labels: np.ndarray, most: int = 400) -> list[dict[str, Any]]:
    """Runs of text that are, or are not, targets. A run of over `most` tokens loses its middle."""

    def text(some: list[int]) -> str:
        spelt = str(tokenizer.decode(some, clean_up_tokenization_spaces=False))
        return _REPEATED.sub(lambda match: f"{match[1]} × {len(match[0]) // len(match[1])} ", spelt)

    runs = []
    for target, pairs in groupby(zip(ids.tolist(), labels.tolist(), strict=True), lambda pair: pair[1] != IGNORE):
        run = [token for token, _ in pairs]
        shown = (
            text(run)
            if len(run) <= most
            else f"{text(run[: most // 2])} [… {len(run) - most:,} tokens …] {text(run[-most // 2 :])}"
        )
        runs.append({"target": target, "text": shown})
    return runs


def _thumbnail(image: Image) -> str:
    picture, file = files.decode(image.file), io.BytesIO()
    picture.thumbnail(_THUMBNAIL)
    picture.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def describe_segments(
    spec: StreamSpec, tokenizer: Any, packs: Packs, most: int | None = 400, thumbnails: bool = False
) -> list[dict[str, Any]]:
    """`most`: None leaves the text out."""

    def images(start: int, stop: int) -> dict[str, Any]:
        own = [packs.images[key] for key in spans_of(keys[start:stop]).keys]
        shown = {"thumbnails": list(map(_thumbnail, own[:_MOST_THUMBNAILS]))} if thumbnails else {}
        return {"images": len(own), "image_tokens": sum(each.tokens for each in own), **shown} if own else {}

    keys = packs.column(IMAGE_KEYS, np.int64)
    edges, numbers = packs.offsets.tolist(), np.repeat(np.arange(len(packs)), np.diff(packs.bounds)).tolist()
    rejected = np.append(packs.column(REJECTED, bool), False)
    return [
        {
            "pack": pack,
            **spec.name_origin(*origin),
            **({"side": "rejected" if rejected[a] else "chosen"} if rejected[a] or rejected[b] else {}),
            "tokens": b - a,
            "target_tokens": targets,
            **images(a, b),
            **({"text": decode(tokenizer, packs.ids[a:b], packs.labels[a:b], most)} if most else {}),
        }
        for pack, origin, targets, a, b in zip(
            numbers, packs.origins.tolist(), packs.segment_targets.tolist(), edges, edges[1:], strict=False
        )
    ]
