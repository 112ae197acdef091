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
    spaced = "\0".join(map(_single_spaced, others))
    whole = spaced.replace(" ", "")

    def is_repeated(line: str) -> bool:
        letters = _NOT_COMPARED.sub("", line)
        if not 0 < len(letters) < _TELLING_CHARS:
            return letters in whole
        # A short one must stand as words of its own: "12" does not repeat "2".
        return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(_single_spaced(line))}(?![A-Za-z0-9])", spaced))

    return all(is_repeated(line) for text in texts for line in text.splitlines())


def _single_spaced(text: str) -> str:
    return " ".join(_NOT_COMPARED.sub(" ", text).split())


def count_prompt_messages(prompt: Chat, answer: Chat) -> int:
    """Count the messages that go before the reply in an answer that is the whole chat. Give 0 for any other answer.

    The prompt may be only a part of those, such as their last question.
    """
    asked = [(message["role"], _single_spaced(message["content"])) for message in prompt.messages]
    given = [(message["role"], _single_spaced(message["content"])) for message in answer.messages]
    if not any(role == "user" for role, _ in asked) or not opens_a_chat(answer):
        return 0
    for stop in range(len(asked), len(given)):
        if given[stop - len(asked) : stop] == asked:
            return stop
    return 0


def opens_a_chat(answer: Chat) -> bool:
    """Tell whether an answer's messages begin as a whole chat does."""
    return bool(answer.messages) and answer.messages[0]["role"] in ("system", "developer", "user")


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
    rests = [rest for answer in answers if (rest := _after_prompt(question.strip(), answer))]
    if len(rests) < len(answers) or len(question.strip()) < _TELLING_CHARS:
        return answers
    # "The capital of Peru" may be answered by "The capital of Peru is Lima."
    if question.strip()[-1].isalnum() and not all(rest.lstrip(" ").startswith("\n") for rest in rests):
        return answers
    return [rest.lstrip() for rest in rests]


def _after_prompt(prompt: str, answer: str) -> str | None:
    """Give what follows the prompt in an answer that begins with it and goes on, or else None."""
    words = prompt.strip()
    if not words or not answer.lstrip().startswith(words):
        return None
    rest = answer.lstrip()[len(words) :]
    separator = prompt[len(prompt.rstrip()) :]
    restates_it = bool(separator) and rest.startswith(tuple(f"{_SENTENCE_ENDS},;:"))  # "Hello\n", then "Hello!"
    if not rest.strip() or restates_it:
        return None
    splits_a_word = (words[-1] + rest[0]).isalnum() and rest[0].isascii()
    if splits_a_word and len(words) < _TELLING_CHARS:
        return None
    return rest.removeprefix(separator)


def run_together(prompt: str, answer: str, is_question: bool) -> bool:
    """Tell whether two strings were not written to be joined as they are: nothing would part their sentences.

    `is_question` says that the data does not call the first one a prompt. Then a lack of white space is enough.
    """
    if not prompt or not answer or prompt[-1].isspace() or answer[0].isspace() or _after_prompt(prompt, answer):
        return False
    ends_a_sentence = prompt.rstrip("\"')”")[-1:] in _SENTENCE_ENDS
    return is_question or ends_a_sentence or (prompt[-1].isalnum() and answer[0].isupper())
