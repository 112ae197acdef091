"""Images in a row: which it has, where each stands in its chat, and the tokens that replace it.

Inside a message's text an image is one character, a mark. Marks are halves of surrogate pairs, which no row can hold.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from packing.core.image_spans import IMAGE_KEYS, Image, keys_of
from packing.core.tokens import IGNORE, Documents, Problem
from packing.formats.conversation import Chat, as_list
from packing.formats.modifiers import IMAGES, is_filled, only_shares_name
from packing.formats.template import FIRST_MARK, MARKS
from packing.sources.base import BadRow, Record
from packing.sources.image_files import Reference

REFERENCES = "_references"  # in a row, once it is `with_marks`
Measured = Mapping[Reference, Image | Problem]
_NEXT = chr(FIRST_MARK - 1)  # the column's next image, whichever that is
_MOST = 2000
_PARTS = ("image", "image_url", "input_image")
_PAYLOADS = ("image", "image_url", "url", "path", "bytes", "base64")
_LISTS = ("messages", "conversations", "conversation")
_CHATS = (*_LISTS, "prompt", "completion", "chosen", "rejected", "rejected_response", "history")
MISMATCH = "the row's image marks do not match its images"


def with_marks(row: Record) -> Record:
    """Each part that is an image becomes a text, its mark. A column of images wins over what the parts name."""
    listed = [
        _reference(each)
        for part in IMAGES
        if not only_shares_name(part, row.get(part)) and is_filled(row.get(part))
        for each in _entries(row[part])
    ]
    references = list(listed)

    def mark(part: Record) -> str:
        given = next((part[key] for key in _PAYLOADS if is_filled(part.get(key))), None)
        if listed or given is None:
            return _mark(part["index"]) if type(part.get("index")) is int else _NEXT
        if (reference := _reference(given)) not in references:
            references.append(reference)
        return _mark(references.index(reference))

    def marked(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") in _PARTS:
            return {"type": "text", "text": mark(value)}
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            return value | {"content": marked(value["content"])}
        return list(map(marked, value)) if isinstance(value, list) else value

    chats = {part: as_list(each, part) if part in _LISTS else each for part, each in row.items() if part in _CHATS}
    return row | {part: marked(each) for part, each in chats.items()} | {REFERENCES: (references, bool(listed))}


def _mark(number: int) -> str:
    if not 0 <= number < _MOST:
        raise BadRow(f"the row has over {_MOST:,} images, or a part with such an `index`")
    return chr(FIRST_MARK + number)


def _entries(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "['", "[{")):  # a table's cell
        return as_list(value.replace("'", '"') if value.startswith("['") else value, "images")
    return value if isinstance(value, list) else [value]


def _reference(value: Any) -> Reference:
    if isinstance(value, dict) and value.get("bytes"):  # as `datasets` stores one
        value = value["bytes"].encode() if isinstance(value["bytes"], str) else value["bytes"]
    elif isinstance(value, dict):
        value = value.get("path") or value.get("url")
    if not isinstance(value, str | bytes) or not value:
        raise BadRow("an image is neither a path nor a file's bytes", type(value).__name__)
    return value


def place_images(chat: Chat, row: Record) -> None:
    """If the chat has no mark at all, the images go before its first question."""
    references, listed = row[REFERENCES]
    numbers = count()
    texts = [re.sub(f"<image>|{_NEXT}", lambda _: _mark(next(numbers)), each["content"]) for each in chat.messages]
    marks, roles = MARKS.findall("".join(texts)), [each["role"] for each in chat.messages]
    if listed and not marks and "user" in roles:
        marks = list(map(_mark, range(len(references))))
        texts[roles.index("user")] = "".join(marks) + texts[roles.index("user")]
    known = list(map(_mark, range(len(references))))
    if (sorted(marks) != known) if listed else (next(numbers) or not set(marks) <= set(known)):
        raise BadRow(MISMATCH, f"{len(marks)} marks and {len(references)} images")
    chat.messages = [each | {"content": text} for each, text in zip(chat.messages, texts, strict=True)]
    chat.images = references


def looked_up(references: Sequence[Reference], measured: Measured) -> list[Image]:
    for image in map(measured.__getitem__, references):
        if isinstance(image, Problem):
            raise BadRow(image.reason, image.detail)
    return [measured[each] for each in references]  # type: ignore[misc]


def with_image_keys(documents: Documents, images: list[list[Image]], token: int, frame: Sequence[int]) -> Documents:
    """`images` are those of each document. Neither a placeholder nor the tokens of its `frame` are targets."""
    places = np.flatnonzero(documents.ids == token)
    edges, column = np.searchsorted(places, documents.offsets), np.zeros(len(documents.ids), np.int64)
    problems = {}
    for row, own in enumerate(images):
        if len(keys := keys_of(own)) == edges[row + 1] - edges[row]:
            column[places[edges[row] : edges[row + 1]]] = keys
        elif row not in documents.problems:
            detail = f"{edges[row + 1] - edges[row]:,} placeholder tokens, where the processor makes {len(keys):,}"
            problems[row] = Problem(MISMATCH, detail)
    if column.any():
        labels = np.where(np.isin(documents.ids, [token, *frame]), IGNORE, documents.labels).astype(np.int32)
        documents = replace(documents, token_columns=documents.token_columns | {"labels": labels, IMAGE_KEYS: column})
    return documents.without(problems) if problems else documents
