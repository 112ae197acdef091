"""From blocks of rows to blocks of packs. Nothing carries over between blocks, so a retry gives the same bytes."""

import importlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from packing.core import seeded
from packing.core.image_spans import IMAGE_KEYS
from packing.core.tokens import IGNORE, REJECTED, SOURCE_IDS, WEIGHTS, Packs, offsets_of, ranges
from packing.stream.cursor import Address, Counts, Cursor
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.decoding import decoded, parts_of
from packing.stream.pack.fitting import with_pairs_cut
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.pack.packers import Layout, even_paces, lay_out, split
from packing.stream.pack.row_tokenizer import RowTokenizer, Tokenized
from packing.stream.read.blocks import Block
from packing.stream.spec import StreamSpec
from packing.tokenization.encoder import Encoder


class BlockPacker:
    def __init__(self, spec: StreamSpec) -> None:
        self.spec, self.config, self.sources = spec, spec.config, spec.sources
        cache = TokenCache.at(spec.config.cache_dir) if spec.config.cache_dir else None
        self.tokenize = RowTokenizer(
            spec.packing, spec.sources, Encoder(spec.tokenizer), spec.templates, cache, spec.processor
        )

    def __call__(self, block: Block, singles: int = 0) -> PackedBlock:
        return self.pack(block, self.tokenize(block.chunks), singles)

    def finished(self, packed: PackedBlock) -> Iterator[PackedBlock]:
        """The block itself; or where the stream has images, its parts, decoded."""
        return (decoded(self.spec, each) for each in parts_of(packed)) if self.spec.processor else iter([packed])

    def pack(self, block: Block, rows: Tokenized, singles: int = 0) -> PackedBlock:
        """The first `singles` segments of the seeded order get a pack each, and the rest are packed."""
        config, key = self.config, block.address.key
        order = np.arange(len(rows.kept))
        if config.shuffle:
            order = seeded.permutation(len(order), config.seed, "documents", *key)
        else:  # a block has one source after another
            order = np.argsort(even_paces(rows.kept + 1, rows.origins["source"] * config.weighted), kind="stable")
        lengths = np.where(rows.prepacked, 0, rows.kept)[order]
        alone = split(lengths if singles else lengths[:0], config.seq_len)
        alone = alone.reorder(np.arange(min(singles, len(alone))))
        taken = np.bincount(alone.document, alone.length, len(lengths)).astype(np.int64)
        # `wrap` would cut an example or an image in two, so those are laid out beside it.
        whole = rows.segmented | (rows.documents.image_counts > 0)
        apart = (whole & (config.packer == "wrap"))[order] * (lengths - taken)
        layout = lay_out(lengths - taken - apart, config.seq_len, config.packer)
        layout = replace(layout, start=layout.start + taken[layout.document])
        if whole.any():
            layout += lay_out(apart, config.seq_len, "in_order") + split(
                (rows.kept * rows.prepacked)[order], config.seq_len
            )
        if config.shuffle and len(layout):
            layout = layout.reorder(seeded.permutation(len(layout), config.seed, "packs", *key))
            phases = seeded.fractions(np.arange(5 * len(self.sources)), config.seed, "phases", *key)
            sources = rows.origins["source"][order]
            layout = _interleave(layout, sources, len(self.sources), phases)
        layout = alone + layout
        cut = rows.paired & (rows.kept > 0) & (rows.kept < rows.documents.lengths)
        fitting = replace(rows, documents=with_pairs_cut(rows.documents, cut, config.seq_len))
        packs = _fill(layout, order[layout.document], fitting)
        first_packs = np.full(sum(block.spans), len(packs), np.int32)
        if block.spans:
            ordinals = block.ordinals[rows.opens_row.cumsum() - 1][order[layout.document]]
            np.minimum.at(first_packs, ordinals, np.repeat(np.arange(len(layout)), np.diff(layout.bounds)))
            first_packs[first_packs == len(packs)] = 0  # skipped, or in no pack
        packed = (block.address, block.following, packs, self._count(rows, packs))
        return PackedBlock(*packed, singles, singles - len(alone), block.spans, first_packs)

    def _count(self, rows: Tokenized, packs: Packs) -> tuple[Counts, ...]:
        lengths, kept, problems = rows.documents.lengths, rows.kept, rows.documents.problems
        bad, unused = np.zeros((2, len(kept)), bool)
        bad[rows.documents.bad_rows()] = unused[list(problems)] = True
        dropped = (kept == 0) & ~unused
        # These two come from the packs themselves, so that the account can show a token that was lost.
        tokens, targets = (
            np.bincount(packs.origins["source"], each, len(self.sources)).astype(np.int64).tolist()
            for each in (packs.lengths, packs.segment_targets)
        )
        counts = []
        for source in range(len(self.sources)):
            in_source = rows.origins["source"] == source
            skipped = np.flatnonzero(in_source & bad).tolist()
            omitted = [each for row, some in rows.documents.omitted.items() if in_source[row] for each in some]
            counts.append(
                Counts(
                    rows=int((in_source & rows.opens_row).sum()),
                    skipped_rows=len(skipped),
                    filtered_rows=int((in_source & unused & ~bad).sum()),
                    cache_hits=int((in_source & (rows.cached > 0)).sum()),
                    cache_misses=int((in_source & (rows.cached < 0)).sum()),
                    dropped_rows=int((in_source & dropped).sum()),
                    truncated_rows=int((in_source & (kept > 0) & (kept < lengths)).sum()),
                    split_rows=int((in_source & (kept > self.config.seq_len)).sum()),
                    input_tokens=int(lengths[in_source].sum()),
                    tokens=tokens[source],
                    truncated_tokens=int((lengths - kept)[in_source & ~dropped].sum()),
                    dropped_tokens=int(lengths[in_source & dropped].sum()),
                    target_tokens=targets[source],
                    skipped_by_reason=dict(Counter(problems[row].reason for row in skipped)),
                    omitted=dict(Counter(omitted)),
                    skipped_examples=[
                        f"{self.tokenize.where(rows.origins[row])}: {problems[row]}" for row in skipped[:5]
                    ],
                )
            )
        return tuple(counts)


def _interleave(layout: Layout, document_sources: np.ndarray, sources: int, phases: np.ndarray | None) -> Layout:
    """Order packs so that every prefix has about the block's share of each source."""
    if sources == 1:
        return layout
    tokens = np.zeros((len(layout), sources), np.int64)
    pack = np.repeat(np.arange(len(layout)), np.diff(layout.bounds))
    np.add.at(tokens, (pack, document_sources[layout.document]), layout.length)
    sizes = tokens.sum(axis=1)
    kinds = 5 * tokens.argmax(axis=1) + 4 * tokens.max(axis=1) // sizes  # the main source, and its part in quarters
    return layout.reorder(
        np.argsort(even_paces(sizes, kinds, None if phases is None else phases[kinds]), kind="stable")
    )


def _fill(layout: Layout, document: np.ndarray, rows: Tokenized) -> Packs:
    """Copy the tokens and their columns into place."""
    start, length, bounds, continues = layout.start, layout.length, layout.bounds, {}
    if rows.segmented.any():  # an example was laid out as one piece, and now becomes its segments
        ends, offsets, edges = rows.documents.ends, rows.documents.offsets, offsets_of(length)
        first, stop = (np.searchsorted(ends, offsets[document + each], side="right") for each in (0, 1))
        counts = (stop - first) * rows.segmented[document]
        cuts = np.union1d(edges, ends[ranges(first, counts)] + np.repeat(edges[:-1] - offsets[document], counts))
        piece = np.searchsorted(edges, cuts[:-1], side="right") - 1
        within = cuts[:-1] - edges[piece]
        document, start, length = document[piece], start[piece] + within, np.diff(cuts)
        bounds = np.searchsorted(cuts, edges[bounds])
        later = (within > 0) & rows.bound[document]
        if REJECTED in rows.documents.token_columns:  # pairs that were packed before
            later |= rows.documents.token_columns[REJECTED][offsets[document] + start]
        if later.any():
            continues = {"continues": later}
    columns = {name: each for name, each in rows.documents.token_columns.items() if name != "marks"}
    packs = Packs(**replace(rows.documents, token_columns=columns).pieces(document, start, length), bounds=bounds)
    if SOURCE_IDS in columns:
        packs.segment_columns[SOURCE_IDS] = packs.token_columns.pop(SOURCE_IDS)[packs.offsets[:-1]]
    if "labels" not in columns:
        packs.token_columns["labels"] = packs.ids.copy()
    packs.labels[packs.offsets[:-1]] = IGNORE
    if WEIGHTS in columns:  # like every token that is no target, so that packs which are read back have one digest
        packs.token_columns[WEIGHTS][packs.offsets[:-1]] = 1
    packs.segment_columns.update(continues)
    return packs.with_images(rows.images if IMAGE_KEYS in columns else {})


Blocks = Generator[PackedBlock, None, None]


def in_stages(spec: StreamSpec, cursor: Cursor, packed_from: Callable[[Address, int], Blocks]) -> Blocks:
    """The blocks from the cursor's on. `packed_from` gives them from an address, and the packs of one document due.

    Only tokenizing shows which block crosses the end of a stage. That one is made again, shorter, and so are all that
    had been prepared after it.
    """
    address, singles, tokens, pack, turns = cursor.address, cursor.singles, cursor.tokens, cursor.pack, spec.plan.turns
    while True:
        with closing(packed_from(address, singles)) as blocks:
            for block in blocks:
                at, size = block.address, len(block.packs.ids) - int(block.packs.pack_offsets[pack])
                begins = not pack and not at.part and at.turn_in is None
                if begins and at.stage < len(turns) and tokens + size + block.later_tokens > turns[at.stage]:
                    address, singles = replace(at, turn_in=max(turns[at.stage] - tokens, 0)), block.singles
                    break
                yield block
                tokens, pack = tokens + size, 0
            else:
                return


def __getattr__(name: str) -> Any:  # TEMPORARY: `steps_from` and `local_blocks` are in packing.stream.local
    if name not in ("steps_from", "local_blocks"):
        raise AttributeError(name)
    return getattr(importlib.import_module("packing.stream.local"), name)
