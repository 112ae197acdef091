"""Going on with a stream that version 1 of the readers began, when some of its tokens have since been corrected.

A row's size in bytes is what it was, so under the same plan each block has the same rows. Only their packs may differ.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from packing.formats.conversation import Correction
from packing.stream.cursor import Cursor
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.pack.row_tokenizer import RowTokenizer
from packing.stream.read.blocks import Chunk
from packing.stream.spec import Fingerprint, StreamSpec
from packing.stream.version1.branch import plan_of
from packing.stream.version1.plan import make_plan
from packing.stream.version1.sample import draw_sample
from packing.stream.version1.windows import Windows

CORRECTED = (
    "This stream began with a release that gave some of its rows wrong tokens or targets. "
    "They are corrected from here on."
)
REPEATED = "The block that it stopped in packs differently now, and starts again: no row is lost, and some come twice."


def with_kept_plan(old: Fingerprint, spec: StreamSpec) -> StreamSpec:
    """A mixture is planned from token counts, which a correction changes."""
    if old["plan"] == spec.plan.extents:
        return spec
    if not (old["readers"]["kept_plan"] if "readers" in old else sample_is_corrected(spec)):
        return spec
    plan = make_plan(spec.config, spec.sources, spec.estimates, plan_of(spec).origin, old["plan"])
    return replace(spec, plan=Windows(plan, spec.config.block_bytes), kept_plan=True)


def upgraded(old: Fingerprint, spec: StreamSpec, cursor: Cursor) -> tuple[Cursor, str | None]:
    """Where to go on from, and what to tell the user."""
    if "readers" in old:
        return cursor, None
    tokenize, address = BlockPacker(spec).tokenize, cursor.address
    chunks = [chunk for block in islice(spec.plan.blocks(address, None), cursor.pack > 0) for chunk in block.chunks]
    corrections = _corrections(tokenize, chunks)
    if not corrections.any():
        return cursor, CORRECTED if sample_is_corrected(spec) else None
    if corrections.max() == Correction.LOSS:  # such a row keeps its place, unless it is now cut or dropped
        rows = tokenize(chunks)
        fits = (rows.kept == rows.documents.lengths) & (rows.kept <= spec.config.seq_len)
        if fits[rows.opens_row][corrections > 0].all():
            return cursor, CORRECTED
    return replace(cursor, pack=0), f"{CORRECTED} {REPEATED}"


def sample_is_corrected(spec: StreamSpec) -> bool:
    samples = (draw_sample(source, index, spec.config.seed) for index, source in enumerate(spec.sources))
    tokenize = BlockPacker(spec).tokenize
    return any(_corrections(tokenize, sample.chunks).any() for sample in samples)


def _corrections(tokenize: RowTokenizer, chunks: list[Chunk]) -> np.ndarray:
    found = (tokenize.review(chunk, chunk.rows.batch.take(chunk.kept)).corrections for chunk in chunks)
    return np.concatenate([np.zeros(0, int), *found])
