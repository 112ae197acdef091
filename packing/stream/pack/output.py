"""What `pack` writes: packed blocks as parquet files."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packing.core.columns import CONTINUES, GROUP_KEYS, LOSS_WEIGHTS, PACK_KEYS, SHARED_TOKENS
from packing.core.errors import PackingError
from packing.core.ragged import offsets_of, ranges
from packing.core.segments import SegmentTable
from packing.core.tokens import Packs
from packing.formats.base import RowFormat
from packing.sources.parquet import VOCABULARY, ParquetFile
from packing.storage.location import Location, writing_to
from packing.stream.cursor import Counts
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.source import Source, metered_names
from packing.stream.spec import StreamSpec
from packing.tokenization.tokenizer import Tokenizer

# A dictionary of ids, and statistics of them, cost more time than tokenizing and help no reader.
_PARQUET = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
_FILE_BYTES = 256 << 20
_GROUP_BYTES = 16 << 20  # of a row group with images
_IMAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})  # as the `datasets` library has it


def name_part(number: int) -> str:
    millions, rest = divmod(number, 10**6)
    return f"part-{millions:06}-{rest:06}.parquet"


class PartWriter:
    """Gathers blocks into files, as one row group each. A file appears when it is closed."""

    def __init__(self, folder: Location, spec: StreamSpec) -> None:
        self.folder = folder
        self.open = ExitStack()  # holds the open file. Leaving it by an exception discards that file.
        self.schema: pa.Schema | None = None  # of the open file
        self._waiting: list[pa.Table] = []  # parts of blocks with images, which are too small for a row group each
        # Each file records the vocabulary, so that a copy of some of the files does too.
        vocab_size = max(spec.tokenizer.tokens()) + 1
        self._metadata = {VOCABULARY: json.dumps([vocab_size, spec.tokenizer.vocabulary_digest(vocab_size)])}

    @property
    def full(self) -> bool:
        """Whether a file is open, and large enough to be closed."""
        return self.schema is not None and self._sink.tell() >= _FILE_BYTES

    def write(self, table: pa.Table, name: str) -> None:
        """Add packs to the open file. If none is open, begin one under `name`."""
        if self.schema is None:
            self.schema = table.schema
            self.open.enter_context(writing_to(self.folder))
            self._sink = self.open.enter_context((self.folder / name).create())
            writer = pq.ParquetWriter(self._sink, table.schema.with_metadata(self._metadata), **_PARQUET)
            self._writer = self.open.enter_context(writer)
        self._waiting.append(table)
        if "images" not in table.column_names or sum(part.nbytes for part in self._waiting) >= _GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        self._write_row_group()
        self.schema = None
        self.open.close()

    def _write_row_group(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
            self._waiting = []

    def complete(self, name: str, weighted: bool) -> None:
        """If the dataset is `weighted` and this file has no loss weights, write it again with weights of 1.

        Weights may first appear in a late row, and readers of a folder take the first file's columns for those of all.
        """
        with (self.folder / name).open() as handle, self.open:
            file = pq.ParquetFile(handle)
            self.schema = None
            if not weighted or LOSS_WEIGHTS.name in file.schema_arrow.names:
                return
            for group in range(file.num_row_groups):
                table = file.read_row_group(group)
                offsets = table["input_ids"].combine_chunks().offsets.to_numpy()
                weights = as_lists(offsets, np.ones(offsets[-1], LOSS_WEIGHTS.dtype))
                self.write(table.append_column(LOSS_WEIGHTS.name, weights), name)
            self._write_row_group()


def split_into_rows(packs: Packs, spec: StreamSpec) -> Packs:
    """Cut packs to the size of a dataset's rows, whose readers do not share prefixes: `seq_len`, or twice for pairs."""
    if GROUP_KEYS in packs.columns and len(packs):
        keys = packs.column_by_segment(GROUP_KEYS).view(np.uint64)
        highest_keys = np.maximum.reduceat(keys, packs.bounds[:-1]).view(np.int64)
        packs = packs.with_columns({PACK_KEYS: np.repeat(highest_keys, np.diff(packs.bounds))})
    most_tokens = spec.limits.example_tokens(spec.packing.seq_len)
    rows = packs.split_packs(packs.pack_tokens > most_tokens, most_tokens)
    return rows if spec.limits.has_pairs else rows.without_columns(SHARED_TOKENS)


def packs_table(packs: Packs, sources: tuple[Source, ...], weighted: bool = False) -> pa.Table:
    """Make a table with one row for each pack. A cell is a list, with an entry for each token or each segment.

    An example column is repeated for each of the example's segments. Every column that a source's format declares is
    written, so that all blocks get the same columns. So are the loss weights, if the stream is `weighted`.
    """
    row_formats = set[RowFormat]().union(*(map(attrgetter("kind"), source.formats) for source in sources))
    declared = [column for row_format in row_formats for column in row_format.output_columns]
    packs = packs.with_columns({column: packs.column(column) for column in declared})

    by_token = {}
    by_segment = {}
    for column, values in packs.user_columns().items():
        if column.level == "token":
            by_token[column.name] = values
        else:
            by_segment[column.name] = packs.column_by_segment(column)
    if weighted:
        by_token[LOSS_WEIGHTS.name] = packs.column(LOSS_WEIGHTS)
    if packs.continues.any() or any(row_format.has_own_packed_form for row_format in row_formats):
        by_segment[CONTINUES] = packs.continues

    positions = ranges(np.zeros(len(packs.lengths), np.int64), packs.lengths).astype(np.int32)
    table = {
        "input_ids": as_lists(packs.pack_offsets, packs.ids),
        "labels": as_lists(packs.pack_offsets, packs.labels),
        "seq_lengths": as_lists(packs.bounds, packs.lengths.astype(np.int32)),
        "sources": as_lists(packs.bounds, pa.array(metered_names(sources)).take(packs.source_ids)),
        "files": as_lists(packs.bounds, file_names(packs, sources)),
        "rows": as_lists(packs.bounds, np.ascontiguousarray(packs.origins["row"])),
        "position_ids": as_lists(packs.pack_offsets, positions),
    }
    for name, values in by_token.items():
        table[name] = as_lists(packs.pack_offsets, values)
    for name in sorted(by_segment):
        table[name] = as_lists(packs.bounds, by_segment[name])
    if any(source.grouping for source in sources):
        table[GROUP_KEYS.name] = as_lists(packs.bounds, packs.column_by_segment(GROUP_KEYS))
        pack_keys = packs.column(PACK_KEYS)[packs.bounds[:-1]]
        table[PACK_KEYS.name] = pa.array(pack_keys, mask=pack_keys == 0)
    if any(source.images for source in sources):
        image_files = pa.array([{"bytes": image.file} for image in packs.images_in_order()], _IMAGE)
        table["images"] = as_lists(offsets_of(packs.image_counts)[packs.bounds], image_files)
    return pa.table(table)


def file_names(packs: SegmentTable, sources: tuple[Source, ...]) -> pa.Array:
    """Give the name of each segment's file. Each distinct file is looked up once."""
    keys = packs.origins["source"].astype(np.int64) << 32 | packs.origins["file"]
    distinct_keys, key_of_segment = np.unique(keys, return_inverse=True)
    names = [sources[key >> 32].files[key & 0xFFFFFFFF].name for key in distinct_keys.tolist()]
    return pa.array(names, pa.string()).take(key_of_segment)


def as_lists(offsets: np.ndarray, values: np.ndarray | pa.Array) -> pa.Array:
    """Divide values into lists. Their trailing dimensions become lists inside those."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        inner_offsets = np.arange(len(values) + 1) * values.shape[1]
        values = as_lists(inner_offsets, values.reshape(math.prod(values.shape[:2]), *values.shape[2:]))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def cut_block(block: PackedBlock, tokens: int) -> PackedBlock:
    """Keep a block's packs up to the one that reaches `tokens`.

    What was skipped, dropped or truncated stays in the counts.
    """
    packs = block.packs
    kept = packs.slice(0, int(np.searchsorted(packs.pack_offsets, tokens)))
    is_cut_off = np.arange(len(packs.lengths)) >= len(kept.lengths)
    counts = []
    for source, whole in enumerate(block.counts):
        in_source = packs.origins["source"] == source
        # A block may hold a row more than once, so rows are taken off by their share and not by their number.
        distinct_rows = len(np.unique(packs.origins[in_source]))
        distinct_kept_rows = len(np.unique(packs.origins[in_source & ~is_cut_off]))
        packed_rows = whole.rows - whole.skipped_rows - whole.filtered_rows - whole.dropped_rows
        lost_rows = round(packed_rows * (1 - distinct_kept_rows / max(distinct_rows, 1)))
        lost_tokens = int(packs.lengths[in_source & is_cut_off].sum())
        lost_targets = int(packs.segment_targets[in_source & is_cut_off].sum())
        change = Counts(rows=-lost_rows, input_tokens=-lost_tokens, tokens=-lost_tokens, target_tokens=-lost_targets)
        counts.append(whole + change)
    return replace(block, packs=kept, counts=tuple(counts))


def check_packed_with(tokenizer: Tokenizer, sources: Sequence[Source]) -> None:
    """Refuse the output of `pack` if its ids stand for other tokens under this tokenizer."""
    file_by_vocabulary = {}
    for source in sources:
        may_use_ids = source.function or any(file_format.kind.tokenized for file_format in source.formats)
        if may_use_ids:
            for file in source.files:
                if isinstance(file, ParquetFile) and file.vocabulary:
                    file_by_vocabulary[file.vocabulary] = file
    for vocabulary, file in file_by_vocabulary.items():
        vocab_size, digest = json.loads(vocabulary)
        if tokenizer.vocabulary_digest(vocab_size) != digest:
            raise PackingError(
                f"{file.location} was packed with another tokenizer. Give the model.tokenizer, model.add_tokens and "
                "model.add_plain_tokens that it was made with, or pack or score the data again."
            )
