"""An answer's reasoning: giving it to a template in the right form, and putting it back where the template drops it.

A row has the reasoning either in a field of the message, or between <think> tags at the start of the answer's text.
"""

import re

from packing.formats.chat.style import THINK_TAGS, Style
from packing.formats.chat.template import Message

REASONING = "reasoning"  # its name in the counts of what a template leaves out

_FIELDS = ("thinking", "reasoning_content")  # templates differ in which they read, so a message has both or neither
_EMPTY_BLOCK = re.compile(r"(<think>)?\s*</think>\s*")


def split_reasoning(message: Message, style: Style) -> tuple[str | None, str]:
    """Return a message's reasoning, or None if it has none, and its answer."""
    content = message["content"] or ""
    if "thinking" in message:
        return message["thinking"], content
    reasoning, closing_tag, answer = content.partition("</think>")
    reasoning = reasoning.lstrip()
    # A reasoning model's generation prompt may hold the opening tag, so its answers need only the closing one.
    is_opened = reasoning.startswith("<think>") or style.knows_think
    if not (is_opened and closing_tag):
        return None, content
    return reasoning.removeprefix("<think>").strip("\n"), answer.lstrip("\n")


def adapt_reasoning(message: Message, style: Style, drop: bool) -> Message:
    """Return the message with its reasoning where the template looks for it, or with none if `drop` is set."""
    reasoning, answer = split_reasoning(message, style)
    if reasoning is None:
        return message
    if drop:
        other_fields = {key: value for key, value in message.items() if key not in _FIELDS}
        return other_fields | {"content": answer}
    if style.wants_field:
        return message | dict.fromkeys(_FIELDS, reasoning) | {"content": answer}
    return message


def inline_reasoning(message: Message) -> Message:
    """Move a message's reasoning field into its text, between <think> tags, for a template that has no place for it."""
    reasoning = message.get("thinking", "").strip()
    if not reasoning or reasoning in message["content"].rpartition("</think>")[0]:
        return message
    opening, closing = THINK_TAGS
    return message | {"content": opening + reasoning + closing + message["content"]}


def is_reasoning_lost(message: Message, style: Style, turn: str) -> bool:
    """Say whether the message has reasoning that is missing from `turn`, the text that the template made of it."""
    reasoning, answer = split_reasoning(message, style)
    reasoning = (reasoning or "").strip()
    if not reasoning:
        return False
    return turn.count(reasoning) <= answer.count(reasoning)  # the answer may repeat the words of the reasoning


def restore_reasoning(text: str, span: tuple[int, int], message: Message, style: Style) -> tuple[str, tuple[int, int]]:
    """Insert the message's reasoning at the start of its turn, as the model writes it after the generation prompt.

    `span` is where the turn lies in the rendered chat `text`. Returns the new text, and the turn's span in that.
    """
    start, stop = span
    if text[:start].rstrip().endswith("</think>"):  # the template has been told not to think
        return text, span
    opening, closing = style.reasoning_tags or THINK_TAGS
    reasoning, _ = split_reasoning(message, style)
    block = opening + (reasoning or "").strip() + closing

    # The block takes the place of an empty one that the template may have written.
    empty_block = _EMPTY_BLOCK.match(text, start)
    answer_start = empty_block.end() if empty_block else start
    restored = text[:start] + block + text[answer_start:]

    # An opening tag that the generation prompt holds is not written by the model, and so is no target.
    generation_prompt = style.headers["user"][0]
    if generation_prompt.endswith(opening):
        start += len(opening)
    elif generation_prompt.endswith(opening.rstrip()):
        start += len(opening.rstrip())
    return restored, (start, stop + len(restored) - len(text))
