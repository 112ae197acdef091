"""What all chat formats share, and the format whose rows hold a list of turns."""

import re
from abc import abstractmethod
from typing import TYPE_CHECKING

import pyarrow as pa

from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.formats.base import FileFormat, RowBatch, RowFormat
from packing.formats.chat.cells import as_object, as_text, parse_json_or_python
from packing.formats.chat.conversation import Chat, add_tools, add_turns
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import REFERENCES, RowImages, place_images
from packing.formats.chat.prompts import are_within
from packing.formats.chat.reasoning import REASONING
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.serialized import parse_if_chat
from packing.formats.chat.turn_finder import TEXT_BESIDE_CALLS
from packing.formats.chat.turn_segments import segments_of, tokenize_segments
from packing.formats.modifiers import OF_CHATS, REJECTED_IMAGES, is_filled, unsupported_column
from packing.formats.prompted import NO_PROMPT, Prompted, split_chats
from packing.sources.column_types import is_list, is_text
from packing.sources.records import BadRow, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SYSTEM_COLUMN = "a `system` column beside another system message"  # among what a row's tokens may omit
DEFAULT_SYSTEM = "_default_system"  # the key under which a row carries its source's `system_prompt`
_STANDARD_KEYS = {"role", "content", "tool_calls", "thinking", "reasoning_content"}  # of a message


class ChatFormat(RowFormat):
    """A format whose rows are conversations. A subclass implements `turns`."""

    optional: tuple[str, ...] = ("system", "tools", "functions", "chat_template_kwargs")
    modifiers: tuple[str, ...] = (*OF_CHATS, "history")
    text_or_chat: tuple[str, ...] = ()  # the parts in which a string may be a serialized chat
    has_prompts = True
    gives_prompts = True
    keeps_rows_together = True  # the segments of a chat begin alike, and can share that prefix

    @abstractmethod
    def turns(self, row: Record) -> Chat:
        """Read the row's own messages. `chat` adds its system prompt, images and tools."""

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        for part in self.text_or_chat:
            if part in row:
                row[part] = self.parse_cell(row, part, column=file_format.named.get(part, part))
        if file_format.expects_images and not file_format.ignored & {"image", "images"}:
            row[REFERENCES] = RowImages([], from_column=False)  # so a mark is refused, also in a source without images
        if file_format.system_prompt:
            row[DEFAULT_SYSTEM] = file_format.system_prompt
        return row

    def parse_cell(self, row: Record, part: str, column: str) -> object:
        """Give the messages that one of `text_or_chat` holds, or else the cell as it is."""
        return parse_if_chat(row[part], column)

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
            _add_system_prompt(chat, as_text(row["system"], "system"))
        if row.get(DEFAULT_SYSTEM) and not _has_system_prompt(chat):
            _add_system_prompt(chat, row[DEFAULT_SYSTEM])
        if REFERENCES in row:
            if row[REFERENCES].rejected:
                raise unsupported_column(f"'{REJECTED_IMAGES}'", "lies in a row that is no preference pair")
            place_images(chat, row[REFERENCES])
        for part in ("tools", "functions"):
            if row.get(part):
                add_tools(chat, row[part])
        if variables := row.get("chat_template_kwargs"):
            name = "'chat_template_kwargs'"
            chat.variables = as_object(
                parse_json_or_python(variables, name) if type(variables) is str else variables, name
            )
        return chat

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """List all that is tokenized of a row: its conversations, or its texts that take no template."""
        return [self.without_template(row) or self.chat(row)]

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[Rendered]:
            plain = self.without_template(row)
            return refuse_omissions(encoder, [plain] if plain else segments_of(encoder, self.chat(row)))

        return tokenize_segments(encoder, rows.map(render), rows.images)

    def prompts(self, rows: RowBatch, last_turn: bool) -> list[Prompted]:
        # Without the default system prompt, so that it changes neither the rows' order nor which are held out.
        records = rows.map(lambda row: split_chats(self.chats(row | {DEFAULT_SYSTEM: ""}), last_turn))
        return [NO_PROMPT if isinstance(record, Problem) else record for record in records]

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        if part in self.required and not is_text(arrow_type) and not is_list(arrow_type):
            return "text or a list"
        return None

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        def check(row: Record) -> list[str]:
            chats = self.chats(row)
            return [chat.text if isinstance(chat, Rendered) else encoder.check(chat, reference) for chat in chats]

        return [text for texts in rows.map(check) if not isinstance(texts, Problem) for text in texts]

    def blank_answers(self, rows: RowBatch) -> list[set[str]]:
        def blank_parts(row: Record) -> set[str]:
            return {part for part, chat in zip(self.answers, self.chats(row), strict=False) if _is_answer_blank(chat)}

        return [parts for parts in rows.map(blank_parts) if not isinstance(parts, Problem)]

    def ignored_keys(self, rows: RowBatch, encoder: RowEncoder) -> set[str]:
        """Name the keys of messages that no template mentions. All keys go to the template, which may not use them."""
        chats = [chat for row in rows.map(self.chats) if not isinstance(row, Problem) for chat in row]
        keys = {key for chat in chats if isinstance(chat, Chat) for message in chat.messages for key in message}
        mentioned = {word for template in encoder.templates.values() for word in re.findall(r"\w+", template.source)}
        return keys - _STANDARD_KEYS - mentioned


def refuse_omissions(encoder: RowEncoder, segments: list[Rendered]) -> list[Rendered]:
    """Return a row's segments, or refuse the row if they leave out something that no key has asked to leave out."""
    if not encoder.strict:
        return segments
    for what in (what for segment in segments for what in segment.omitted):
        if what == REASONING and encoder.reasoning == "auto":
            remedy = "data.reasoning=last_turn keeps that of the last turn, and data.reasoning=drop none"
            raise BadRow("the chat template would leave out the reasoning of a turn that is trained on", remedy)
        if what == TEXT_BESIDE_CALLS and encoder.reasoning in ("auto", "each_turn"):
            remedy = "data.reasoning=last_turn or drop accepts that, and another data.chat_template may keep it"
            raise BadRow(f"the chat template would leave out {what}", remedy)
        if what not in (REASONING, TEXT_BESIDE_CALLS):
            remedy = "list one of them in the source's `ignore_columns`, or join them in its `transform`"
            if segments[0].plain:
                remedy += "; under `as_chat: true`, an `input` follows the prompt"
            raise BadRow(f"{what} would be left out", remedy)
    return segments


def _has_system_prompt(chat: Chat) -> bool:
    first = chat.messages[0]
    return first["role"] in ("system", "developer") and bool(first["content"].strip())


def _add_system_prompt(chat: Chat, text: str) -> None:
    first = chat.messages[0]
    is_repeated = first["role"] in ("system", "developer") and are_within([text], [first["content"]])
    if is_repeated:
        return
    if first["role"] != "system":
        chat.prepend({"role": "system", "content": text})
    elif not first["content"].strip():
        chat.messages[0] = first | {"content": text}
    else:
        chat.omitted += (SYSTEM_COLUMN,)


def _is_answer_blank(chat: Chat | Rendered) -> bool:
    if isinstance(chat, Rendered):
        return not any(chat.text[start:stop].strip() for start, stop in chat.turns)
    answers = [message for message in chat.messages[chat.context :] if message["role"] == "assistant"]
    contents = [message.get(key) for message in answers for key in ("content", "thinking", "tool_calls")]
    return bool(answers) and not any(cell.strip() if isinstance(cell, str) else cell for cell in contents)


class Messages(ChatFormat):
    """A list of turns in one column. OpenAI's, ShareGPT's and XTuner's formats differ only in that column's name."""

    def __init__(self, name: str, part: str) -> None:
        self.name = name
        self.required = (part,)
        self.answers = (part,)

    def turns(self, row: Record) -> Chat:
        (part,) = self.required
        return add_turns(Chat(), row[part], part)
