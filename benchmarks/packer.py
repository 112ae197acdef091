"""The packer alone: a million tokenized documents to packs of 2,048, beside `trl.pack_dataset`."""

import time

import numpy as np
import pyarrow as pa

from benchmarks.common import alternate, fresh
from benchmarks.lengths import draw_lengths

DOCUMENTS, CAPACITY = 1_000_000, 2048


def _documents():
    lengths = draw_lengths("chats", DOCUMENTS)
    return np.random.default_rng(0).integers(0, 49152, lengths.sum(), np.int32), lengths


def _figures(began, tokens, packs):
    return {"rows_per_s": DOCUMENTS / (time.perf_counter() - began), "fill": tokens / packs / CAPACITY}


def ours(buffer, packer):
    """Like the peer, it moves the tokens too."""
    from packing.core.ragged import gather
    from packing.core.ragged import offsets_of
    from packing.stream.pack.packers import lay_out

    ids, lengths = _documents()
    began, tokens, packs = time.perf_counter(), 0, 0
    offsets = offsets_of(lengths)
    for first in range(0, DOCUMENTS, buffer):
        layout = lay_out(lengths[first : first + buffer], CAPACITY, packer)
        tokens += len(gather(ids, offsets[first + layout.document] + layout.start, layout.length))
        packs += len(layout)
    assert tokens == len(ids)
    return _figures(began, tokens, packs)


def trl(buffer):
    from datasets import Dataset
    from trl import pack_dataset

    ids, lengths = _documents()
    rows = Dataset(
        pa.table({"input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), ids)}), fingerprint="0"
    )
    began = time.perf_counter()
    return _figures(began, len(ids), len(pack_dataset(rows, CAPACITY, "bfd", {"batch_size": buffer})))


def packer(runs, _scratch):
    """A block of 4 MiB holds about 7,000 of these documents, and TRL does better with that than with its default."""
    return alternate(
        {**{e: lambda e=e: fresh(ours, 7000, e) for e in ("fair", "best_fit")}, "TRL": lambda: fresh(trl, 7000)}, runs
    )
