"""The packer alone: a million tokenized documents to packs of 2,048, beside `trl.pack_dataset`."""

import time
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.common import in_new_process, take_turns
from benchmarks.lengths import draw_lengths
from packing.core.ragged import gather, offsets_of
from packing.stream.pack.packers import lay_out

DOCUMENTS = 1_000_000
SEQ_LEN = 2048
# A block of 4 MiB holds about this many. TRL does better with this batch size than with its default.
DOCUMENTS_PER_BLOCK = 7000


def _make_documents():
    lengths = draw_lengths("chats", DOCUMENTS)
    ids = np.random.default_rng(0).integers(0, 49152, lengths.sum(), np.int32)
    return ids, lengths


def _figures(seconds, tokens, packs):
    return {"rows_per_s": DOCUMENTS / seconds, "fill": tokens / packs / SEQ_LEN}


def measure_ours(packer_name):
    """Time the layout, and moving the tokens into it, since TRL moves them too."""
    ids, lengths = _make_documents()
    tokens = 0
    packs = 0
    began = time.perf_counter()
    offsets = offsets_of(lengths)
    for first in range(0, DOCUMENTS, DOCUMENTS_PER_BLOCK):
        layout = lay_out(lengths[first : first + DOCUMENTS_PER_BLOCK], SEQ_LEN, packer_name)
        segment_starts = offsets[first + layout.document] + layout.start
        tokens += len(gather(ids, segment_starts, layout.length))
        packs += len(layout)
    seconds = time.perf_counter() - began
    assert tokens == len(ids)
    return _figures(seconds, tokens, packs)


def measure_trl():
    from datasets import Dataset
    from trl import pack_dataset

    ids, lengths = _make_documents()
    input_ids = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), ids)
    rows = Dataset(pa.table({"input_ids": input_ids}), fingerprint="0")
    began = time.perf_counter()
    packs = pack_dataset(rows, SEQ_LEN, "bfd", {"batch_size": DOCUMENTS_PER_BLOCK})
    return _figures(time.perf_counter() - began, len(ids), len(packs))


def packer(runs, _scratch):
    contenders = {
        "fair": partial(in_new_process, measure_ours, "fair"),
        "best_fit": partial(in_new_process, measure_ours, "best_fit"),
        "TRL": partial(in_new_process, measure_trl),
    }
    return take_turns(contenders, runs)
