"""Images after packing. A block's pixels would take gigabytes, so it goes on in parts, and those are decoded.

Each pack that has an image is a part of its own. So a resume, which begins at a part, decodes nothing that it skips.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from packing.core.errors import PackingError
from packing.core.image_spans import IMAGE_KEYS, Image
from packing.core.tokens import Packs, Problem, offsets_of, sums
from packing.sources import image_files as files
from packing.sources.base import BadRow
from packing.storage.location import Location
from packing.stream.cursor import Counts, add_counts
from packing.stream.pack.image_sizes import naming
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.spec import StreamSpec
from packing.tokenization.processor import Processor

BATCH_BYTES = 16 << 20  # of pixels; a single pack may have more


def parts_of(block: PackedBlock) -> Iterator[PackedBlock]:
    """From the one that its address names. Until they are decoded, they count only the rows that are in no pack."""
    packs, sources = block.packs, len(block.counts)
    holding = np.flatnonzero(sums(packs.image_counts, packs.bounds))
    edges = np.union1d(np.append(holding, holding + 1), [0, len(packs)]).tolist() if len(packs) else [0, 0]
    opens_row = np.zeros(len(packs.lengths), bool)
    opens_row[np.unique(packs.origins, return_index=True)[1]] = True

    def rows(start: int, stop: int) -> np.ndarray:
        own = slice(packs.bounds[start], packs.bounds[stop])
        return np.bincount(packs.origins["source"][own][opens_row[own]], minlength=sources)

    for start, stop in pairwise(edges):
        if start < block.address.part:
            continue
        counts = tuple(Counts(rows=each) for each in rows(start, stop).tolist())
        if not start:
            counts = tuple(
                replace(
                    each,
                    rows=each.rows - later,
                    input_tokens=each.input_tokens - each.tokens,
                    tokens=0,
                    target_tokens=0,
                )
                for each, later in zip(block.counts, rows(stop, len(packs)).tolist(), strict=True)
            )
        yield replace(
            block,
            address=replace(block.address, part=start),
            following=replace(block.address, part=stop) if stop < len(packs) else block.following,
            packs=packs.slice(start, stop),
            counts=counts,
            later_tokens=len(packs.ids) - int(packs.pack_offsets[stop]),
        )


def in_batches(parts: Iterable[PackedBlock]) -> Iterator[list[PackedBlock]]:
    """Each is one task for an actor."""
    held: list[PackedBlock] = []
    size = 0
    for part in parts:
        held.append(part)
        size += sum(max(each.values, each.nbytes) for each in part.packs.images.values())
        if size >= BATCH_BYTES:
            yield held
            held, size = [], 0
    yield from [held] if held else []


def largest_batch(spec: StreamSpec) -> int:
    """In bytes, roughly. It may be one pack that is all images."""
    assert spec.processor
    image = spec.processor.setup.samples[1]
    return max(BATCH_BYTES, spec.config.seq_len * image.values // image.tokens)


def decoded(spec: StreamSpec, part: PackedBlock) -> PackedBlock:
    """Only now does a damaged image show. Under data.bad_rows=skip, its example leaves the pack."""
    assert spec.processor
    packs, images, problems = part.packs, {}, {}
    for key, image in packs.images.items():
        try:
            images[key] = _loaded(image, spec.processor if spec.pixels else None)
        except BadRow as bad:
            problems[key] = naming(bad, image.file)
    counts = part.counts
    if problems:
        packs, skipped = _without(spec, packs, problems)
        counts = add_counts(counts, skipped)
    packs = replace(packs, images={}).with_images(images)
    return replace(part, packs=packs, counts=add_counts(counts, _counted(packs, len(counts))))


def with_pixels(packs: Packs, processor: Processor, each: Callable[..., Iterable[Any]] = map) -> Packs:
    """For images that have been decoded once before."""
    images = each(lambda image: _loaded(image, processor), packs.images.values())
    return replace(packs, images=dict(zip(packs.images, images, strict=True)))


def _loaded(image: Image, processor: Processor | None) -> Image:
    data = files.read(image.file)
    if isinstance(image.file, Location) and files.key_of(data) != image.key:
        raise PackingError(f"{image.file} has changed while it was being read.")
    picture = files.decode(data)
    if not processor:
        return replace(image, file=data)
    made = processor(picture)
    if made.text != image.text:
        raise BadRow("an image cannot be decoded", "its header gives another size than its pixels have")
    return replace(made, key=image.key)


def _without(spec: StreamSpec, packs: Packs, problems: dict[int, Problem]) -> tuple[Packs, tuple[Counts, ...]]:
    """`packs` is one pack."""
    segments = np.repeat(np.arange(len(packs.lengths)), packs.image_counts)
    bad = {
        at: problems[e.key]
        for at, e in zip(segments.tolist(), packs.images_in_order(), strict=True)
        if e.key in problems
    }
    counts = [Counts()] * len(spec.sources)
    for (source, file, row), problem in {packs.origins[at].item(): each for at, each in bad.items()}.items():
        where = f"{spec.sources[source].files[file].where(row, spec.config.bad_rows == 'error')}: {problem}"
        if spec.config.bad_rows == "error":
            raise PackingError(f"{where}. Fix the row, or set data.bad_rows=skip.")
        counts[source] += Counts(skipped_rows=1, skipped_by_reason={problem.reason: 1}, skipped_examples=[where])
    kept = np.flatnonzero(~np.isin(packs.origins, packs.origins[list(bad)]))
    bounds = offsets_of(np.array([len(kept)] * bool(len(kept)), np.int64))
    return Packs(**packs.pieces(kept, 0, packs.lengths[kept]), bounds=bounds), tuple(counts)


def _counted(packs: Packs, sources: int) -> tuple[Counts, ...]:
    placeholders = sums(packs.column(IMAGE_KEYS, np.int64) > 0, packs.offsets)
    columns = [
        np.bincount(packs.origins["source"], each, sources).astype(np.int64).tolist()
        for each in (packs.lengths, packs.segment_targets, packs.image_counts, placeholders)
    ]
    return tuple(
        Counts(input_tokens=tokens, tokens=tokens, target_tokens=targets, images=images, image_tokens=own)
        for tokens, targets, images, own in zip(*columns, strict=True)
    )
