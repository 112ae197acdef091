"""A prompt and its completion: two strings, which are joined with no template, or lists of messages."""

from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.placeholders import REFERENCES, refuse_mark_in_text
from packing.formats.chat.prompts import (
    add_input,
    beside_another_prompt,
    count_prompt_messages,
    is_input_missing,
    without_repeated_prompt,
)
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.serialized import parse_if_reply
from packing.formats.modifiers import IMAGES, is_filled
from packing.formats.rows.messages import DEFAULT_SYSTEM, ChatFormat
from packing.sources.records import BadRow, Record

_PARTS_FOR_A_TEMPLATE = ("system", "tools", "functions", "history")


class PromptCompletion(ChatFormat):
    """Only the completion is trained on, even if the prompt holds earlier answers."""

    name = "prompt_completion"
    required: tuple[str, ...] = ("prompt", "completion")
    modifiers = (*ChatFormat.modifiers, "input")
    text_or_chat = required
    answers = ("completion",)

    def parse_cell(self, row: Record, part: str, column: str) -> object:
        if part == "completion" and isinstance(row.get("prompt"), str):  # the prompt has been parsed by now
            return parse_if_reply(row[part], column, question=row["prompt"])
        return super().parse_cell(row, part, column)

    def turns(self, row: Record) -> Chat:
        prompt = add_text_or_turns(Chat(), row["prompt"], part="prompt", role="user")
        completion = add_text_or_turns(Chat(), row["completion"], part="completion", role="assistant")
        if repeated := count_prompt_messages(prompt, completion):
            prompt = completion.part(0, repeated)
            completion = completion.part(repeated)
        add_input(prompt, row.get("input"))
        return prompt.answered_by(completion)

    def without_template(self, row: Record) -> Rendered | None:
        """Join the prompt and the completion as they are, unless one of them is a list of messages."""
        if isinstance(row["prompt"], list) or isinstance(row["completion"], list):
            return None
        prompt = plain_text(row, "prompt")
        (completion,) = without_repeated_prompt(prompt, [plain_text(row, "completion")])
        omitted = (beside_another_prompt("input"),) if is_input_missing(row.get("input"), [prompt]) else ()
        return join_texts(row, prompt, completion, omitted)


def plain_text(row: Record, part: str) -> str:
    """Read a string or a number."""
    if type(row[part]) not in (str, int, float):
        raise BadRow(f"'{part}' is not text", type(row[part]).__name__)
    return str(row[part])


def join_texts(row: Record, prompt: str, completion: str, omitted: tuple[str, ...] = ()) -> Rendered:
    """Join two texts with no template, or refuse the row if it holds something that needs one."""
    unusable_parts = list(_PARTS_FOR_A_TEMPLATE)
    if REFERENCES in row:  # otherwise images are not being read, and the row's modifiers refuse them
        unusable_parts += IMAGES
    for part in unusable_parts:
        if is_filled(row.get(part)):
            raise BadRow(
                f"'{part}' has no place in a prompt and a completion that are joined with no template",
                "for a chat, set the source's `as_chat`; or list it in `ignore_columns`",
            )
    if row.get(DEFAULT_SYSTEM):
        raise BadRow(
            "data.system_prompt has no place in a prompt and a completion that are joined with no template",
            'for a chat, set the source\'s `as_chat`; or give the source `system_prompt: ""`',
        )
    if REFERENCES in row:
        refuse_mark_in_text(prompt)
    text = prompt + completion
    return Rendered(text, [(len(prompt), len(text))], plain=True, omitted=omitted)


def add_text_or_turns(chat: Chat, cell: object, part: str, role: str) -> Chat:
    """Add a cell's list of messages, or its string or number as one message of this role. Return the chat."""
    if type(cell) in (str, int, float):
        cell = [{"role": role, "content": str(cell)}]
    return add_turns(chat, cell, part)
