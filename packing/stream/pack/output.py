"""What `pack` writes: packed blocks as parquet files, and the account of rows and tokens."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packing.core.errors import PackingError
from packing.core.tokens import WEIGHTS, Packs, offsets_of, ranges
from packing.sources.listing import PACK_FORMAT_VERSION
from packing.sources.parquet import VOCABULARY, ParquetFile
from packing.storage.location import Location, writing_to
from packing.stream.cursor import Counts
from packing.stream.pack.cache import TokenCache
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.source import Source, metered_names
from packing.stream.spec import StreamSpec
from packing.tokenization.encoder import Tokenizer

# A dictionary of ids, and statistics of them, cost more time than tokenizing and help no reader.
_PARQUET = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
_FILE_BYTES, _GROUP_BYTES = 256 << 20, 16 << 20
_IMAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})  # as `datasets` has it


class PartWriter:
    """Gathers blocks into files, as a row group each. A file appears when it is closed."""

    def __init__(self, folder: Location, spec: StreamSpec) -> None:
        size = max(spec.tokenizer.tokens()) + 1
        # Each file has the vocabulary, so that a copy of some of them does too.
        self.folder, self.notes = folder, {VOCABULARY: json.dumps([size, spec.tokenizer.vocabulary_digest(size)])}
        self.open, self.schema = ExitStack(), None
        self.held: list[pa.Table] = []  # parts of blocks with images, which are too small for a row group each

    @property
    def full(self) -> bool:
        return self.schema is not None and self.sink.tell() >= _FILE_BYTES

    def write(self, table: pa.Table, name: str) -> None:
        """`name` is for the file, if none is open."""
        if self.schema is None:
            self.schema = table.schema
            self.open.enter_context(writing_to(self.folder))
            self.sink = self.open.enter_context((self.folder / name).create())
            self.writer = self.open.enter_context(
                pq.ParquetWriter(self.sink, table.schema.with_metadata(self.notes), **_PARQUET)
            )
        self.held.append(table)
        if "images" not in table.column_names or sum(each.nbytes for each in self.held) >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self.held:
            self.writer.write_table(pa.concat_tables(self.held))
            self.held = []

    def close(self) -> None:
        self._flush()
        self.schema = None
        self.open.close()

    def complete(self, name: str, weighted: bool) -> None:
        """Give a file the columns that it lacks: readers of a folder take the first file's for those of all."""
        with (self.folder / name).open() as handle, self.open:
            file = pq.ParquetFile(handle)
            names, self.schema = file.schema_arrow.names, None
            if "position_ids" in names and (WEIGHTS in names or not weighted):
                return
            for table in map(file.read_row_group, range(file.num_row_groups)):
                offsets = table["input_ids"].combine_chunks().offsets.to_numpy()
                positions = _positions(table["seq_lengths"].combine_chunks().flatten().to_numpy())
                if "position_ids" not in names:
                    table = table.add_column(names.index("rows") + 1, "position_ids", lists(offsets, positions))
                if weighted and WEIGHTS not in names:
                    table = table.append_column(WEIGHTS, lists(offsets, np.ones(len(positions), np.float32)))
                self.write(table, name)
            self._flush()


def cut_block(block: PackedBlock, tokens: int) -> PackedBlock:
    """Up to the pack that reaches `tokens`. What was skipped, dropped or truncated stays in the counts."""
    kept = block.packs.slice(0, int(np.searchsorted(block.packs.pack_offsets, tokens)))
    counts = []
    for source, whole in enumerate(block.counts):
        own, left = block.packs.origins["source"] == source, np.arange(len(block.packs.lengths)) >= len(kept.lengths)
        rows = [len(np.unique(block.packs.origins[each])) for each in (own, own & ~left)]
        size, targets = (int(each[own & left].sum()) for each in (block.packs.lengths, block.packs.segment_targets))
        gone = round(
            (whole.rows - whole.skipped_rows - whole.filtered_rows - whole.dropped_rows)
            * (1 - rows[1] / max(rows[0], 1))
        )
        counts.append(whole + Counts(rows=-gone, input_tokens=-size, tokens=-size, target_tokens=-targets))
    return replace(block, packs=kept, counts=tuple(counts))


def check_packed_with(tokenizer: Tokenizer, sources: Sequence[Source]) -> None:
    """Refuse packs whose ids stand for other tokens."""
    packed = (each for each in sources if each.function or any(form.kind.tokenized for form in each.formats))
    files = (each for source in packed for each in source.files if isinstance(each, ParquetFile))
    for stamp, file in {each.vocabulary: each for each in files}.items():
        if stamp and tokenizer.vocabulary_digest(json.loads(stamp)[0]) != json.loads(stamp)[1]:
            raise PackingError(
                f"{file.location} was packed with another tokenizer. Give the model.tokenizer, model.add_tokens and "
                "model.add_plain_tokens that it was packed with, or pack the data again."
            )


def lists(offsets: np.ndarray, values: object) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _positions(lengths: np.ndarray) -> np.ndarray:
    return ranges(np.zeros(len(lengths), np.int64), lengths).astype(np.int32)


def packs_table(packs: Packs, sources: tuple[Source, ...], weighted: bool = False) -> pa.Table:
    origins, (token_columns, segment_columns) = packs.origins, packs.own_columns()
    files = pa.array([{"bytes": each.file} for each in packs.images_in_order()], _IMAGE)
    images = lists(offsets_of(packs.image_counts)[packs.bounds], files)
    if weighted:
        token_columns[WEIGHTS] = packs.column(WEIGHTS, np.float32)
    places, place = np.unique(origins["source"].astype(np.int64) << 32 | origins["file"], return_inverse=True)
    names = [sources[each >> 32].files[each & 0xFFFFFFFF].name for each in places.tolist()]
    return pa.table(
        {
            "input_ids": lists(packs.pack_offsets, packs.ids),
            "labels": lists(packs.pack_offsets, packs.labels),
            "seq_lengths": lists(packs.bounds, packs.lengths.astype(np.int32)),
            "sources": lists(packs.bounds, pa.array(metered_names(sources)).take(packs.source_ids)),
            "files": lists(packs.bounds, pa.array(names, pa.string()).take(place)),
            "rows": lists(packs.bounds, np.ascontiguousarray(origins["row"])),
            "position_ids": lists(packs.pack_offsets, _positions(packs.lengths)),
            **{name: lists(packs.pack_offsets, each) for name, each in token_columns.items()},
            **{name: lists(packs.bounds, each) for name, each in segment_columns.items()},
            **({"images": images} if any(each.images for each in sources) else {}),
        }
    )


def make_manifest(spec: StreamSpec, packs: int, counts: Sequence[Counts]) -> dict[str, Any]:
    def numbers(counts: Counts) -> dict[str, int]:
        return {key: each for key, each in counts.numbers().items() if spec.processor or not key.startswith("image")}

    total = sum(counts, Counts())
    return {
        "format_version": PACK_FORMAT_VERSION,
        **numbers(total),
        "packs": packs,
        "fill": total.tokens / max(packs * spec.config.seq_len, 1),
        "seq_len": spec.config.seq_len,
        "packing": spec.config.packing,
        **({"packed_from": spec.names} if any(each.packed_from for each in spec.sources) else {}),
        **({"cache": {"hits": total.cache_hits, "misses": total.cache_misses}} if spec.config.cache_dir else {}),
        "sources": {
            source.name: {**numbers(source_counts), "skipped_by_reason": source_counts.skipped_by_reason}
            | ({"omitted": source_counts.omitted} if source_counts.omitted else {})
            for source, source_counts in zip(spec.sources, counts, strict=True)
        },
    }


def describe_account(spec: StreamSpec, counts: Sequence[Counts]) -> str:
    lines = []
    total = sum(counts, Counts())
    for source, estimate, tally in zip(spec.sources, spec.estimates, counts, strict=True):
        line = (
            f"  {source.name}: {tally.rows:,} rows read, {tally.input_tokens:,} tokens; {tally.split_rows:,} split, "
            f"{tally.truncated_rows:,} truncated ({tally.truncated_tokens:,} tokens), "
            f"{tally.dropped_rows:,} dropped ({tally.dropped_tokens:,} tokens), {tally.skipped_rows:,} skipped as bad"
        )
        if source.images:
            line += f"; {tally.images:,} images ({tally.image_tokens:,} tokens)"
        if source.function:
            line += f", {tally.filtered_rows:,} filtered out"
        if len(counts) > 1:
            line += f"; {tally.tokens / max(total.tokens, 1):.1%} of the tokens"
        if tally.rows > 1.05 * estimate.rows > 0:
            line += f"; repeated: read about {tally.rows / estimate.rows:.1f} times"
        lines.append(line)
        lines += [f"    {count:,} × {reason}" for reason, count in tally.skipped_by_reason.items()]
        lines += [f"    such as {example}" for example in tally.skipped_examples]
        lines += [f"    {count:,} × {what} is left out of the row's tokens" for what, count in tally.omitted.items()]
    if spec.config.cache_dir:
        folder = TokenCache.at(spec.config.cache_dir).folder
        lines.append(
            f"  Token cache: {total.cache_hits:,} hits and {total.cache_misses:,} misses, in rows; "
            f"{sum(folder.files().values()) / 1e6:,.1f} MB. To clear it, delete {folder}"
        )
    return "\n".join(lines)
