"""Rows that take several packs: noting which pack has which of their tokens, and leaving a branch what is left."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from packing.core.documents import Documents
from packing.core.ragged import offsets_of
from packing.stream.cursor import BegunRow
from packing.stream.pack.packed_block import IN_NO_PACK, RowProgress
from packing.stream.pack.packers import Layout
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.blocks import Block


@dataclass(frozen=True)
class Remainders:
    """The documents of a block that have yet to be trained on, and where each lies among its row's tokens."""

    tokenized: Tokenized
    starts: np.ndarray  # [documents]
    stops: np.ndarray  # [documents]. They take in what data.overlong cuts off, which is never trained on by itself.
    row_lengths: np.ndarray  # [rows]: of the whole rows

    @classmethod
    def of(cls, block: Block, tokenized: Tokenized) -> "Remainders":
        """Take out of a block's documents the tokens that a branch's parent has trained on."""
        table = tokenized.segments
        row_starts = table.row_offsets[_rows_of_documents(tokenized)]
        edges = table.offsets[tokenized.bounds]
        whole = cls(tokenized, edges[:-1] - row_starts, edges[1:] - row_starts, table.row_lengths)
        # A row that now has another length, as under another chat template, is trained on whole.
        begun = {row: begun for row, begun in _begun_rows(block) if begun.length == whole.row_lengths[row]}
        return _leave_out_trained(whole, begun) if begun else whole

    def progress(self, block: Block, layout: Layout) -> RowProgress:
        """Note which pack of `layout` holds which tokens of the block's rows."""
        if not block.spans:
            return RowProgress()
        document = layout.document
        rows = _rows_of_documents(self.tokenized)[document]
        ordinals = block.ordinals[rows]
        packs = layout.pack

        piece_counts = np.bincount(ordinals, minlength=sum(block.spans))
        last_packs = np.zeros(len(piece_counts), np.int32)
        np.maximum.at(last_packs, ordinals, packs)
        last_packs[piece_counts == 0] = IN_NO_PACK  # it was dropped, and a branch with longer packs may keep it
        last_packs[block.ordinals[list(self.tokenized.segments.problems)]] = 0

        starts = self.starts[document] + layout.start
        ends_document = layout.start + layout.length == self.tokenized.kept[document]
        stops = np.where(ends_document, self.stops[document], starts + layout.length)
        pieces = np.stack([ordinals, self.row_lengths[rows], starts, stops], axis=1)
        leaves_row_unfinished = packs < last_packs[ordinals]
        return RowProgress(last_packs, pieces[leaves_row_unfinished], packs[leaves_row_unfinished])


def _rows_of_documents(tokenized: Tokenized) -> np.ndarray:
    return tokenized.segments.rows[tokenized.bounds[:-1]]


def _begun_rows(block: Block) -> Iterator[tuple[int, BegunRow]]:
    """Yield those of the block's rows that a branch's parent had begun, each with its index among them all."""
    bookmarks = block.address.bookmarks
    if not any(bookmark.begun for bookmark in bookmarks):
        return
    row_of_ordinal = {ordinal: row for row, ordinal in enumerate(block.ordinals.tolist())}
    first_ordinals = accumulate(block.spans, initial=0)
    for bookmark, span, first_ordinal in zip(bookmarks, block.spans, first_ordinals, strict=False):
        for begun in bookmark.begun:
            if begun.row < span:
                yield row_of_ordinal[first_ordinal + begun.row], begun


class _Piece(NamedTuple):
    segment: int
    start: int  # within the segment
    length: int


class _Document(NamedTuple):
    original: int  # the document of the whole row that it is, or is a part of
    pieces: list[_Piece]  # its segments
    kept: int
    start: int  # these two are as in `Remainders`
    stop: int


def _leave_out_trained(whole: Remainders, begun: dict[int, BegunRow]) -> Remainders:
    """Replace each document of the begun rows by its untrained parts.

    The length policy has been applied to the whole documents, so it does not mistake the rest of one for a short one.
    """
    tokenized = whole.tokenized
    table = tokenized.segments
    documents: list[_Document] = []
    document_bounds = np.append(np.flatnonzero(tokenized.opens_row), len(tokenized.kept)).tolist()
    for row in range(len(table)):
        originals = range(document_bounds[row], document_bounds[row + 1])
        rest = [part for original in originals for part in _untrained_parts(whole, original, begun.get(row))]
        if not rest:  # every row has a segment
            rest = [_Document(originals[0], [_Piece(int(table.row_bounds[row]), 0, 0)], kept=0, start=0, stop=0)]
        documents += rest

    segments, starts, lengths = np.array([piece for document in documents for piece in document.pieces], np.int64).T
    pieces = table.take_pieces(segments, starts, lengths)
    rest_table = Documents(
        pieces.ids, pieces.lengths, pieces.examples, pieces.columns, table.rows[segments], table.problems, table.omitted
    )
    rest_tokenized = tokenized.with_documents(
        rest_table,
        bounds=offsets_of(np.array([len(document.pieces) for document in documents])),
        originals=np.array([document.original for document in documents]),
        kept=np.array([document.kept for document in documents], np.int64),
    )
    return replace(
        whole,
        tokenized=rest_tokenized,
        starts=np.array([document.start for document in documents]),
        stops=np.array([document.stop for document in documents]),
    )


def _untrained_parts(whole: Remainders, original: int, begun: BegunRow | None) -> list[_Document]:
    """List the documents that are left of one. `begun` says what has been trained on of its row, if anything."""
    tokenized = whole.tokenized
    table = tokenized.segments
    segments = range(tokenized.bounds[original], tokenized.bounds[original + 1])
    kept = int(tokenized.kept[original])
    start = int(whole.starts[original])
    stop = int(whole.stops[original])
    if begun is None or begun.untrained(start, stop) == [(start, stop)]:
        pieces = [_Piece(segment, 0, int(table.lengths[segment])) for segment in segments]
        return [_Document(original, pieces, kept, start, stop)]

    if len(segments) == 1:
        parts = []
        for part_start, part_stop in begun.untrained(start, start + kept):
            piece = _Piece(segments[0], part_start - start, part_stop - part_start)
            stop_with_cut = stop if part_stop == start + kept else part_stop
            parts.append(_Document(original, [piece], piece.length, part_start, stop_with_cut))
        return parts

    # Examples that go into one pack stay together.
    pieces = []
    segment_start = start
    for segment in segments:
        segment_stop = segment_start + int(table.lengths[segment])
        for part_start, part_stop in begun.untrained(segment_start, segment_stop):
            pieces.append(_Piece(segment, part_start - segment_start, part_stop - part_start))
        segment_start = segment_stop
    if not pieces or not kept:
        return []
    if len(pieces) == 1:  # `wrap` may cut it, and its parts' places are then counted from its own start
        ((start, stop),) = begun.untrained(start, stop)
    return [_Document(original, pieces, sum(piece.length for piece in pieces), start, stop)]
