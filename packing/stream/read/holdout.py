"""Which rows data.holdout sets aside for evaluation. Each row is decided by itself, with no pass over the data."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packing.core import seeded
from packing.core.ragged import offsets_of, ranges
from packing.sources.base import Rows
from packing.sources.column_types import integers, is_list, is_text
from packing.stream.read.content import content_hashes
from packing.stream.read.source import Source


def held_out(source: Source, file: int, group: int, rows: Rows, group_keys: np.ndarray | None) -> np.ndarray:
    """Return a boolean for each of these rows of one row group: whether it is held out.

    Rows with the same entry in `group_keys` go to the same side.
    """
    holdout = source.holdout
    assert holdout
    draws = seeded.fractions(rows.places, holdout.seed, "holdout", source.file(file).name, group)
    if holdout.by == "words":  # all copies of a row go to the same side, wherever and however they are stored
        hashes = content_hashes(source, file, rows.batch)
        draws = np.where(hashes != 0, seeded.fractions(hashes, holdout.seed, "holdout"), draws)
    elif holdout.by == "content":
        content = rows.batch.drop_columns(list(set(source.modifiers(file).values())))
        hashes = np.zeros(len(content), np.uint64)
        for column in content.columns:
            hashes += seeded.mixed(_hash_values(column))
        draws = seeded.fractions(hashes, holdout.seed, "holdout")
    if group_keys is not None:
        draws = np.where(group_keys != 0, seeded.fractions(group_keys, holdout.seed, "holdout"), draws)
    return draws < holdout.share


def _hash_values(values: pa.Array) -> np.ndarray:
    """Return a uint64 for each value, which does not depend on how Arrow encodes the value.

    A null hashes to 0, and so adds nothing to a struct. That matters because Arrow gives a struct the fields of all
    the rows in its file.
    """
    value_type = values.type
    if pa.types.is_dictionary(value_type):
        return _hash_values(values.dictionary_decode())
    if isinstance(values, pa.ExtensionArray):
        return _hash_values(values.storage)
    if pa.types.is_map(value_type):
        return _hash_values(values.cast(pa.list_(pa.struct([value_type.key_field, value_type.item_field]))))
    if is_list(value_type):
        return _hash_lists(values)
    if pa.types.is_struct(value_type):
        return sum(map(_hash_values, values.flatten()), np.zeros(len(values), np.uint64))
    if pa.types.is_integer(value_type):
        return integers(values).astype(np.uint64)
    if is_text(value_type):
        texts = values.cast(pa.large_binary()).to_pylist()
    else:
        texts = [None if value is None else str(value).encode() for value in values.to_pylist()]
    return np.array([xxhash.xxh3_64_intdigest(text) if text else 0 for text in texts], np.uint64)


def _hash_lists(lists: pa.Array) -> np.ndarray:
    """Hash each list as the sum of its items' hashes. Each is first mixed with its index, so that order matters."""
    lengths = integers(pc.list_value_length(lists))
    index_in_list = ranges(np.zeros_like(lengths), lengths).astype(np.uint64)
    item_hashes = seeded.mixed(seeded.mixed(_hash_values(lists.flatten())) + index_in_list)
    running_sums = np.append(np.uint64(0), item_hashes.cumsum())
    return np.diff(running_sums[offsets_of(lengths)])
