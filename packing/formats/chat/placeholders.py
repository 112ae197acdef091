"""Images in a row: which it has, where each stands in its chat, and the placeholder tokens that replace it.

Inside a message's text an image is one character, its mark. Marks are halves of surrogate pairs, which no row can hold.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from packing.core.columns import IMAGE_KEYS, LABELS
from packing.core.documents import Documents
from packing.core.image_spans import Image, keys_of
from packing.core.problems import Problem
from packing.core.tokens import IGNORE
from packing.formats.chat.cells import as_list, parse_json_or_python
from packing.formats.chat.conversation import Chat
from packing.formats.chat.template import FIRST_IMAGE_MARK, IMAGE_MARKS
from packing.formats.modifiers import IMAGES, REJECTED_IMAGES, is_filled, only_shares_name
from packing.sources.image_files import Reference
from packing.sources.records import BadRow, Record

Measured = Mapping[Reference, Image | Problem]  # by the path or the bytes that a row gives for the image

REFERENCES = "_references"  # the key under which `mark_images` puts a row's `RowImages`
MISMATCH = "the row's image marks do not match its images"

_NEXT_IMAGE = chr(FIRST_IMAGE_MARK - 1)  # stands for the next image of the row's column, whichever that is
_WRITTEN_MARK = "<image>"
# The roles in whose messages those letters are not a mark, in the order in which these readings are tried.
_ROLES_WITHOUT_MARKS = (("assistant",), (), ("assistant", "tool"))
_NO_IMAGES = (
    "name their column, as in `columns: {image: image_path}`; if it is only text, set `ignore_columns: [image]`"
)
_MAX_IMAGES = 2000  # in one row. There are only so many marks.
_IMAGE_TYPES = ("image", "image_url", "input_image")  # of a part of a message's content
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64", "source")  # where such a part may name its image
_TURN_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "history")
_MAY_HOLD_TURNS = (*_TURN_LISTS, *_PROMPTS, "completion", "chosen", "rejected", "rejected_response")


class RowImages(NamedTuple):
    references: list[Reference]  # the mark number i stands for `references[i]`
    from_column: bool  # the row lists them in a column. Otherwise its messages name them.
    rejected: Sequence[Reference] = ()  # what the marks stand for on a pair's rejected side, if that has its own

    @property
    def of_both_sides(self) -> list[Reference]:
        return [*self.references, *self.rejected]


def mark_images(row: Record) -> Record:
    """Turn each part of a message that is an image into a text, its mark, and add the row's `RowImages`.

    If the row has a column of images, that wins over whatever the parts name.
    """
    references = [reference for part in IMAGES if part != REJECTED_IMAGES for reference in _listed_in(row, part)]
    from_column = bool(references)

    def mark_for(image_part: Record) -> str:
        key = next((key for key in _IMAGE_KEYS if is_filled(image_part.get(key))), None)
        if from_column or key is None:
            return _mark(image_part["index"]) if type(image_part.get("index")) is int else _NEXT_IMAGE
        reference = _as_reference({key: image_part[key]} if key == "base64" else image_part[key])
        if reference not in references:
            references.append(reference)
        return _mark(references.index(reference))

    def with_marks(value: Any) -> Any:
        if isinstance(value, list):
            return [with_marks(item) for item in value]
        if isinstance(value, dict) and value.get("type") in _IMAGE_TYPES:
            return {"type": "text", "text": mark_for(value)}
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            return value | {"content": with_marks(value["content"])}
        return value

    marked = dict(row)
    for part, value in row.items():
        if part in _MAY_HOLD_TURNS:
            marked[part] = with_marks(as_list(value, part) if part in _TURN_LISTS else value)
    marked[REFERENCES] = RowImages(references, from_column, rejected=_listed_in(row, REJECTED_IMAGES))
    return marked


def _mark(number: int) -> str:
    if not 0 <= number < _MAX_IMAGES:
        raise BadRow(f"the row has over {_MAX_IMAGES:,} images, or a part with such an `index`")
    return chr(FIRST_IMAGE_MARK + number)


def _listed_in(row: Record, part: str) -> list[Reference]:
    """List the images in a column's cell. In a CSV file, a list or a dict is written as JSON or as Python source."""
    cell = row.get(part)
    if only_shares_name(part, cell) or not is_filled(cell):
        return []
    if isinstance(cell, str) and cell.startswith(("['", '["', "[{", "{'", '{"')):
        cell = parse_json_or_python(cell, f"'{part}'")
    return [_as_reference(entry) for entry in (cell if isinstance(cell, list) else [cell])]


def _as_reference(image: Any) -> Reference:
    if isinstance(image, dict):
        encoded = image.get("base64") or image.get("data")  # the second is Anthropic's key
        if image.get("bytes"):  # as the `datasets` library stores one
            image = image["bytes"].encode() if isinstance(image["bytes"], str) else image["bytes"]
        elif isinstance(encoded, str):
            image = encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        else:
            image = image.get("path") or image.get("url")
    if not isinstance(image, str | bytes) or not image:
        raise BadRow("an image is neither a path nor a file's bytes", type(image).__name__)
    return image


def place_images(chat: Chat, images: RowImages) -> None:
    """Give each `<image>` and each unnumbered image in the chat its mark, and check that marks and images agree.

    In an answer, `<image>` is only text unless an image is left for it.
    """
    first_mismatch = None
    for roles in _ROLES_WITHOUT_MARKS:
        try:
            texts = _texts_with_marks(chat, images, roles)
        except BadRow as mismatch:
            first_mismatch = first_mismatch or mismatch
            continue
        chat.messages = [message | {"content": text} for message, text in zip(chat.messages, texts, strict=True)]
        chat.images = images.references
        return
    assert first_mismatch
    raise first_mismatch


def _texts_with_marks(chat: Chat, images: RowImages, roles_without_marks: tuple[str, ...]) -> list[str]:
    """Give the messages' texts with numbered marks. If there is none, the images go before the first question."""
    numbers = count()
    texts = []
    for message in chat.messages:
        text = message["content"]
        if message["role"] not in roles_without_marks:
            text = text.replace(_WRITTEN_MARK, _NEXT_IMAGE)
        texts.append(re.sub(_NEXT_IMAGE, lambda _: _mark(next(numbers)), text))
    had_unnumbered = next(numbers) > 0
    marks = IMAGE_MARKS.findall("".join(texts))
    known_marks = [_mark(number) for number in range(len(images.references))]

    roles = [message["role"] for message in chat.messages]
    if images.from_column and not marks and "user" in roles:
        marks = known_marks
        question = roles.index("user")
        texts[question] = "".join(marks) + texts[question]

    if images.from_column:
        agree = sorted(marks) == known_marks
    else:  # messages may name an image twice
        agree = not had_unnumbered and set(marks) <= set(known_marks)
    if not agree:
        remedy = "" if images.references else f": {_NO_IMAGES}"
        raise BadRow(MISMATCH, f"{len(marks)} marks and {len(images.references)} images{remedy}")
    return texts


def refuse_mark_in_text(prompt: str) -> None:
    """Refuse a prompt that takes no template, and so no image, if it has the mark of one."""
    if _WRITTEN_MARK in prompt:
        raise BadRow(MISMATCH, f"the prompt has {_WRITTEN_MARK}, and images need `as_chat`: {_NO_IMAGES}")


def look_up_images(references: Sequence[Reference], measured: Measured) -> list[Image]:
    """Give the measured images, or raise `BadRow` for the first that could not be measured."""
    images = []
    for reference in references:
        image = measured[reference]
        if isinstance(image, Problem):
            raise BadRow(image.reason, image.detail)
        images.append(image)
    return images


def add_image_keys(
    documents: Documents, images_by_row: list[list[Image]], placeholder: int, frame: Sequence[int]
) -> Documents:
    """Add the column `IMAGE_KEYS`. A row is bad if it has more or fewer placeholders than its images take.

    Neither placeholders nor the ids in `frame`, which the processor writes around them, are targets.
    """
    places = np.flatnonzero(documents.ids == placeholder)
    row_edges = np.searchsorted(places, documents.row_offsets)
    image_keys = np.zeros(len(documents.ids), IMAGE_KEYS.dtype)
    problems = {}
    for row, images in enumerate(images_by_row):
        row_places = places[row_edges[row] : row_edges[row + 1]]
        keys = keys_of(images)
        if len(keys) == len(row_places):
            image_keys[row_places] = keys
        elif row not in documents.problems:
            detail = f"{len(row_places):,} placeholder tokens, where the processor makes {len(keys):,}"
            problems[row] = Problem(MISMATCH, detail)
    if image_keys.any():
        labels = np.where(np.isin(documents.ids, [placeholder, *frame]), IGNORE, documents.labels).astype(np.int32)
        documents = documents.with_columns({LABELS: labels, IMAGE_KEYS: image_keys})
    return documents.mark_bad(problems)
