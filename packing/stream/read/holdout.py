"""Which rows are held out. A row is known by what it holds, so all its copies go to one side, wherever they lie."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packing.core import seeded
from packing.core.tokens import offsets_of, ranges
from packing.sources.base import Rows, integers, is_list, is_text
from packing.stream.read.source import Source


def held_out(source: Source, file: int, group: int, rows: Rows) -> np.ndarray:
    assert source.holdout
    share, seed = source.holdout.share, source.holdout.seed
    if not source.holdout.by_content:
        return seeded.fractions(rows.places, seed, "holdout", source.file(file).name, group) < share
    batch = rows.batch.drop_columns(list(set(source.modifiers(file).values())))
    hashes = sum((seeded.mixed(_hashes(each)) for each in batch.columns), np.zeros(len(batch), np.uint64))
    return seeded.fractions(hashes, seed, "holdout") < share


def _hashes(values: pa.Array) -> np.ndarray:
    """A null adds nothing, since Arrow gives a struct the fields of all the rows in its file."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _hashes(values.dictionary_decode())
    if isinstance(values, pa.ExtensionArray):
        return _hashes(values.storage)
    if pa.types.is_map(kind):
        return _hashes(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_list(kind):
        lengths = integers(pc.list_value_length(values))
        items = seeded.mixed(seeded.mixed(_hashes(values.flatten())) + ranges(0 * lengths, lengths).astype(np.uint64))
        return np.diff(np.append(np.uint64(0), items.cumsum())[offsets_of(lengths)])
    if pa.types.is_struct(kind):
        return sum(map(_hashes, values.flatten()), np.zeros(len(values), np.uint64))
    if pa.types.is_integer(kind):
        return integers(values).astype(np.uint64)
    if is_text(kind):
        texts = values.cast(pa.large_binary()).to_pylist()
    else:
        texts = [None if each is None else str(each).encode() for each in values.to_pylist()]
    return np.array([xxhash.xxh3_64_intdigest(each) if each else 0 for each in texts], np.uint64)
