"""Preference pairs: a prompt, a chosen answer and a rejected one. Each side is what plain fine-tuning makes of it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.columns import IMAGE_KEYS, LABELS, LOSS_WEIGHTS, REJECTED, Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import run_starts, sums
from packing.core.tokens import IGNORE
from packing.formats.base import FileFormat, RowBatch
from packing.formats.chat.cells import is_list_of_parts
from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import REFERENCES, RowImages
from packing.formats.chat.prompts import (
    are_within,
    beside_another_prompt,
    is_input_missing,
    opens_a_chat,
    texts_in,
    without_repeated_prompt,
    without_repeated_question,
)
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.serialized import parse_if_chat
from packing.formats.chat.turn_segments import tokenize_segments
from packing.formats.modifiers import MEDIA, ROW_WEIGHTS, is_filled
from packing.formats.rows.messages import DEFAULT_SYSTEM, ChatFormat, refuse_omissions
from packing.formats.rows.pair_prompts import PROMPT_PARTS, QUESTIONS, choose_prompt, read_prompts
from packing.formats.rows.prompt_completion import add_text_or_turns, join_texts, plain_text
from packing.formats.rows.tokens import Packed
from packing.sources.records import BadRow, Record

PREFERENCE = "preference"  # the name of all formats in this file
EQUAL_SIDES = "a pair with equal sides"  # among what the tokens omit

Answer = str | list[Any]  # a text, or a list of turns

_SIDES = ("chosen", "rejected")
_PROMPT_COLUMN = "_prompt_column"  # the key under which a row names its file's column of prompts, if there is one


class PreferencePairs(ChatFormat):
    """Each row is one example of two segments: the prompt with the chosen answer, and then with the rejected one."""

    name = PREFERENCE
    description = "preference pairs"
    required: tuple[str, ...] = _SIDES
    optional: tuple[str, ...] = (*PROMPT_PARTS, "history", *ChatFormat.optional)
    modifiers = (*ROW_WEIGHTS, *MEDIA)
    text_or_chat: tuple[str, ...] = (*_SIDES, "prompt", *QUESTIONS)
    answers: tuple[str, ...] = _SIDES
    output_columns: tuple[Column, ...] = (REJECTED,)
    only_for_objective = True
    cuts_pairs = True
    needs_prompt = True  # two whole texts or chats must begin alike

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        for part in PROMPT_PARTS:
            if part in self.optional and (part in row or part in file_format.columns):
                row.setdefault(_PROMPT_COLUMN, file_format.columns.get(part, part))
                if isinstance(row.get(part), str | list) and row[part] in ("", "[]", []):  # a null in a CSV file
                    del row[part]
        if [part for part in PROMPT_PARTS if is_filled(row.get(part))] == ["input"]:
            messages = parse_if_chat(row["input"], "input")  # beside another prompt, it is a text to work on
            if isinstance(messages, list) and not is_list_of_parts(messages):
                row["prompt"] = messages
                del row["input"]
        return super().read_cells(row, file_format)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[Rendered]:
            sides = [side if isinstance(side, Rendered) else encoder.render(side) for side in self.chats(row)]
            return refuse_omissions(encoder, sides)

        pairs = rows.map(render)
        documents = tokenize_segments(encoder, pairs, rows.images)
        if encoder.strict:
            documents = _leave_out_equal_sides(_align_targets(documents, pairs))
        is_chosen = run_starts(documents.rows)
        return documents.with_examples(is_chosen).with_columns({REJECTED: np.repeat(~is_chosen, documents.lengths)})

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """Give the two sides: as chats, or as texts that take no template."""
        answers = [_read_answer(row, side) for side in _SIDES]
        texts = [answer for answer in answers if isinstance(answer, str)]
        are_texts = len(texts) == len(answers)
        if are_texts and _PROMPT_COLUMN not in row:
            common = _common_prompt(texts)
            if self.needs_prompt and not common.strip() and texts[0] != texts[1]:
                raise _no_prompt()
            return [join_texts(row, common, text[len(common) :]) for text in texts]

        sides = [_answer_as_chat(answer) for answer in answers]
        prompts = read_prompts(row, sides)
        if are_texts and "prompt" in prompts and not isinstance(row["prompt"], list):
            return [*_sides_as_texts(row, prompts, texts)]

        prompt = choose_prompt(row, prompts, sides)
        if not prompt.messages and _PROMPT_COLUMN in row and not all(map(opens_a_chat, sides)):
            prompt = _prompt_of_images_alone(row)
        if are_texts:
            sides = [_answer_as_chat(text) for text in without_repeated_question(texts_in(prompt)[-1], texts)]
        return [*self._sides_as_chats(row, prompt, sides)]

    def _sides_as_chats(self, row: Record, prompt: Chat, sides: list[Chat]) -> list[Chat]:
        chats = [
            self.complete_chat(prompt.answered_by(_without_prompt(side, prompt)), side_row)
            for side, side_row in zip(sides, _row_of_each_side(row), strict=True)
        ]
        if prompt.messages:
            return chats
        context = _count_common_messages(*chats)
        shared = [message for message in chats[0].messages[:context] if message["content"] != row.get(DEFAULT_SYSTEM)]
        if self.needs_prompt and all(message["role"] == "assistant" for message in shared):
            raise _no_prompt()
        return [replace(chat, context=context) for chat in chats]

    def turns(self, row: Record) -> Chat:
        """Read the messages of the chosen answer."""
        return _answer_as_chat(_read_answer(row, "chosen"))

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        return None  # an answer may also be a number or a single message


class RejectedResponse(PreferencePairs):
    """ms-swift's pairs: a whole chat, and another answer in place of all that follows the user's last turn."""

    required = ("messages", "rejected_response")
    optional = ChatFormat.optional
    text_or_chat = ("rejected_response",)
    answers = required
    fallback = True

    def chats(self, row: Record) -> list[Chat | Rendered]:
        chat = add_turns(Chat(), row["messages"], "messages")
        questions = [number for number, message in enumerate(chat.messages) if message["role"] == "user"]
        answer_start = questions[-1] + 1 if questions else len(chat.messages) - 1
        sides = [chat.part(answer_start), _answer_as_chat(_read_answer(row, "rejected_response"))]
        return [*self._sides_as_chats(row, chat.part(0, answer_start), sides)]


class PackedPairs(Packed):
    """What `pack` writes of pairs. The segments of a row are chosen and rejected in turn."""

    name = PREFERENCE
    required: tuple[str, ...] = (*Packed.required, REJECTED.name)
    output_columns: tuple[Column, ...] = (REJECTED,)
    only_for_objective = True
    cuts_pairs = True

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
    answer = row[side]
    if type(answer) not in (str, int, float, list, dict):
        raise BadRow(f"'{side}' is neither text nor messages", type(answer).__name__)
    if isinstance(answer, dict):
        return [answer]
    return answer if isinstance(answer, list) else str(answer)


def _answer_as_chat(answer: Answer) -> Chat:
    return add_text_or_turns(Chat(), answer, part="an answer", role="assistant")


def _sides_as_texts(row: Record, prompts: dict[str, Chat], answers: list[str]) -> list[Rendered]:
    prompt = plain_text(row, "prompt")
    unused = [part for part, chat in prompts.items() if not are_within(texts_in(chat), [prompt])]
    if is_input_missing(row.get("input"), [prompt]):
        unused.append("input")
    omitted = tuple(map(beside_another_prompt, unused))
    return [join_texts(row, prompt, answer, omitted) for answer in without_repeated_prompt(prompt, answers)]


def _prompt_of_images_alone(row: Record) -> Chat:
    """Make an empty question for the row's images to go into. Refuse a row that has none, and so no prompt at all."""
    if not is_filled(row.get("image")) and not is_filled(row.get("images")):
        remedy = "if each answer is a whole text that begins with the prompt, list the column in `ignore_columns`"
        raise BadRow(f"the pair has no prompt: '{row[_PROMPT_COLUMN]}' is null or empty", remedy)
    return add_text_or_turns(Chat(), "", part="prompt", role="user")


def _without_prompt(side: Chat, prompt: Chat) -> Chat:
    """Give an answer's own messages, also if it is the whole chat."""
    if side.messages[: len(prompt.messages)] == prompt.messages and opens_a_chat(side):
        side = side.part(len(prompt.messages))
    elif opens_a_chat(side) and prompt.messages[-1]["role"] == "user":
        remedy = "make each answer the whole chat, or only what follows the prompt, in the source's `transform`"
        raise BadRow("an answer begins a chat of its own, which differs from the prompt", remedy)
    if not side.messages:
        raise BadRow("an answer has no messages")
    return side


def _row_of_each_side(row: Record) -> list[Record]:
    """Give the row twice, each time with the images of that side alone."""
    images = row.get(REFERENCES)
    if not images or not images.rejected:
        return [row, row]
    rejected = RowImages(list(images.rejected), from_column=True)
    return [row | {REFERENCES: images._replace(rejected=())}, row | {REFERENCES: rejected}]


def _spans_of_sides(documents: Documents) -> Iterator[tuple[int, slice, slice]]:
    """Yield each good row's number, and where its chosen and its rejected side lie among the tokens."""
    offsets = documents.offsets.tolist()
    for row, (first, stop) in enumerate(pairwise(documents.row_bounds.tolist())):
        if stop - first == len(_SIDES):
            yield row, slice(offsets[first], offsets[first + 1]), slice(offsets[first + 1], offsets[stop])


def _align_targets(documents: Documents, pairs: list[list[Rendered] | Problem]) -> Documents:
    """Begin the targets of both sides after the same tokens.

    The prompt's last characters, such as a space, may merge into the first token of one answer and not of the other.
    Then they are scored on both sides.
    """
    if LABELS not in documents.columns:
        return documents
    ids = documents.ids
    labels = documents.labels.copy()
    columns = {LABELS: labels}
    if LOSS_WEIGHTS in documents.columns:
        columns[LOSS_WEIGHTS] = documents.columns[LOSS_WEIGHTS].copy()
    is_image = documents.column(IMAGE_KEYS) > 0

    for row, *sides in _spans_of_sides(documents):
        pair = pairs[row]
        if isinstance(pair, Problem) or not _have_the_same_prompt(*pair):
            continue
        first_targets = [int((labels[side] != IGNORE).argmax()) for side in sides]
        chosen_prompt, rejected_prompt = (ids[side][: min(first_targets)] for side in sides)
        shared = int(np.append(chosen_prompt != rejected_prompt, True).argmax())
        for side, first_target in zip(sides, first_targets, strict=True):
            seam = slice(side.start + shared, side.start + first_target)
            if not is_image[seam].any():
                labels[seam] = ids[seam]
                if LOSS_WEIGHTS in columns:
                    columns[LOSS_WEIGHTS][seam] = columns[LOSS_WEIGHTS][seam.stop]
    return documents.with_columns(columns)


def _have_the_same_prompt(chosen: Rendered, rejected: Rendered) -> bool:
    if not chosen.turns or not rejected.turns or chosen.images != rejected.images:
        return False
    return chosen.text[: chosen.turns[0][0]] == rejected.text[: rejected.turns[0][0]]


def _leave_out_equal_sides(documents: Documents) -> Documents:
    """Empty the rows whose sides have the same tokens and images, and so no gradient. They count as dropped."""
    compared = (documents.ids, documents.column(IMAGE_KEYS))
    equal_rows = [
        row
        for row, chosen, rejected in _spans_of_sides(documents)
        if all(np.array_equal(values[chosen], values[rejected]) for values in compared)
    ]
    emptied = documents.mark_bad(dict.fromkeys(equal_rows, Problem(EQUAL_SIDES)))
    omitted = emptied.omitted | dict.fromkeys(equal_rows, (EQUAL_SIDES,))
    return replace(emptied, problems=documents.problems, omitted=omitted)


def _common_prompt(texts: list[str]) -> str:
    """Find the prompt of two texts that both begin with it."""
    prompt = os.path.commonprefix(texts)
    last_gap = max(prompt.rfind(" "), prompt.rfind("\n"))
    if last_gap > 0:  # do not end it inside a word
        prompt = prompt[:last_gap]
    return prompt


def _count_common_messages(chosen: Chat, rejected: Chat) -> int:
    """Count the first messages that two whole chats have in common, which are their prompt. The last never is."""
    count = 0
    for chosen_message, rejected_message in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if chosen_message != rejected_message:
            break
        count += 1
    return count


def _no_prompt() -> BadRow:
    return BadRow(
        "the pair has no prompt, and its answers do not begin alike", "the source's `columns` can name it as `prompt`"
    )
