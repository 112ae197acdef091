"""The sample that its plan rests on."""

from dataclasses import dataclass, replace

import numpy as np

from packing.config.schema import DataConfig
from packing.core import seeded
from packing.stream.pack.packers import lay_out
from packing.stream.pack.row_tokenizer import Tokenized
from packing.stream.read.blocks import Chunk, read_chunks
from packing.stream.read.sample import Estimate
from packing.stream.read.source import Source

_CHUNK_BYTES = 64 << 10
_READ_BYTES = 64 << 20  # rows are cheap to measure ...
_READ_GROUPS = 64
_GROUP_BYTES = 16 << 20  # of one group: in object storage, what the sample reads is fetched twice
_TOKENIZED_BYTES = 12 << 20  # ... and expensive to tokenize
_TOKENIZED_ROWS = 4096


@dataclass(frozen=True)
class Sample:
    chunks: list[Chunk]  # to be tokenized
    source_bytes: float  # of the whole source, estimated
    source_rows: float
    whole: bool  # the chunks are the whole source


def draw_sample(source: Source, index: int, seed: int) -> Sample:
    """Measure the fronts of some groups, and choose rows from those."""
    groups = source.groups[seeded.permutation(len(source.groups), seed, "sample", source.key)[:_READ_GROUPS]]
    chunks: list[Chunk] = []
    budget, places = _READ_BYTES, 0
    for number, (file, group, size) in enumerate(groups.tolist()):
        allowance, read = min(budget // min(len(groups) - number, 16), _GROUP_BYTES), 0
        for chunk in read_chunks(source, index, file, group, _CHUNK_BYTES):
            if read >= allowance:
                size = int(chunk.rows.places[0])
                break
            if len(chunk.kept):
                chunks.append(chunk)
            read += int(chunk.sizes.sum())
        places, budget = places + size, budget - read
        if budget < _READ_BYTES // 16:
            break
    measured, rows = sum(chunk.bytes for chunk in chunks), sum(len(chunk.kept) for chunk in chunks)
    share = min(1, _TOKENIZED_BYTES / max(measured, 1), _TOKENIZED_ROWS / max(rows, 1))
    chosen = seeded.permutation(rows, seed, "sample rows", source.key) < max(share * rows, 1)
    parts = np.split(chosen, np.cumsum([len(chunk.kept) for chunk in chunks]))
    picked = [replace(chunk, kept=chunk.kept[part]) for chunk, part in zip(chunks, parts, strict=False) if part.any()]
    scale = source.size / max(places, 1)
    return Sample(picked, measured * scale, rows * scale, whole=share == 1 and places == source.size)


def estimate(sample: Sample, rows: Tokenized, config: DataConfig) -> Estimate:
    kept = rows.kept
    if 2 * kept.sum() <= rows.documents.lengths.sum():  # so much is cut that what is kept follows rows, not bytes
        scale = sample.source_rows / max(rows.opens_row.sum(), 1)
    else:
        scale = sample.source_bytes / sum(chunk.bytes for chunk in sample.chunks)
    packs = len(lay_out(kept[~rows.prepacked], config.seq_len, config.packer)) + int(rows.prepacked.sum())
    return Estimate(sample.source_bytes, sample.source_rows, float(kept.sum()) * scale, packs * scale)
