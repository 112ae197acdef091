"""A record as its prompt and what follows it, read with no tokenizer. Rows are grouped, and held out, by the prompt.

Runs store places in the order that these bytes decide, so a change to them is a change of the stream.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from packing.formats.chat.conversation import Chat
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.template import FIRST_IMAGE_MARK, IMAGE_MARKS, Message

_IMAGE_HASH_COPIES = 64  # of 32 characters, so that an image weighs about as much as 500 tokens of text


class Prompted(NamedTuple):
    """Equal tokens have equal bytes here, and their number is about in proportion to the tokens'."""

    prompt: bytes  # all before the first target. Empty if the record has no prompt to be grouped by.
    answers: list[bytes]  # what follows the prompt in each of its segments


NO_PROMPT = Prompted(b"", [])


def split_chats(chats: Sequence[Chat | Rendered], last_turn: bool) -> Prompted:
    """Divide a record's chats at the first one's first target. With `last_turn`, only a last answer is a target."""
    splits = [_split_text(chat) if isinstance(chat, Rendered) else _split_chat(chat, last_turn) for chat in chats]
    prompt, _ = splits[0]
    return Prompted(prompt, [(start + rest).removeprefix(prompt) for start, rest in splits])


def _split_text(rendered: Rendered) -> tuple[bytes, bytes]:
    start = rendered.turns[0][0] if rendered.turns else 0
    prompt = rendered.text[:start].rstrip()
    return _encode(prompt), _encode(rendered.text[len(prompt) :])


def _split_chat(chat: Chat, last_turn: bool) -> tuple[bytes, bytes]:
    answers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
    wanted = answers[-1:] if last_turn else answers
    wanted += [number for number, is_asked_for in enumerate(chat.asked_for) if is_asked_for]
    first_target = min((number for number in wanted if number >= chat.context and chat.weights[number]), default=0)

    def stand_in_for_image(mark: re.Match[str]) -> str:
        reference = chat.images[ord(mark[0]) - FIRST_IMAGE_MARK]
        named = reference if isinstance(reference, bytes) else _encode(reference)
        return xxhash.xxh3_128_hexdigest(named) * _IMAGE_HASH_COPIES

    texts = [_text_of(message) for message in chat.messages]
    if chat.images:
        texts = [IMAGE_MARKS.sub(stand_in_for_image, text) for text in texts]
    if chat.tools:
        texts[0] = json.dumps(chat.tools, sort_keys=True, default=str) + texts[0]
    if all(message["role"] in ("system", "developer") for message in chat.messages[:first_target]):
        first_target = 0  # a system prompt alone makes no group
    return _encode("".join(texts[:first_target])), _encode("".join(texts[first_target:]))


def _text_of(message: Message) -> str:
    text = f"{message['role']}\n{message.get('thinking', '')}{message['content'].strip()}\n"
    if "tool_calls" in message:  # without their ids, which often differ between copies of a call
        text += json.dumps([call["function"] for call in message["tool_calls"]], sort_keys=True, default=str)
    return text


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
