"""A chat as several segments, so that each turn has the context that it has at inference.

Many templates drop the reasoning of all turns but the last. Such a chat is rendered once for each answer.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.formats.chat.conversation import Chat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import Measured
from packing.formats.chat.reasoning import REASONING
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_finder import TurnFinder
from packing.sources.records import BadRow

# Rendering a chat once for each answer takes time, and gives tokens, in the square of its length.
MAX_ANSWERS = 256
MAX_CHARS = 50_000_000  # of the messages, in all those renderings together


def tokenize_segments(encoder: RowEncoder, rows: list[list[Rendered] | Problem], images: Measured | None) -> Documents:
    """Tokenize rows of one segment or more. Each segment is an example of its own."""
    segments: list[Rendered | Problem] = []
    counts = []
    for row in rows:
        row_segments = [row] if isinstance(row, Problem) else row
        segments += row_segments
        counts.append(len(row_segments))
    documents = encoder.documents(segments, images)
    return documents if len(segments) == len(rows) else documents.merge_rows(np.array(counts))


def segments_of(encoder: RowEncoder, chat: Chat) -> list[Rendered]:
    """Render a chat as one segment or more, as data.reasoning says.

    Under `auto` it is divided only if the whole chat would lose reasoning, and the segments do not.
    """
    finder = encoder.finder_for(chat)
    if encoder.reasoning == "each_turn":
        _refuse_long_chat(finder, chat)
        return _render_turn_by_turn(finder, chat)
    whole = finder(chat)
    if encoder.reasoning == "auto" and encoder.targets != "all" and REASONING in whole.omitted:
        _refuse_long_chat(finder, chat)
        with suppress(BadRow):  # the template may not take a part of the chat
            segments = _render_turn_by_turn(finder, chat)
            if not any(REASONING in segment.omitted for segment in segments):
                return segments
    return [whole]


def _stops(finder: TurnFinder, chat: Chat) -> list[int]:
    """List how many messages each rendering has: those up to each answer that is trained on, and all."""
    answers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if finder.targets == "last_turn":
        answers = answers[-1:]
    stops = {number + 1 for number in answers if number >= chat.context and chat.weights[number]}
    return sorted({*stops, len(chat.messages)})


def _refuse_long_chat(finder: TurnFinder, chat: Chat) -> None:
    stops = _stops(finder, chat)
    chars_so_far = np.cumsum([len(message["content"]) for message in chat.messages])
    chars = int(chars_so_far[np.array(stops) - 1].sum())
    if len(stops) > MAX_ANSWERS or chars > MAX_CHARS:
        limits = f"{MAX_ANSWERS} answers or {MAX_CHARS:,} characters"
        raise BadRow(
            f"a chat that is rendered for each answer is over the limit of {limits}",
            f"it takes {len(stops):,} and {chars:,}; data.reasoning=last_turn or drop renders it once",
        )


def _render_turn_by_turn(finder: TurnFinder, chat: Chat) -> list[Rendered]:
    """Render the chat up to each answer. A new segment begins only where that text does not extend the previous one."""
    segments: list[Rendered] = []
    context = chat.context  # what an earlier segment has trained on is only context in the next
    for stop in _stops(finder, chat):
        chat_so_far = replace(
            chat,
            messages=chat.messages[:stop],
            weights=chat.weights[:stop],
            asked_for=chat.asked_for[:stop],
            context=context,
        )
        rendered = finder(chat_so_far)
        context = stop
        if segments and (joined := _join_if_extending(segments[-1], rendered)):
            segments[-1] = joined
        elif rendered.turns or not segments:
            segments.append(rendered)
    return segments


def _join_if_extending(earlier: Rendered, later: Rendered) -> Rendered | None:
    """Give `later` with the turns of both, if its text begins with all that `earlier` trains on. Or give None."""
    turns = [span for span in earlier.turns if span != earlier.closing]
    last_stop = max((stop for _, stop in turns), default=0)
    if not later.text.startswith(earlier.text[:last_stop]):
        return None
    weighted = tuple((span, weight) for span, weight in earlier.weighted if span != earlier.closing)
    omitted = tuple(sorted({*earlier.omitted, *later.omitted}))
    return replace(later, turns=turns + later.turns, weighted=weighted + later.weighted, omitted=omitted)
