"""Images after packing. A block's pixels would take gigabytes, so it goes on in parts, and each part is decoded.

Each pack that has an image is a part of its own. So a resume, which begins at a part, decodes nothing that it skips.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from packing.core.columns import IMAGE_KEYS, SHARED_TOKENS
from packing.core.errors import PackingError
from packing.core.image_spans import Image
from packing.core.problems import Problem
from packing.core.ragged import sums
from packing.core.tokens import Packs
from packing.sources import image_files
from packing.sources.records import BadRow
from packing.storage.location import Location
from packing.stream.cursor import Counts, add_counts
from packing.stream.pack.image_sizes import name_image_in
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.spec import StreamSpec
from packing.tokenization.processor import Processor

BATCH_BYTES = 16 << 20  # of pixels, in one task for an actor. A single pack may have more.


def split_into_parts(block: PackedBlock) -> Iterator[PackedBlock]:
    """Give a block's parts, from the one that its address names.

    Each part counts the rows that begin in it. The first also has all counts of what is in no pack. The tokens in the
    packs are counted only by `decode_part`, which may yet find some of their rows bad.
    """
    packs = block.packs
    packs_with_images = np.flatnonzero(sums(packs.image_counts, packs.bounds))
    edges = np.unique(np.concatenate([[0, len(packs)], packs_with_images, packs_with_images + 1])).tolist()
    if not len(packs):
        edges = [0, 0]  # one empty part carries the counts

    opens_row = np.zeros(len(packs.lengths), bool)
    opens_row[np.unique(packs.origins, return_index=True)[1]] = True

    def count_rows(start: int, stop: int) -> list[int]:
        """Count, by source, the rows that begin in the packs `start:stop`."""
        segments = slice(packs.bounds[start], packs.bounds[stop])
        sources = packs.origins["source"][segments][opens_row[segments]]
        return np.bincount(sources, minlength=len(block.counts)).tolist()

    for start, stop in pairwise(edges):
        if start < block.address.part:
            continue
        if start == 0:
            counts = tuple(
                replace(
                    whole,
                    rows=whole.rows - later_rows,
                    input_tokens=whole.input_tokens - whole.tokens,
                    tokens=0,
                    target_tokens=0,
                )
                for whole, later_rows in zip(block.counts, count_rows(stop, len(packs)), strict=True)
            )
        else:
            counts = tuple(Counts(rows=rows) for rows in count_rows(start, stop))
        yield replace(
            block,
            address=replace(block.address, part=start),
            following=replace(block.address, part=stop) if stop < len(packs) else block.following,
            packs=packs.slice(start, stop),
            counts=counts,
            later_tokens=len(packs.ids) - int(packs.pack_offsets[stop]),
        )


def in_batches(parts: Iterable[PackedBlock]) -> Iterator[list[PackedBlock]]:
    """Gather parts into lists of about `BATCH_BYTES`. Each list is one task for an actor."""
    batch: list[PackedBlock] = []
    size = 0
    for part in parts:
        batch.append(part)
        size += sum(max(image.values, image.nbytes) for image in part.packs.images.values())
        if size >= BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def largest_batch(spec: StreamSpec) -> int:
    """Estimate the bytes of the largest list from `in_batches`. That may be one pack which is all images."""
    assert spec.processor
    image = spec.processor.setup.samples[1]
    return max(BATCH_BYTES, spec.packing.seq_len * image.values // image.tokens)


def decode_part(spec: StreamSpec, part: PackedBlock) -> PackedBlock:
    """Decode a part's images, and count its tokens.

    Only now does a damaged image show. Under data.bad_rows=skip, its row leaves the pack.
    """
    assert spec.processor
    packs = part.packs
    images = {}
    problems = {}
    for key, image in packs.images.items():
        try:
            images[key] = _load_image(image, spec.processor if spec.pixels else None)
        except BadRow as bad:
            problems[key] = name_image_in(bad.problem, image.file)

    counts = part.counts
    if problems:
        packs, skipped = _drop_rows_with_bad_images(spec, packs, problems)
        counts = add_counts(counts, skipped)
    packs = replace(packs, images={}).with_images(images)
    decoded = replace(part, packs=packs, counts=add_counts(counts, _count_tokens(packs, len(counts))))
    return decoded.count_free_tokens(spec.packing.seq_len)


def with_pixels(packs: Packs, processor: Processor, map_images: Callable[..., Iterable[Image]] = map) -> Packs:
    """Make the pixels of images that are known to decode. `map_images` may be a thread pool's `map`."""
    images = map_images(lambda image: _load_image(image, processor), packs.images.values())
    return replace(packs, images=dict(zip(packs.images, images, strict=True)))


def _load_image(image: Image, processor: Processor | None) -> Image:
    """Decode an image. Without a processor that is only a check, and the image goes on as its file's bytes."""
    data = image_files.read(image.file)
    if isinstance(image.file, Location) and image_files.key_of(data) != image.key:
        raise PackingError(f"{image.file} has changed while it was being read.")
    picture = image_files.decode(data)
    if not processor:
        return replace(image, file=data)
    processed = processor(picture)
    if processed.text != image.text:
        raise BadRow("an image cannot be decoded", "its header gives another size than its pixels have")
    return replace(processed, key=image.key)


def _drop_rows_with_bad_images(
    spec: StreamSpec, pack: Packs, problems: dict[int, Problem]
) -> tuple[Packs, tuple[Counts, ...]]:
    """Give what is left of one pack, and the counts of the skipped rows. `problems` is by the image's key."""
    segment_of_image = np.repeat(np.arange(len(pack.lengths)), pack.image_counts).tolist()
    bad_segments = {
        segment: problems[image.key]
        for segment, image in zip(segment_of_image, pack.images_in_order(), strict=True)
        if image.key in problems
    }
    bad_rows = {pack.origins[segment].item(): problem for segment, problem in bad_segments.items()}

    is_fatal = spec.packing.bad_rows == "error"
    counts = [Counts()] * len(spec.sources)
    for (source, file, row), problem in bad_rows.items():
        description = f"{spec.sources[source].files[file].where(row, is_fatal)}: {problem}"
        if is_fatal:
            raise PackingError(f"{description}. Fix the row, or set data.bad_rows=skip.")
        counts[source] += Counts(skipped_rows=1, skipped_by_reason={problem.reason: 1}, skipped_examples=[description])

    kept = np.flatnonzero(~np.isin(pack.origins, pack.origins[list(bad_segments)]))
    bounds = np.array([0, len(kept)] if len(kept) else [0], np.int64)
    # A skipped row may have held the prefix that the others of its group share.
    table = pack.take_pieces(kept, 0, pack.lengths[kept]).without_columns(SHARED_TOKENS)
    return Packs.from_table(table, bounds), tuple(counts)


def _count_tokens(packs: Packs, source_count: int) -> tuple[Counts, ...]:
    def sum_by_source(per_segment: np.ndarray) -> list[int]:
        return np.bincount(packs.origins["source"], per_segment, source_count).astype(np.int64).tolist()

    tokens = sum_by_source(packs.lengths)
    targets = sum_by_source(packs.segment_targets)
    images = sum_by_source(packs.image_counts)
    placeholders = sum_by_source(sums(packs.column(IMAGE_KEYS) > 0, packs.offsets))
    return tuple(
        Counts(
            input_tokens=tokens[source],
            tokens=tokens[source],
            target_tokens=targets[source],
            images=images[source],
            image_tokens=placeholders[source],
        )
        for source in range(source_count)
    )
