"""Alpaca rows: an instruction and its output, perhaps with an input and earlier exchanges."""

import pyarrow as pa

from packing.formats.chat.cells import as_list, as_text, is_list_of_parts
from packing.formats.chat.conversation import Chat, add_text, add_turns
from packing.formats.chat.serialized import parse_if_chat, parse_if_reply
from packing.formats.modifiers import OF_CHATS
from packing.formats.rows.messages import ChatFormat
from packing.sources.column_types import is_text
from packing.sources.records import BadRow, Record


class Alpaca(ChatFormat):
    """A question and an answer in two columns. Their names are arguments, since ms-swift has other ones."""

    optional = ("input", "history", *ChatFormat.optional)
    modifiers = OF_CHATS  # without "history", which other chat formats refuse and this one reads

    def __init__(self, name: str, question: str, answer: str, fallback: bool = False) -> None:
        self.name = name
        self.required = (question, answer)
        self.answers = (answer,)
        self.fallback = fallback

    def turns(self, row: Record) -> Chat:
        question_part, answer_part = self.required
        _refuse_messages(parse_if_chat(row[question_part], question_part), question_part)
        question = as_text(row[question_part], question_part)
        _refuse_messages(parse_if_reply(row[answer_part], answer_part, question), answer_part)
        chat = read_question(row, [question])
        add_text(chat, "assistant", row[answer_part], answer_part)
        return chat

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        if part in self.required and not is_text(kind):
            return "text"
        return None


def read_question(row: Record, lines: list[str]) -> Chat:
    """Make a chat of the row's history, and a question of these lines and the row's `input`."""
    chat = Chat()
    _add_history(chat, row)
    lines = [*lines, as_text(row.get("input", ""), "input")]
    add_text(chat, "user", "\n".join(line for line in lines if line), "input")
    return chat


def _refuse_messages(parsed: object, part: str) -> None:
    if isinstance(parsed, list) and not is_list_of_parts(parsed):
        raise BadRow(
            f"'{part}' holds messages, and not text", "the source's `columns` can map `prompt` and `completion`"
        )


def _add_history(chat: Chat, row: Record) -> None:
    for entry in as_list(row.get("history") or [], "history"):
        if isinstance(entry, dict):
            add_turns(chat, [entry], "history")
        elif isinstance(entry, list) and len(entry) == 2:
            question, answer = entry
            add_text(chat, "user", question, "history")
            add_text(chat, "assistant", answer, "history")
        else:
            raise BadRow("'history' is not a list of [prompt, answer] pairs or of messages")
