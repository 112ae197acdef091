"""Giving each prompt another prompt's answer, for KTO's estimate of the KL.

As in TRL, each example takes the answer of the one before it, and the first takes the last's. The order is that of the
rows in their sources, so it does not depend on packs, ranks or micro-batches. But where prompts repeat, all first
answers come before all second ones, and so on: otherwise a prompt would get an answer of its own.

Training does this within a step. `score` does it within a block, and stores the answers with their log-probabilities.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from packing.core.columns import (
    IMAGE_KEYS,
    LABELS,
    MISMATCHED_IDS,
    MISMATCHED_LABELS,
    MISMATCHED_LOG_PROBS,
    ORIGINS,
    STORED_REFERENCE,
    Column,
    Columns,
)
from packing.core.segments import SegmentTable
from packing.core.tokens import IGNORE, Packs


@dataclass(frozen=True)
class Answer:
    """A segment's tokens from its first target to its last."""

    ids: np.ndarray
    labels: np.ndarray
    reference: np.ndarray  # each token's log-probability after its new prompt, or 0 if `score` has not given that

    def cut(self, tokens: int) -> "Answer":
        return Answer(self.ids[:tokens], self.labels[:tokens], self.reference[:tokens])


NO_ANSWER = Answer(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32))


@dataclass(frozen=True)
class _Offer:
    """What the ranks tell each other of an example."""

    origin: tuple[int, int, int]
    prompt_digest: int
    answer: Answer


def exchange_answers(
    tables: Sequence[SegmentTable],
    gather: Callable[[list[_Offer]], list[list[_Offer]]] = lambda offers: [offers],
    rank: int = 0,
) -> list[Answer]:
    """Return another's answer for each segment of these tables. One with no target gets `NO_ANSWER`.

    With `gather`, which gives every rank's value, the answers pass between the ranks, and all of them call this.
    """
    offer_of_segment = [_offer_of(table, segment) for table in tables for segment in range(len(table.lengths))]
    offers_by_rank = gather([offer for offer in offer_of_segment if offer])
    offers = [offer for rank_offers in offers_by_rank for offer in rank_offers]
    order = _order_of(offers)
    donors = dict(zip(order, order[-1:] + order[:-1], strict=True))
    first = sum(len(rank_offers) for rank_offers in offers_by_rank[:rank])
    received = (offers[donors[number]].answer for number in range(first, len(offers)))
    return [next(received) if offer else NO_ANSWER for offer in offer_of_segment]


def after_prompts(micro_batches: Sequence[Packs], answers: Sequence[Answer], seq_len: int) -> Packs | None:
    """Put each segment's prompt before its answer, cut to `seq_len`, as a pack. None if there is no answer at all.

    A new segment's `row` in `ORIGINS` is the number of its answer.
    """
    segments = [(packs, segment) for packs in micro_batches for segment in range(len(packs.lengths))]
    joined = []
    for number, ((packs, segment), answer) in enumerate(zip(segments, answers, strict=True)):
        if len(answer.ids):
            pack = _after_prompt(packs, segment, answer, seq_len)
            pack.columns[ORIGINS]["row"] = number
            joined.append(pack)
    return Packs.join(joined) if joined else None


def answers_as_columns(answers: Sequence[Answer]) -> Columns:
    """Make the columns in which each segment carries its mismatched answer."""
    width = max((len(answer.ids) for answer in answers), default=0)

    def padded(column: Column, lists: list[np.ndarray]) -> np.ndarray:
        values = np.full((len(lists), width), column.fill, column.dtype)
        for line, items in zip(values, lists, strict=True):
            line[: len(items)] = items
        return values

    return {
        MISMATCHED_IDS: padded(MISMATCHED_IDS, [answer.ids for answer in answers]),
        MISMATCHED_LABELS: padded(MISMATCHED_LABELS, [answer.labels for answer in answers]),
        MISMATCHED_LOG_PROBS: padded(MISMATCHED_LOG_PROBS, [answer.reference for answer in answers]),
    }


def carried_answers(tables: Sequence[SegmentTable]) -> list[Answer]:
    """Read what `answers_as_columns` has made, for each segment of these tables."""
    answers = []
    for table in tables:
        columns = (table.column(column) for column in (MISMATCHED_IDS, MISMATCHED_LABELS, MISMATCHED_LOG_PROBS))
        for ids, labels, reference in zip(*columns, strict=True):
            answers.append(Answer(ids, labels, reference).cut(int((ids != MISMATCHED_IDS.fill).sum())))
    return answers


def _split_at_answer(table: SegmentTable, segment: int) -> tuple[slice, slice] | None:
    """Return where a segment's prompt and its answer lie among the table's tokens. None if it has no target."""
    start, stop = table.offsets[segment : segment + 2]
    targets = start + np.flatnonzero(table.labels[start:stop] != IGNORE)
    if not len(targets):
        return None
    return slice(start, targets[0]), slice(targets[0], targets[-1] + 1)


def _offer_of(table: SegmentTable, segment: int) -> _Offer | None:
    parts = _split_at_answer(table, segment)
    if parts is None:
        return None
    in_prompt, in_answer = parts
    ids = table.ids[in_answer]
    answer = Answer(ids, table.labels[in_answer], reference=np.zeros(len(ids), np.float32))
    digest = xxhash.xxh3_64(table.ids[in_prompt].astype(np.int64).tobytes())
    if IMAGE_KEYS in table.columns:
        image_keys = table.columns[IMAGE_KEYS]
        digest.update(image_keys[in_prompt][image_keys[in_prompt] != 0].tobytes())
        if (later_images := np.flatnonzero(image_keys[in_answer])).size:  # their pixels stay on this rank
            answer = answer.cut(later_images[0])
    return _Offer(table.origins[segment].item(), digest.intdigest(), answer)


def _order_of(offers: list[_Offer]) -> list[int]:
    """Return the offers' numbers, in the order in which each passes its answer to the next."""

    def place_in_sources(number: int) -> tuple:
        offer = offers[number]
        return offer.origin, offer.prompt_digest, offer.answer.ids.tolist(), offer.answer.labels.tolist()

    in_row_order = sorted(range(len(offers)), key=place_in_sources)
    seen: Counter[int] = Counter()
    rounds = {}
    for number in in_row_order:
        rounds[number] = seen[offers[number].prompt_digest]
        seen[offers[number].prompt_digest] += 1
    return sorted(in_row_order, key=rounds.__getitem__)


def _after_prompt(packs: Packs, segment: int, answer: Answer, seq_len: int) -> Packs:
    parts = _split_at_answer(packs, segment)
    assert parts, "a segment with no target gets no answer"
    in_prompt, _ = parts
    prompt_tokens = in_prompt.stop - in_prompt.start
    answer = answer.cut(seq_len - prompt_tokens)
    ids = np.append(packs.ids[in_prompt], answer.ids)
    labels = np.append(packs.columns[LABELS][in_prompt], answer.labels)
    pack = Packs.of(ids, labels, np.array([len(ids)]))
    pack = pack.with_columns({STORED_REFERENCE: np.pad(answer.reference, (prompt_tokens, 0))})
    if not packs.images:
        return pack
    image_keys = np.pad(packs.columns[IMAGE_KEYS][in_prompt], (0, len(answer.ids)))
    return pack.with_columns({IMAGE_KEYS: image_keys}).with_images(packs.images)
