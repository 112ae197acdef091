"""Rows of several segments; and a chat as such a row, so that each turn has the context that it has at inference."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from packing.core.tokens import Documents, Problem, offsets_of, sums
from packing.formats.chat import Rendered, RowEncoder, TurnFinder
from packing.formats.conversation import Chat
from packing.formats.placeholders import Measured
from packing.formats.reasoning import REASONING
from packing.sources.base import BadRow


def in_segments(encoder: RowEncoder, rows: list[list[Rendered] | Problem], images: Measured | None) -> Documents:
    """One document for each row. The column `breaks` is true where a further segment of it begins."""
    parts: list = [[each] if isinstance(each, Problem) else each for each in rows]
    segments = encoder.documents([each for row in parts for each in row], images)
    if len(segments) == len(rows):
        return segments
    edges = offsets_of(np.array(list(map(len, parts))))
    row = np.repeat(np.arange(len(rows)), np.diff(edges)).tolist()
    breaks = np.zeros(len(segments.ids), bool)
    breaks[np.delete(segments.offsets[:-1], edges[:-1])[np.delete(segments.lengths, edges[:-1]) > 0]] = True
    omitted: dict[int, tuple[str, ...]] = {}
    for index, what in segments.omitted.items():
        omitted[row[index]] = tuple(sorted({*omitted.get(row[index], ()), *what}))
    columns = segments.token_columns | {"breaks": breaks}
    documents = Documents(segments.ids, sums(segments.lengths, edges), columns, omitted=omitted)
    return documents.without({row[index]: problem for index, problem in segments.problems.items()})


def segments_of(encoder: RowEncoder, chat: Chat) -> list[Rendered]:
    """Under `auto`, several only where the whole chat would lose reasoning and they do not."""
    finder = encoder.finder(chat)
    if encoder.reasoning == "each_turn":
        return _turn_by_turn(finder, chat)
    whole = finder(chat)
    if encoder.reasoning == "auto" and encoder.targets != "all" and REASONING in whole.omitted:
        with suppress(BadRow):  # the template may not take a part of the chat
            segments = _turn_by_turn(finder, chat)
            if not any(REASONING in each.omitted for each in segments):
                return segments
    return [whole]


def _turn_by_turn(finder: TurnFinder, chat: Chat) -> list[Rendered]:
    """The chat is rendered up to each answer. A new segment begins only where that does not extend the last."""
    answers = [index for index, each in enumerate(chat.messages) if each["role"] == "assistant"]
    answers = answers[-1:] if finder.targets == "last_turn" else answers
    stops = {index + 1 for index in answers if index >= chat.context and chat.weights[index]} | {len(chat.messages)}
    segments: list[Rendered] = []
    context = chat.context
    for stop in sorted(stops):
        so_far = {key: getattr(chat, key)[:stop] for key in ("messages", "weights", "asked_for")}
        rendered, context = finder(replace(chat, **so_far, context=context)), stop
        if segments and (joined := _extended(segments[-1], rendered)):
            segments[-1] = joined
        elif rendered.turns or not segments:
            segments.append(rendered)
    return segments


def _extended(before: Rendered, after: Rendered) -> Rendered | None:
    turns = [span for span in before.turns if span != before.closing]
    if not after.text.startswith(before.text[: max((stop for _, stop in turns), default=0)]):
        return None
    weighed = tuple(each for each in before.weighed if each[0] != before.closing)
    omitted = tuple(sorted({*before.omitted, *after.omitted}))
    return replace(after, turns=turns + after.turns, weighed=weighed + after.weighed, omitted=omitted)
