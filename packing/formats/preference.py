"""Preference pairs: a prompt, a chosen answer and a rejected one. Each side is what plain fine-tuning makes of it."""

import os
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.tokens import REJECTED, Documents, Problem, sums
from packing.formats.alpaca import Alpaca
from packing.formats.base import RowBatch
from packing.formats.chat import Rendered, RowEncoder
from packing.formats.conversation import Chat, add_turns, as_list
from packing.formats.messages import ChatFormat
from packing.formats.modifiers import MEDIA, ROW_WEIGHTS, is_filled
from packing.formats.prompt_completion import PromptCompletion
from packing.formats.tokens import Packed
from packing.formats.turn_segments import in_segments
from packing.sources.base import BadRow, Record

PREFERENCE = "preference"
_SIDES = ("chosen", "rejected")
_TURNS, _QUESTIONS = ("conversations", "messages"), ("instruction", "question", "input")
_ALPACA, _JOINED = Alpaca("", "instruction", "output"), PromptCompletion()
_NO_PROMPT = (
    "the pair has no prompt, and its answers do not begin alike",
    "the source's `columns` can name it as `prompt`",
)


class Preference(ChatFormat):
    """A row's document is the chosen side and then the rejected one, which the column `rejected` is true on."""

    name, segmented = PREFERENCE, True
    required: tuple[str, ...] = _SIDES
    optional = ("prompt", *_TURNS, *_QUESTIONS, "history", *ChatFormat.optional)
    modifiers = (*ROW_WEIGHTS, *MEDIA)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def rendered(row: Record) -> list[Rendered]:
            return [each if isinstance(each, Rendered) else encoder.render(each) for each in self.chats(row)]

        documents = in_segments(encoder, rows.map(rendered), rows.images)
        columns = dict(documents.token_columns)
        breaks = columns.pop("breaks", np.zeros(len(documents.ids), bool))
        before = np.append(0, breaks.cumsum())
        columns[REJECTED] = before[1:] > np.repeat(before[documents.offsets[:-1]], documents.lengths)
        columns["marks"] = documents.segment_ends(breaks)
        return replace(documents, token_columns=columns)

    def chats(self, row: Record) -> list[Any]:
        """Two chats, or two texts that take no template."""
        answers = self.answers(row)
        as_text = all(isinstance(each, str) for each in answers)
        if as_text and "prompt" not in row and not row.keys() & {*_TURNS, *_QUESTIONS}:
            prompt = os.path.commonprefix(answers)
            prompt = prompt[: max(prompt.rfind(" "), prompt.rfind("\n"), 0)] or prompt  # not up to inside a word
            if not prompt.strip():
                raise BadRow(*_NO_PROMPT)
            row, answers = row | {"prompt": prompt}, [each[len(prompt) :] for each in answers]
        if as_text and "prompt" in row and not isinstance(_parsed(row["prompt"]), list):
            return [_JOINED.without_template(row | {"completion": each}) for each in answers]

        turns = [[{"role": "assistant", "content": each}] if isinstance(each, str) else each for each in answers]
        prompt, sides = self._prompt(row), [add_turns(Chat(), each, "an answer").messages for each in turns]
        if not all(sides):
            raise BadRow("an answer has no messages")
        opened = all(each[0]["role"] in ("system", "developer", "user") for each in sides)
        repeated = any(each[: len(prompt.messages)] == prompt.messages for each in sides)
        whole = opened and (repeated or isinstance(row.get("prompt"), str))  # as UltraFeedback has them
        chats = [self.chat(row | {"_prompt": Chat() if whole else prompt, "_answer": each}) for each in turns]
        if whole or not prompt.messages:
            alike = (a == b for a, b in zip(chats[0].messages[:-1], chats[1].messages[:-1], strict=False))
            common = len(list(takewhile(bool, alike)))
            if not any(each["role"] != "assistant" for each in chats[0].messages[:common]):
                raise BadRow(*_NO_PROMPT)
            chats = [replace(each, context=common) for each in chats]
        return chats

    def answers(self, row: Record) -> list[Any]:
        """Each a text or a list of turns."""
        answers = [_parsed(row[side]) for side in _SIDES]
        for side, each in zip(_SIDES, answers, strict=True):
            if type(each) not in (str, int, float, list, dict):
                raise BadRow(f"'{side}' is neither text nor messages", type(each).__name__)
        return [[each] if isinstance(each, dict) else each if isinstance(each, list) else str(each) for each in answers]

    def _prompt(self, row: Record) -> Chat:
        if "prompt" not in row and not row.keys() & set(_TURNS) and row.keys() & set(_QUESTIONS):
            chat = _ALPACA.turns(row | {"instruction": row.get("instruction", row.get("question", "")), "output": ""})
            return Chat(chat.messages[:-1], chat.weights[:-1], chat.asked_for[:-1])
        if is_filled(row.get("history")):
            raise BadRow("'history' has no place beside a prompt or a list of messages")
        part = next((each for each in ("prompt", *_TURNS) if each in row), "prompt")
        given = _parsed(row.get(part, []))
        return add_turns(Chat(), [{"role": "user", "content": given}] if isinstance(given, str) else given, part)

    def turns(self, row: Record) -> Chat:
        prompt = row["_prompt"]
        chat = Chat(list(prompt.messages), list(prompt.weights), list(prompt.asked_for), len(prompt.messages))
        return add_turns(chat, row["_answer"], "an answer")

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        return None


class RejectedResponse(Preference):
    """ms-swift's: a whole chat, and another answer in place of its last."""

    required, fallback = ("messages", "rejected_response"), True
    optional = ChatFormat.optional

    def chats(self, row: Record) -> list[Any]:
        *prompt, chosen = as_list(row["messages"], "messages") or [{}]
        return super().chats(row | {"prompt": prompt, "chosen": [chosen], "rejected": row["rejected_response"]})


class PackedPairs(Packed):
    """What `pack` writes of pairs."""

    name, required = PREFERENCE, (*Packed.required, REJECTED)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        documents = super().documents(rows, encoder)
        ends = np.append(0, documents.ends)
        row = np.searchsorted(documents.offsets, ends[:-1], side="right") - 1
        second = (np.arange(len(row)) - np.searchsorted(row, row)) % 2
        wrong = sums(documents.column(REJECTED, bool), ends) != second * np.diff(ends)
        wrong |= Documents(documents.ids, np.diff(ends), documents.token_columns).targets(np.diff(ends)) == 0
        bad = np.union1d(row[wrong], np.flatnonzero(np.bincount(row) % 2)).tolist()
        return documents.without(dict.fromkeys(bad, Problem("its segments are not pairs of answers with targets")))


def _parsed(value: Any) -> Any:
    """In a table's cell, messages are JSON. An answer that is JSON of another kind stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n", "{")):
        try:
            turns = as_list(f"[{value}]" if value.lstrip().startswith("{") else value, "")
        except BadRow:
            return value
        keys = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
        if turns and all(isinstance(turn, dict) and any(each <= turn.keys() for each in keys) for turn in turns):
            return turns
    return value
