"""Preference pairs: a prompt, a chosen answer and a rejected one. Each side is what plain fine-tuning makes of it."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.columns import REJECTED
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import run_starts, sums
from packing.formats.base import RowBatch
from packing.formats.chat.cells import as_list
from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_segments import tokenize_segments
from packing.formats.modifiers import MEDIA, ROW_WEIGHTS, is_filled
from packing.formats.rows.alpaca import Alpaca
from packing.formats.rows.messages import ChatFormat
from packing.formats.rows.prompt_completion import PromptCompletion
from packing.formats.rows.tokens import Packed
from packing.sources.records import BadRow, Record

PREFERENCE = "preference"  # the name of all formats in this file

Answer = str | list[Any]  # a text, or a list of turns

_SIDES = ("chosen", "rejected")
_TURN_LISTS = ("conversations", "messages")  # parts that may hold the prompt as a list of turns
_QUESTIONS = ("instruction", "question", "input")  # parts that may hold it as Alpaca does
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_ALPACA = Alpaca("", "instruction", "output")
_PROMPT_COMPLETION = PromptCompletion()


class PreferencePairs(ChatFormat):
    """Each row is one example of two segments: the prompt with the chosen answer, and then with the rejected one."""

    name = PREFERENCE
    description = "preference pairs"
    required: tuple[str, ...] = _SIDES
    optional = ("prompt", *_TURN_LISTS, *_QUESTIONS, "history", *ChatFormat.optional)
    modifiers = (*ROW_WEIGHTS, *MEDIA)
    output_columns = (REJECTED,)
    only_for_objective = True
    cuts_pairs = True

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[Rendered]:
            return [side if isinstance(side, Rendered) else encoder.render(side) for side in self.chats(row)]

        documents = tokenize_segments(encoder, rows.map(render), rows.images)
        is_chosen = run_starts(documents.rows)
        return documents.with_examples(is_chosen).with_columns({REJECTED: np.repeat(~is_chosen, documents.lengths)})

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """Give the two sides: as chats, or as texts that take no template."""
        answers = [_read_answer(row, side) for side in _SIDES]
        texts = [answer for answer in answers if isinstance(answer, str)]
        if len(texts) == len(answers):
            if not row.keys() & {"prompt", *_TURN_LISTS, *_QUESTIONS}:
                prompt = _common_prompt(texts)
                row = row | {"prompt": prompt}
                answers = [text[len(prompt) :] for text in texts]
            if "prompt" in row and not isinstance(_parse_turns(row["prompt"]), list):
                sides = [_PROMPT_COMPLETION.without_template(row | {"completion": answer}) for answer in answers]
                return [side for side in sides if side]
        return [*self._sides_as_chats(row, answers)]

    def _sides_as_chats(self, row: Record, answers: list[Answer]) -> list[Chat]:
        turn_lists = [
            [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer for answer in answers
        ]
        prompt = self.turns(row)
        sides = [add_turns(Chat(), turns, "an answer").messages for turns in turn_lists]
        if not all(sides):
            raise BadRow("an answer has no messages")

        # UltraFeedback has a prompt, and yet each answer is the whole chat.
        both_open_a_chat = all(messages[0]["role"] in ("system", "developer", "user") for messages in sides)
        repeats_prompt = any(messages[: len(prompt.messages)] == prompt.messages for messages in sides)
        if both_open_a_chat and (repeats_prompt or isinstance(row.get("prompt"), str)):
            prompt = Chat()

        chats = []
        for turns in turn_lists:
            chat = Chat(list(prompt.messages), list(prompt.weights), list(prompt.asked_for), len(prompt.messages))
            chats.append(self.complete_chat(add_turns(chat, turns, "an answer"), row))
        if prompt.messages:
            return chats
        context = _count_common_messages(*chats)
        return [replace(chat, context=context) for chat in chats]

    def turns(self, row: Record) -> Chat:
        """Read the prompt, which may be empty."""
        if not row.keys() & {"prompt", *_TURN_LISTS} and row.keys() & set(_QUESTIONS):
            instruction = row.get("instruction", row.get("question", ""))
            chat = _ALPACA.turns(row | {"instruction": instruction, "output": ""})
            return Chat(chat.messages[:-1], chat.weights[:-1], chat.asked_for[:-1])  # without that empty answer
        if is_filled(row.get("history")):
            raise BadRow("'history' has no place beside a prompt or a list of messages")
        part = next((part for part in ("prompt", *_TURN_LISTS) if part in row), "prompt")
        prompt = _parse_turns(row.get(part, []))
        return add_turns(Chat(), [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, part)

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        return None  # an answer may also be a number or a single message


class RejectedResponse(PreferencePairs):
    """ms-swift's pairs: a whole chat, and another answer in place of its last."""

    required = ("messages", "rejected_response")
    optional = ChatFormat.optional
    fallback = True

    def chats(self, row: Record) -> list[Chat | Rendered]:
        *prompt, chosen = as_list(row["messages"], "messages") or [{}]
        return super().chats(row | {"prompt": prompt, "chosen": [chosen], "rejected": row["rejected_response"]})


class PackedPairs(Packed):
    """What `pack` writes of pairs. The segments of a row are chosen and rejected in turn."""

    name = PREFERENCE
    required = (*Packed.required, REJECTED.name)
    output_columns = (REJECTED,)
    only_for_objective = True

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        documents = super().documents(rows, encoder)
        place_in_row = np.arange(len(documents.rows)) - documents.row_bounds[documents.rows]
        is_rejected = place_in_row % 2 == 1
        has_partner = is_rejected | np.append(is_rejected[1:], False)

        rejected_tokens = sums(documents.column(REJECTED), documents.offsets)
        is_sound = has_partner & (rejected_tokens == np.where(is_rejected, documents.lengths, 0))
        is_sound &= documents.count_targets(documents.lengths) > 0
        bad_rows = np.unique(documents.rows[~is_sound & (documents.lengths > 0)]).tolist()
        problems = dict.fromkeys(bad_rows, Problem("its segments are not pairs of answers with targets"))
        return documents.with_examples(~is_rejected).mark_bad(problems)


def _read_answer(row: Record, side: str) -> Answer:
    answer = _parse_turns(row[side])
    if type(answer) not in (str, int, float, list, dict):
        raise BadRow(f"'{side}' is neither text nor messages", type(answer).__name__)
    if isinstance(answer, dict):
        return [answer]
    return answer if isinstance(answer, list) else str(answer)


def _parse_turns(cell: Any) -> Any:
    """Parse a cell that holds messages as JSON, as in a CSV file. Any other cell, also other JSON, stays as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[{", "[\n", "{")):
        return cell
    try:
        turns = as_list(f"[{cell}]" if cell.lstrip().startswith("{") else cell, "")
    except BadRow:
        return cell
    return turns if turns and all(map(_is_message, turns)) else cell


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and any(keys <= value.keys() for keys in _MESSAGE_KEYS)


def _common_prompt(texts: list[str]) -> str:
    """Find the prompt of two texts that both begin with it."""
    prompt = os.path.commonprefix(texts)
    last_gap = max(prompt.rfind(" "), prompt.rfind("\n"))
    if last_gap > 0:  # do not end it inside a word
        prompt = prompt[:last_gap]
    if not prompt.strip():
        raise _no_prompt()
    return prompt


def _count_common_messages(chosen: Chat, rejected: Chat) -> int:
    """Count the first messages that two whole chats have in common, which are their prompt. The last never is."""
    count = 0
    for chosen_message, rejected_message in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if chosen_message != rejected_message:
            break
        count += 1
    if all(message["role"] == "assistant" for message in chosen.messages[:count]):
        raise _no_prompt()
    return count


def _no_prompt() -> BadRow:
    return BadRow(
        "the pair has no prompt, and its answers do not begin alike", "the source's `columns` can name it as `prompt`"
    )
