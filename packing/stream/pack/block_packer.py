"""From blocks of rows to blocks of packs. Nothing carries over between blocks, so a retry gives the same bytes."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from packing.core import seeded
from packing.core.columns import ANSWER_ENDS, IMAGE_KEYS, LABELS, LOSS_WEIGHTS, PLACES, RECORD_NUMBERS, SHARED_TOKENS
from packing.core.ragged import offsets_of, ranges
from packing.core.tokens import IGNORE, Packs
from packing.sources.base import digest_of
from packing.storage.location import Location
from packing.stream.cursor import Address, Counts, Cursor
from packing.stream.pack.bundles import Bundles, bundle
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.decoding import decode_part, split_into_parts
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.pack.packers import Layout, even_paces, lay_out, split
from packing.stream.pack.remainders import Remainders
from packing.stream.pack.row_outcomes import RowOutcomes
from packing.stream.pack.row_tokenizer import RowTokenizer
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.blocks import Block
from packing.stream.spec import StreamSpec
from packing.tokenization.encoder import Encoder

Blocks = Generator[PackedBlock, None, None]

_KINDS_PER_SOURCE = 5  # a pack's main source has 0, 1, 2, 3 or 4 whole quarters of its tokens
_SKIPPED_EXAMPLES = 5  # bad rows that are named, for each source


class BlockPacker:
    """Tokenizes and packs one block at a time."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.reading = spec.reading
        self.packing = spec.packing
        self.tokenize = RowTokenizer(
            self.packing,
            spec.sources,
            Encoder(spec.tokenizer),
            spec.templates,
            cache=TokenCache.at(self.reading.cache_dir) if self.reading.cache_dir else None,
            processor=spec.processor,
        )

    def __call__(self, block: Block, singles: int = 0) -> PackedBlock:
        return self.pack(block, self.tokenize(block.chunks), singles)

    def finished(self, packed: PackedBlock) -> Iterator[PackedBlock]:
        """Give what goes on to the steps: the block itself, or in a stream with images its parts, decoded."""
        if not self.spec.processor:
            return iter([packed])
        return (decode_part(self.spec, part) for part in split_into_parts(packed))

    def pack(self, block: Block, tokenized: Tokenized, singles: int = 0) -> PackedBlock:
        """Pack a block's documents. The first `singles` segments of the seeded order get a pack each."""
        remainders = Remainders.of(block, tokenized)
        tokenized = remainders.tokenized
        order = self._document_order(block, tokenized)
        single_packs = self._lay_out_singles(tokenized, order, singles)
        bundles = bundle(tokenized, self.packing, alone=single_packs.document)

        layout = bundles.with_members(self._lay_out_rest(tokenized, bundles, order, single_packs))
        if self.reading.shuffle and len(layout):
            layout = self._shuffle_packs(block, layout, tokenized.origins["source"])
        layout = bundles.with_members(single_packs) + bundles.with_parts_adjacent(layout)

        block_number = block.address.block if self.reading.for_scoring else None
        packs = copy_into_packs(tokenized, layout, bundles.shared, block_number)
        outcomes = _row_outcomes(tokenized)
        packed = PackedBlock(
            address=block.address,
            following=block.following,
            packs=packs,
            counts=self._count(tokenized, outcomes, packs),
            singles=singles,
            singles_after=singles - len(single_packs),
            spans=block.spans,
            progress=remainders.progress(block, layout),
            outcomes=outcomes,
            ordinals=block.ordinals,
            images_digest=_digest_images(packs),
        )
        return packed.count_free_tokens(self.packing.seq_len)

    def _document_order(self, block: Block, tokenized: Tokenized) -> np.ndarray:
        count = len(tokenized.kept)
        if self.reading.shuffle:
            return seeded.permutation(count, self.reading.seed, "documents", *block.address.key)
        if not self.reading.weighted:
            return np.arange(count)
        # A block has one source after another. Interleave them, each in its own order.
        return np.argsort(even_paces(tokenized.kept + 1, tokenized.origins["source"]), kind="stable")

    def _lay_out_singles(self, tokenized: Tokenized, order: np.ndarray, singles: int) -> Layout:
        """Give the first `singles` segments of `order` a pack each. The layout is one of rooms: see `Bundles`."""
        rooms = np.zeros(0, np.int64)
        if singles:
            bundles = bundle(tokenized, replace(self.packing, packer="none"))
            rooms = np.where(tokenized.prepacked, 0, bundles.rooms)[order]
        layout = split(rooms, self.packing.seq_len)
        layout = layout.take_packs(np.arange(min(singles, len(layout))))
        return replace(layout, document=order[layout.document])

    def _lay_out_rest(self, tokenized: Tokenized, bundles: Bundles, order: np.ndarray, single_packs: Layout) -> Layout:
        """Lay out all the rooms that `single_packs` has not taken."""
        seq_len = self.packing.seq_len
        # Until the end, the documents are numbered by their place in `order`.
        rooms = bundles.rooms[order]
        prepacked = tokenized.prepacked[order]
        taken = np.bincount(single_packs.document, single_packs.length, len(rooms)).astype(np.int64)[order]
        remaining = np.where(prepacked, 0, rooms) - taken

        # `wrap` would cut an image, a bundle or a document of several segments in two. So those are laid out beside it.
        set_aside = np.zeros_like(remaining)
        if self.packing.packer == "wrap":
            stays_whole = (tokenized.segment_counts > 1) | (tokenized.documents.image_counts > 0) | bundles.is_bundled
            set_aside = np.where(stays_whole[order], remaining, 0)

        layout = lay_out(remaining - set_aside, seq_len, self.packing.packer)
        layout = replace(layout, start=layout.start + taken[layout.document])
        if set_aside.any():
            layout += lay_out(set_aside, seq_len, "in_order")
        if prepacked.any():
            layout += split(np.where(prepacked, rooms, 0), 2 * seq_len)  # a pack of pairs may have that many
        return replace(layout, document=order[layout.document])

    def _shuffle_packs(self, block: Block, layout: Layout, document_sources: np.ndarray) -> Layout:
        """Shuffle the packs, and then order them so that every prefix has about the block's share of each source."""
        seed = self.reading.seed
        layout = layout.take_packs(seeded.permutation(len(layout), seed, "packs", *block.address.key))
        source_count = len(self.spec.sources)
        if source_count == 1:
            return layout

        tokens = np.zeros((len(layout), source_count), np.int64)
        np.add.at(tokens, (layout.pack, document_sources[layout.document]), layout.length)
        sizes = tokens.sum(axis=1)
        main_source = tokens.argmax(axis=1)
        quarters = 4 * tokens.max(axis=1) // sizes
        kinds = _KINDS_PER_SOURCE * main_source + quarters
        phases = seeded.fractions(np.arange(_KINDS_PER_SOURCE * source_count), seed, "phases", *block.address.key)
        return layout.take_packs(np.argsort(even_paces(sizes, kinds, phases[kinds]), kind="stable"))

    def _count(self, tokenized: Tokenized, outcomes: RowOutcomes, packs: Packs) -> tuple[Counts, ...]:
        """Account for the block's rows and tokens, by source."""
        documents = tokenized.documents
        # A row may have several documents. Each of these arrays has an entry for each row.
        first_documents = np.flatnonzero(tokenized.opens_row)
        is_bad = np.isin(first_documents, documents.bad_rows())
        has_problem = np.isin(first_documents, list(documents.problems))  # it is bad, or filtered out

        # These two come from the packs themselves, so that the account can show a token that was lost.
        source_count = len(self.spec.sources)
        packed_tokens = np.bincount(packs.origins["source"], packs.lengths, source_count)
        packed_targets = np.bincount(packs.origins["source"], packs.segment_targets, source_count)

        counts = []
        for source, row_counts in enumerate(outcomes.count(np.ones(len(first_documents), bool), source_count)):
            in_source = outcomes.sources == source
            skipped = first_documents[in_source & is_bad].tolist()
            source_counts = replace(
                row_counts,
                skipped_rows=len(skipped),
                filtered_rows=int((in_source & has_problem & ~is_bad).sum()),
                cache_hits=int((in_source & tokenized.cache_hit[first_documents]).sum()),
                cache_misses=int((in_source & tokenized.cache_miss[first_documents]).sum()),
                input_tokens=int(outcomes.lengths[in_source].sum()),
                tokens=int(packed_tokens[source]),
                target_tokens=int(packed_targets[source]),
                skipped_by_reason=dict(Counter(documents.problems[document].reason for document in skipped)),
                skipped_examples=[
                    f"{self.tokenize.where(tokenized.origins[document])}: {documents.problems[document]}"
                    for document in skipped[:_SKIPPED_EXAMPLES]
                ],
            )
            counts.append(source_counts)
        return tuple(counts)


def _row_outcomes(tokenized: Tokenized) -> RowOutcomes:
    """Sum up, for each row, what the length policy has made of its documents."""
    documents = tokenized.documents
    first_documents = np.flatnonzero(tokenized.opens_row)
    row_of_document = tokenized.opens_row.cumsum() - 1
    kept = np.bincount(row_of_document, tokenized.kept)
    omits: dict[str, np.ndarray] = {}
    for document, whats in documents.omitted.items():
        for what in whats:
            if what not in omits:
                omits[what] = np.zeros(len(first_documents), bool)
            omits[what][row_of_document[document]] = True
    return RowOutcomes(
        sources=tokenized.origins["source"][first_documents],
        lengths=np.bincount(row_of_document, documents.lengths),
        kept=kept,
        is_split=np.bincount(row_of_document, tokenized.is_split) > 0,
        is_dropped=(kept == 0) & ~np.isin(first_documents, list(documents.problems)),
        omits=omits,
    )


def copy_into_packs(tokenized: Tokenized, layout: Layout, shared: np.ndarray, block_number: int | None) -> Packs:
    """Copy the tokens and their columns to where the layout puts them.

    `shared` is that of `Bundles`. With a `block_number`, the segments get their `PLACES`.
    """
    # A document of several segments was laid out whole, as one piece, and now becomes its segments again.
    segment_counts = tokenized.segment_counts[layout.document]
    segments = ranges(tokenized.bounds[layout.document], segment_counts)
    piece = np.repeat(np.arange(len(segment_counts)), segment_counts)
    lengths = np.where(segment_counts[piece] > 1, tokenized.kept_segment_lengths()[segments], layout.length[piece])
    table = tokenized.segments.without_columns(ANSWER_ENDS, RECORD_NUMBERS)
    if shared.any():
        table = table.with_columns({SHARED_TOKENS: shared})
    table_in_packs = table.take_pieces(segments, layout.start[piece], lengths)
    packs = Packs.from_table(table_in_packs, offsets_of(segment_counts)[layout.bounds])

    if block_number is not None:
        starts = table.offsets[segments] + layout.start[piece]
        packs = packs.with_columns({PLACES: np.stack([np.full_like(starts, block_number), starts], axis=1)})
    if LABELS not in packs.columns:
        packs = packs.with_columns({LABELS: packs.ids.copy()})
    first_tokens = packs.offsets[:-1]
    packs.labels[first_tokens] = IGNORE  # nothing in its own segment predicts it
    if LOSS_WEIGHTS in packs.columns:
        # Like every token that is no target, so that packs which are written and read back keep their digest.
        packs.columns[LOSS_WEIGHTS][first_tokens] = 1
    if IMAGE_KEYS in packs.columns:
        packs = packs.with_images(tokenized.images)
    return packs


def _digest_images(packs: Packs) -> str:
    """Hash the packs' images, unless all are held in the rows themselves, where the data's fingerprint covers them."""
    if not any(isinstance(image.file, Location) for image in packs.images.values()):
        return ""
    return digest_of(np.array([image.key for image in packs.images_in_order()], "<i8").tobytes())


def in_stages(spec: StreamSpec, cursor: Cursor, packed_from: Callable[[Address, int], Blocks]) -> Blocks:
    """Give the packed blocks from the cursor's on, through all changes of the mixture's weights.

    `packed_from(address, singles)` gives the blocks from an address on, when `singles` packs of one document are due.

    Only tokenizing shows which block crosses the end of a stage. That block is made again, shorter, and so are all that
    had been prepared after it.
    """
    stage_ends = spec.mixture.turns  # in tokens
    address = cursor.address
    singles = cursor.singles
    tokens = cursor.tokens
    used_packs = cursor.pack  # of the next block: only the cursor's own can have been begun
    while True:
        with closing(packed_from(address, singles)) as blocks:
            for block in blocks:
                at = block.address
                new_tokens = len(block.packs.ids) - int(block.packs.pack_offsets[used_packs])
                may_be_remade = not used_packs and not at.part and at.turn_in is None
                if may_be_remade and at.stage < len(stage_ends):
                    tokens_left = stage_ends[at.stage] - tokens
                    if new_tokens + block.later_tokens > tokens_left:
                        address = replace(at, turn_in=max(tokens_left, 0))
                        singles = block.singles
                        break
                yield block
                tokens += new_tokens
                used_packs = 0
            else:
                return
