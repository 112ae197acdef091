"""What all chat formats share, and the format whose rows hold a list of turns."""

import re
from abc import abstractmethod
from typing import TYPE_CHECKING

import pyarrow as pa

from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat.cells import as_object, as_text
from packing.formats.chat.conversation import Chat, add_tools, add_turns
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import REFERENCES, place_images
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_segments import segments_of, tokenize_segments
from packing.formats.modifiers import OF_CHATS, is_filled, unsupported_column
from packing.sources.column_types import is_list, is_text
from packing.sources.records import BadRow, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SYSTEM_COLUMN = "a `system` column beside another system message"  # among what a row's tokens may omit
_STANDARD_KEYS = {"role", "content", "tool_calls", "thinking", "reasoning_content"}  # of a message


class ChatFormat(RowFormat):
    """A format whose rows are conversations. A subclass implements `turns`."""

    optional: tuple[str, ...] = ("system", "tools", "functions", "chat_template_kwargs")
    modifiers: tuple[str, ...] = (*OF_CHATS, "history")
    has_prompts = True
    keeps_rows_together = True  # the segments of a chat begin alike, and can share that prefix

    @abstractmethod
    def turns(self, row: Record) -> Chat:
        """Read the row's own messages. `chat` adds its system prompt, images and tools."""

    def without_template(self, row: Record) -> Rendered | None:
        """Give the text of a row that is no conversation after all, and None for any other."""
        return None

    def chat(self, row: Record) -> Chat:
        """Read the whole conversation of a row."""
        return self.complete_chat(self.turns(row), row)

    def complete_chat(self, chat: Chat, row: Record) -> Chat:
        """Add to the messages what the row holds beside them: a system prompt, images, tools and template variables."""
        if not chat.messages:
            raise BadRow("the chat has no messages")
        if "history" in self.modifiers and is_filled(row.get("history")):  # a format that reads it has it as optional
            raise unsupported_column("'history'", "lies beside a list of messages")
        if row.get("system"):
            if chat.messages[0]["role"] != "system":
                chat.prepend({"role": "system", "content": as_text(row["system"], "system")})
            elif row["system"] != chat.messages[0]["content"]:
                chat.omitted = (SYSTEM_COLUMN,)
        if REFERENCES in row:
            place_images(chat, row[REFERENCES])
        if tools := row.get("tools") or row.get("functions"):
            add_tools(chat, tools)
        if row.get("chat_template_kwargs"):
            chat.variables = as_object(row["chat_template_kwargs"], "'chat_template_kwargs'")
        return chat

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """List all that is tokenized of a row: its conversations, or its texts that take no template."""
        return [self.without_template(row) or self.chat(row)]

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[Rendered]:
            plain = self.without_template(row)
            return [plain] if plain else segments_of(encoder, self.chat(row))

        return tokenize_segments(encoder, rows.map(render), rows.images)

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        if part in self.required and not is_text(arrow_type) and not is_list(arrow_type):
            return "text or a list"
        return None

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        def check(row: Record) -> list[str]:
            chats = self.chats(row)
            return [chat.text if isinstance(chat, Rendered) else encoder.check(chat, reference) for chat in chats]

        return [text for texts in rows.map(check) if not isinstance(texts, Problem) for text in texts]

    def ignored_keys(self, rows: RowBatch, encoder: RowEncoder) -> set[str]:
        """Name the keys of messages that no template mentions. All keys go to the template, which may not use them."""
        chats = [chat for row in rows.map(self.chats) if not isinstance(row, Problem) for chat in row]
        keys = {key for chat in chats if isinstance(chat, Chat) for message in chat.messages for key in message}
        mentioned = {word for template in encoder.templates.values() for word in re.findall(r"\w+", template.source)}
        return keys - _STANDARD_KEYS - mentioned


class Messages(ChatFormat):
    """A list of turns in one column. OpenAI's, ShareGPT's and XTuner's formats differ only in that column's name."""

    def __init__(self, name: str, part: str) -> None:
        self.name = name
        self.required = (part,)

    def turns(self, row: Record) -> Chat:
        (part,) = self.required
        return add_turns(Chat(), row[part], part)
