"""A prompt that a row holds more than once, or in more than one column. It must reach the tokens exactly once."""

import re
from collections.abc import Sequence

from packing.formats.chat.conversation import Chat
from packing.formats.modifiers import is_filled

_NOT_COMPARED = re.compile(r"\s+|<image>|[\ud800-\udfff]")  # white space, and the marks of images
_TELLING_CHARS = 16  # an answer may begin with a shorter prompt by chance, as with "Hello"
_SENTENCE_ENDS = ".?!。？！"


def beside_another_prompt(part: str) -> str:
    """Name a column among what a row's tokens omit."""
    return f"the column '{part}' beside another prompt"


def texts_in(*chats: Chat) -> list[str]:
    return [message["content"] for chat in chats for message in chat.messages]


def are_within(texts: Sequence[str], others: Sequence[str]) -> bool:
    """Tell whether each line of `texts` only repeats a part of `others`."""
    whole = "\0".join(_NOT_COMPARED.sub("", text) for text in others)
    return all(_NOT_COMPARED.sub("", line) in whole for text in texts for line in text.splitlines())


def is_input_missing(cell: object, prompt: Sequence[str]) -> bool:
    """Tell whether a row's `input` holds something that the texts of its prompt do not."""
    has_content = is_filled(cell) or type(cell) in (int, float)
    return has_content and not are_within([str(cell)], prompt)


def add_input(prompt: Chat, cell: object) -> None:
    """Put a row's `input` on a line after the prompt's only question, as in Alpaca, unless the prompt has it."""
    if cell is None or not is_input_missing(cell, texts_in(prompt)):
        return
    roles = [message["role"] for message in prompt.messages]
    if type(cell) in (str, int, float) and roles[-1:] == ["user"] and roles.count("user") == 1:
        question = prompt.messages[-1]
        lines = [line for line in (question["content"], str(cell)) if line]
        prompt.messages[-1] = question | {"content": "\n".join(lines)}
    else:
        prompt.omitted += (beside_another_prompt("input"),)


def without_repeated_prompt(prompt: str, answers: list[str]) -> list[str]:
    """Take the prompt from the start of each answer that is a whole text, and not only the prompt's continuation."""
    rests = [_after_prompt(prompt, answer) for answer in answers]
    all_repeat = len(answers) > 1 and None not in rests
    if not all_repeat and len(prompt.strip()) < _TELLING_CHARS:
        return answers
    return [answer if rest is None else rest for answer, rest in zip(answers, rests, strict=True)]


def without_repeated_question(question: str, answers: list[str]) -> list[str]:
    """Take the question from the start of a pair's answers, if both have it. One alone may well restate it."""
    rests = [rest.lstrip() for answer in answers if (rest := _after_prompt(question, answer))]
    return rests if len(rests) == len(answers) and len(question.strip()) >= _TELLING_CHARS else answers


def _after_prompt(prompt: str, answer: str) -> str | None:
    """Give what follows the prompt in an answer that begins with it and goes on, or else None."""
    words = prompt.strip()
    answer = answer.lstrip()
    if not words or not answer.startswith(words):
        return None
    rest = answer[len(words) :]
    if not rest.strip():
        return None
    splits_a_word = (words[-1] + rest[0]).isalnum() and rest[0].isascii()
    if splits_a_word and len(words) < _TELLING_CHARS:
        return None
    return rest.removeprefix(prompt[len(prompt.rstrip()) :])


def run_together(prompt: str, answer: str, is_question: bool) -> bool:
    """Tell whether two strings were not written to be joined as they are: nothing would part their sentences.

    `is_question` says that the data does not call the first one a prompt. Then a lack of white space is enough.
    """
    if not prompt or not answer or prompt[-1].isspace() or answer[0].isspace() or _after_prompt(prompt, answer):
        return False
    ends_a_sentence = prompt.rstrip("\"')”")[-1:] in _SENTENCE_ENDS
    return is_question or ends_a_sentence or (prompt[-1].isalnum() and answer[0].isupper())
