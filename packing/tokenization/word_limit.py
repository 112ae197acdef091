"""Finding texts with a word so long that tokenizing it would stall the stream."""

import re

from packing.core.problems import Problem

MAX_WORD_CHARS = 10_000_000  # byte-pair encoding takes seconds on a word of this length, and grows faster than it

_WORD_OR_GAP = re.compile(r"\S+|\s+")


def find_long_words(texts: list[str]) -> dict[int, Problem]:
    """Return a problem, by its index, for each text with a word or a run of white space that is over the limit."""
    problem = Problem(f"the text has a word or a gap of over {MAX_WORD_CHARS:,} characters")
    return {row: problem for row, text in enumerate(texts) if len(text) > MAX_WORD_CHARS and _has_long_word(text)}


def _has_long_word(text: str) -> bool:
    # A word over the limit covers a multiple of the limit, so only the words at those places need measuring.
    for place in range(MAX_WORD_CHARS, len(text), MAX_WORD_CHARS):
        forward = _first_word_length(text[place : place + MAX_WORD_CHARS + 1])
        backward = _first_word_length(text[place - MAX_WORD_CHARS : place + 1][::-1])
        if forward + backward - 1 > MAX_WORD_CHARS:  # both have counted the character at `place`
            return True
    return False


def _first_word_length(text: str) -> int:
    word = _WORD_OR_GAP.match(text)
    return word.end() if word else 0
