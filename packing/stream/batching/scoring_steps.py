"""Cutting packed blocks into the steps of `score`, which saves its progress a whole block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from packing.core.mismatched import NO_ANSWER, Answer, answers_as_columns, exchange_answers
from packing.core.tokens import Packs
from packing.stream.batching.steps import GlobalStep, StepInfo
from packing.stream.cursor import Cursor, add_counts
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.spec import StreamSpec


def cut_scoring_steps(
    spec: StreamSpec, blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: int
) -> Iterator[GlobalStep]:
    """Cut one epoch into steps, from the beginning of the cursor's block.

    A step's cursor stands after the last block whose packs all lie in that step or in earlier ones.
    """
    pieces: list[Packs] = []
    free_packs = packs_per_step
    counts = cursor.counts

    def make_step() -> GlobalStep:
        packs = Packs.join(pieces)
        return GlobalStep(StepInfo.of(packs, len(spec.names), epoch=1, digest="", cursor=cursor), packs)

    for block in blocks:
        answers = _mismatched_answers(block.packs, spec.reading.mismatched_sources)
        next_pack = 0
        while next_pack < len(block.packs):
            if not free_packs:  # a full step has waited until now, since the last one must carry the epoch's end
                yield make_step()
                pieces = []
                free_packs = packs_per_step
            piece = block.packs.slice(next_pack, next_pack + free_packs)
            if answers:
                first = block.packs.bounds[next_pack]
                piece = piece.with_columns(answers_as_columns(answers[first : first + len(piece.lengths)]))
            pieces.append(piece)
            next_pack += len(piece)
            free_packs -= len(piece)
        counts = add_counts(counts, block.counts)
        if not block.following.part:  # a block with images comes in parts
            cursor = replace(cursor, address=block.following, counts=counts)

    if pieces:
        yield make_step()
    else:
        spec.require_yield(counts)


def _mismatched_answers(packs: Packs, sources: tuple[int, ...]) -> list[Answer] | None:
    """Exchange the answers among a block's segments of these sources. The block's other segments get none."""
    if not sources or not len(packs):
        return None
    segments = np.flatnonzero(np.isin(packs.origins["source"], sources))
    if not len(segments):
        return None
    table = packs.take_pieces(segments, 0, packs.lengths[segments])
    received = dict(zip(segments.tolist(), exchange_answers([table]), strict=True))
    return [received.get(segment, NO_ANSWER) for segment in range(len(packs.lengths))]
