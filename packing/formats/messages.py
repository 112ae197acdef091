"""Rows that hold a list of turns, and what all chat formats share."""

import re
from abc import abstractmethod
from typing import Any

import pyarrow as pa

from packing.core.tokens import Documents, Problem
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat import Rendered, RowEncoder
from packing.formats.conversation import Chat, add_tools, add_turns, as_object, as_text
from packing.formats.modifiers import OF_CHATS, is_filled, refused
from packing.formats.placeholders import REFERENCES, place_images
from packing.formats.turn_segments import in_segments, segments_of
from packing.sources.base import BadRow, Record, is_list, is_text

SYSTEM_COLUMN = "a `system` column beside another system message"
_OWN_KEYS = {"role", "content", "tool_calls", "thinking", "reasoning_content"}


class ChatFormat(RowFormat):
    """A format whose rows are conversations."""

    optional: tuple[str, ...] = ("system", "tools", "functions", "chat_template_kwargs")
    modifiers: tuple[str, ...] = (*OF_CHATS, "history")
    has_prompts = True

    @abstractmethod
    def turns(self, row: Record) -> Chat:
        """The row's own messages. Its system prompt and tools are added afterwards."""

    def chat(self, row: Record) -> Chat:
        chat = self.turns(row)
        if not chat.messages:
            raise BadRow("the chat has no messages")
        if "history" in self.modifiers and is_filled(row.get("history")):
            raise refused("'history'", "lies beside a list of messages")
        if row.get("system"):
            if chat.messages[0]["role"] != "system":
                chat.prepend({"role": "system", "content": as_text(row["system"], "system")})
            elif row["system"] != chat.messages[0]["content"]:
                chat.omitted = (SYSTEM_COLUMN,)
        if REFERENCES in row:
            place_images(chat, row)
        if tools := row.get("tools") or row.get("functions"):
            add_tools(chat, tools)
        if row.get("chat_template_kwargs"):
            chat.variables = as_object(row["chat_template_kwargs"], "'chat_template_kwargs'")
        return chat

    def ignored_keys(self, rows: RowBatch, encoder: RowEncoder) -> set[str]:
        """A message's other keys go to the template, which may have no use for them."""
        chats = [chat for row in rows.map(self.chats) if not isinstance(row, Problem) for chat in row]
        keys = {key for chat in chats if isinstance(chat, Chat) for message in chat.messages for key in message}
        words = {word for each in encoder.templates.values() for word in re.findall(r"\w+", each.source)}
        return keys - _OWN_KEYS - words

    def without_template(self, row: Record) -> Rendered | None:
        """For a row that is no conversation after all."""
        return None

    def chats(self, row: Record) -> list[Chat | Rendered]:
        return [self.without_template(row) or self.chat(row)]

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def segments(row: Record) -> list[Rendered]:
            return [plain] if (plain := self.without_template(row)) else segments_of(encoder, self.chat(row))

        return in_segments(encoder, rows.map(segments), rows.images)

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        return None if part not in self.required or is_text(kind) or is_list(kind) else "text or a list"

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: Any) -> list[str]:
        def texts(row: Record) -> list[str]:
            return [e.text if isinstance(e, Rendered) else encoder.check(e, reference) for e in self.chats(row)]

        return [text for each in rows.map(texts) if not isinstance(each, Problem) for text in each]


class Messages(ChatFormat):
    """A list of turns in one column. OpenAI's, ShareGPT's and XTuner's formats differ only in that column's name."""

    def __init__(self, name: str, part: str) -> None:
        self.name, self.required = name, (part,)

    def turns(self, row: Record) -> Chat:
        return add_turns(Chat(), row[self.required[0]], self.required[0])
