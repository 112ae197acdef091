"""From chunks of rows to tokens: the row formats, the token cache, and the policies for bad and long rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.core import seeded
from packing.core.columns import (
    GROUP_KEYS,
    OPENS_ROLLOUT,
    ORIGIN,
    ORIGINS,
    RECORD_NUMBERS,
    SOURCE_IDS,
    STORED_REFERENCE,
)
from packing.core.documents import Documents
from packing.core.errors import PackingError
from packing.core.image_spans import Image
from packing.core.problems import Problem
from packing.core.ragged import offsets_of, run_starts, runs_at
from packing.core.rollouts import ROLLOUT_REWARD
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import Measured
from packing.formats.chat.template import Templates
from packing.sources import base
from packing.sources.base import digest_of
from packing.sources.column_types import integers
from packing.stream.pack.cache import TokenCache, describe_column
from packing.stream.pack.fitting import group_into_documents
from packing.stream.pack.group_statistics import with_group_shares, with_group_statistics
from packing.stream.pack.image_sizes import measure_images, refuse_stray_placeholders
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.blocks import Chunk
from packing.stream.read.group_keys import record_keys
from packing.stream.read.source import SOURCES, Source, metered_names, naming_file
from packing.stream.settings import PackSettings
from packing.tokenization.encoder import Encoder
from packing.tokenization.processor import Processor

_IMAGE_NAME_CHARS = 200


@dataclass(frozen=True)
class _TokenizedChunk:
    documents: Documents  # one row for each of `chunk.kept`
    images: Measured | None  # None if its source has no images
    cache_hit: bool
    cache_miss: bool


class RowTokenizer:
    """Tokenizes a block's chunks. It raises for a row that the settings neither keep nor skip."""

    def __init__(
        self,
        settings: PackSettings,
        sources: Sequence[Source],
        encoder: Encoder,
        templates: Templates,
        cache: TokenCache | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.settings = settings
        self.sources = sources
        self.encoder = encoder
        self.cache = cache
        self.processor = processor
        self.row_encoder = RowEncoder(settings.chat, encoder, templates, processor)

    def __call__(self, chunks: Sequence[Chunk]) -> Tokenized:
        parts = [self._tokenize_chunk(chunk) for chunk in chunks]
        table = Documents.join([part.documents for part in parts])
        if self.processor:
            table = refuse_stray_placeholders(table, self.processor)

        row_counts = np.array([len(chunk.kept) for chunk in chunks], np.int64)
        chunk_of_row = np.repeat(np.arange(len(chunks)), row_counts)

        def for_each_row(flags_by_chunk: list[bool]) -> np.ndarray:
            return np.array(flags_by_chunk, bool)[chunk_of_row]

        table = table.with_columns({ORIGINS: _row_origins(chunks, row_counts)[table.rows]})
        formats = [self.sources[chunk.source].formats[chunk.file].kind for chunk in chunks]
        is_from_pack = for_each_row([row_format.prepacked for row_format in formats])
        is_own_group = for_each_row([not self.sources[chunk.source].groups_span_rows for chunk in chunks])
        has_rollouts = OPENS_ROLLOUT in table.columns
        if has_rollouts:
            table = with_group_statistics(table, is_own_group=is_own_group, is_prepacked=is_from_pack)
        prepacked = is_from_pack
        if GROUP_KEYS in table.columns:  # the rows that `pack` has cut a pack of groups into are packed again
            prepacked = is_from_pack & ~np.concatenate([_are_in_groups(chunk) for chunk in chunks])
        together = for_each_row([row_format.keeps_rows_together for row_format in formats])
        bounds = group_into_documents(table, together, prepacked, self.settings.seq_len)

        rows = table.rows[bounds[:-1]]  # of each document
        opens_row = run_starts(rows)
        measured = [image for part in parts if part.images for image in part.images.values()]
        tokenized = Tokenized(
            segments=table,
            bounds=bounds,
            prepacked=prepacked[rows],
            is_pair=for_each_row([row_format.cuts_pairs for row_format in formats])[rows],
            cache_hit=for_each_row([part.cache_hit for part in parts])[rows] & opens_row,
            cache_miss=for_each_row([part.cache_miss for part in parts])[rows] & opens_row,
            images={image.key: image for image in measured if isinstance(image, Image)},
            seq_len=self.settings.seq_len,
            overlong=self.settings.overlong,
            image_files=self._image_files(chunks, parts),
        )
        if has_rollouts:
            tokenized = with_group_shares(tokenized, is_own_group=is_own_group, is_prepacked=is_from_pack)
        self._enforce_policies(tokenized)
        return tokenized

    def where(self, origin: np.void, exact: bool = False) -> str:
        """Name a row for a message, by its file and its place there. `exact` is as in `DataFile.where`."""
        return self.sources[origin["source"]].files[origin["file"]].where(int(origin["row"]), exact)

    def _tokenize_chunk(self, chunk: Chunk) -> _TokenizedChunk:
        source = self.sources[chunk.source]
        batch = chunk.rows.batch
        keeps_all_rows = len(chunk.kept) == len(batch)
        images = self._measure_images(chunk)
        is_tokenized = source.formats[chunk.file].kind.tokenized and not source.function

        cache_hit = False
        cache_miss = False
        if self.cache is None or is_tokenized:
            documents = self._apply_format(chunk, batch if keeps_all_rows else batch.take(chunk.kept), images)
        else:
            # An entry has the whole chunk, so that it also serves a run that keeps other rows of it.
            entry = self.cache.entry(self._cache_recipe(chunk, images), batch)
            stored = self.cache.load(entry)
            cache_hit = stored is not None
            cache_miss = stored is None
            if stored is None:
                stored = self._apply_format(chunk, batch, images)
                self.cache.store(entry, stored)
            documents = stored if keeps_all_rows else stored.select_rows(chunk.kept)

        huge_rows = np.flatnonzero(chunk.sizes[chunk.kept] > base.MAX_ROW_BYTES).tolist()
        if huge_rows:  # the reader has left their content out
            problem = Problem(f"the row is over the limit of {base.MAX_ROW_BYTES:,} bytes")
            documents = replace(documents, problems=documents.problems | dict.fromkeys(huge_rows, problem))
        if source.grouping:
            documents = documents.with_columns(
                {GROUP_KEYS: _keys_in_stream(documents.column(GROUP_KEYS), chunk.source)}
            )
        if any(other.packed_from for other in self.sources):
            documents = documents.with_columns({SOURCE_IDS: self._source_ids(chunk, documents)})
        return _TokenizedChunk(documents, images, cache_hit, cache_miss)

    def _measure_images(self, chunk: Chunk) -> Measured | None:
        source = self.sources[chunk.source]
        if not source.images or not self.processor:
            return None
        # A cache entry has the whole chunk, and its key follows the bytes of all those images.
        batch = chunk.rows.batch if self.cache else chunk.compact().rows.batch
        return measure_images(source, chunk.file, batch, self.processor)

    def _image_files(self, chunks: Sequence[Chunk], parts: Sequence[_TokenizedChunk]) -> dict[str, int]:
        """Return the key of each image file that the rows name, or 0 for a bad one, wherever the data now lies."""
        keys = {}
        for chunk, part in zip(chunks, parts, strict=True):
            for reference, image in (part.images or {}).items():
                if isinstance(reference, bytes) or (isinstance(image, Image) and isinstance(image.file, bytes)):
                    continue  # the row itself holds it
                name = f"{reference[-_IMAGE_NAME_CHARS:]} of {self.sources[chunk.source].file(chunk.file).name}"
                keys[name] = image.key if isinstance(image, Image) else 0
        return keys

    def _apply_format(self, chunk: Chunk, batch: pa.RecordBatch, images: Measured | None) -> Documents:
        source = self.sources[chunk.source]
        rows = replace(source.rows(chunk.file, batch), images=images)
        with naming_file(source, chunk.file):
            documents = rows.documents(self.row_encoder)
            if not source.grouping:
                return documents.without_columns(GROUP_KEYS)
            if source.is_prepacked:  # its segments have their own keys
                return documents
            keys = record_keys(rows, source.grouping).view(np.int64)
        records = documents.columns.get(RECORD_NUMBERS, documents.rows[run_starts(documents.examples)])
        return documents.with_columns({GROUP_KEYS: keys[records]})

    def _source_ids(self, chunk: Chunk, documents: Documents) -> np.ndarray:
        """Make the values of `SOURCE_IDS`. For the output of `pack`, they follow the names in its rows."""
        source = self.sources[chunk.source]
        names = metered_names(self.sources)
        if not source.packed_from:
            return np.full(len(documents.lengths), names.index(source.name), np.int32)

        rows = chunk.rows.batch.take(chunk.kept[documents.row_lengths > 0])
        stored_ids = pc.index_in(rows[SOURCES].flatten(), pa.array(names))
        stored_lengths = integers(rows[source.formats[chunk.file].columns["seq_lengths"]].flatten())
        fits_tokens = len(stored_ids) == len(stored_lengths) and stored_lengths.sum() == len(documents.ids)
        if stored_ids.null_count or not fits_tokens:
            raise PackingError(
                f"The column '{SOURCES}' of {source.file(chunk.file).location} does not fit its folder's manifest. "
                "Give the source a `name`, to train on all of it under that."
            )
        has_tokens = documents.lengths > 0
        stored_segments = runs_at(offsets_of(stored_lengths), documents.offsets[:-1][has_tokens])
        source_ids = np.zeros(len(documents.lengths), np.int32)
        source_ids[has_tokens] = integers(stored_ids)[stored_segments]
        return source_ids

    def _cache_recipe(self, chunk: Chunk, images: Measured | None) -> str:
        """Spell out everything, apart from the rows themselves, that decides a chunk's documents."""
        source = self.sources[chunk.source]
        file_format = source.formats[chunk.file]
        row_format = file_format.kind
        tokenizer = self.encoder.tokenizer
        recipe: dict[str, object] = {
            "tokenizer": self._tokenizer_digest,
            "chat_opening": tokenizer.chat_opening,
            "turn_ends": tokenizer.turn_ends,
            "targets": self.settings.chat.targets,
            "format": row_format.name,
            "format_code": row_format.digest,
            "output_columns": [describe_column(column) for column in row_format.output_columns],
            "columns": file_format.columns,
            "modifiers": file_format.modifiers,
            "ignored": sorted(file_format.ignored),
            "keep_columns": file_format.kept,
            "as_chat": file_format.as_chat,
            "expects_images": file_format.expects_images,
            "function": source.function.digest if source.function else None,
        }
        if source.grouping:
            recipe["grouping"] = [source.grouping.column, source.grouping.last_turn]
        if row_format.has_prompts:
            recipe["chat"] = self._chat_digest
        if file_format.system_prompt:
            recipe["system_prompt"] = file_format.system_prompt
        if images is not None:
            recipe["images"] = [
                [image.key, image.text] if isinstance(image, Image) else str(image) for image in images.values()
            ]
        return json.dumps(recipe, sort_keys=True)

    @cached_property
    def _tokenizer_digest(self) -> str:
        return self.encoder.tokenizer.digest

    @cached_property
    def _chat_digest(self) -> str:
        """A hash of what decides the tokens of chats, and not of text."""
        chat = self.settings.chat
        templates = {
            name: [template.source, template.variables, template.date]
            for name, template in self.row_encoder.templates.items()
        }
        return digest_of(json.dumps([chat.reasoning, chat.strict, templates], default=str).encode())

    def _enforce_policies(self, tokenized: Tokenized) -> None:
        """Raise for a bad row, a long row or an unknown id, unless data.bad_rows or data.overlong deals with it."""
        documents = tokenized.documents
        if self.settings.bad_rows == "error" and (bad_documents := documents.bad_rows()):
            document = _first_in_file_order(tokenized, bad_documents)
            fault = f"{documents.problems[document]}. Fix the row, or set data.bad_rows=skip."
            raise self._error_at(tokenized, document, fault)

        self._refuse_long_documents(tokenized)

        vocab_size = self.encoder.tokenizer.vocab_size
        if len(documents.ids) and documents.ids.max() >= vocab_size:
            token = documents.ids.argmax()
            fault = (
                f"the tokenizer gives the id {documents.ids[token]}, outside the model's vocabulary of {vocab_size}. "
                "Check that model.tokenizer belongs to model.name."
            )
            raise self._error_at(tokenized, int(runs_at(documents.offsets, np.asarray(token))), fault)

    def _refuse_long_documents(self, tokenized: Tokenized) -> None:
        seq_len = self.settings.seq_len
        overlong = self.settings.overlong
        lengths = tokenized.needed_lengths
        too_long = lengths > seq_len

        def refuse(is_refused: np.ndarray, other_remedy: str) -> None:
            if is_refused.any():
                document = _first_in_file_order(tokenized, np.flatnonzero(is_refused).tolist())
                advice = self.settings.advice_to_fit(lengths[document])
                fault = f"{lengths[document]:,} tokens do not fit data.seq_len={seq_len}. {advice}, or {other_remedy}"
                raise self._error_at(tokenized, document, fault)

        repack = "pack the data again at this length. Packed rows need the length that the data was packed at."
        refuse(too_long & tokenized.prepacked, repack)
        if STORED_REFERENCE in tokenized.segments.columns and overlong != "drop":
            has_scores = np.zeros_like(too_long)
            first_tokens = tokenized.documents.offsets[:-1][too_long]
            has_scores[too_long] = ~np.isnan(tokenized.segments.columns[STORED_REFERENCE][first_tokens])
            refuse(has_scores, "run `packing score` at this length. The row's scores are of all its tokens.")
        truncate_or_drop = "set data.overlong to truncate or drop."
        if overlong in ("split", "error"):
            remedy = f"{truncate_or_drop} Each side of a pair must fit, with the prompt."
            refuse(too_long & tokenized.is_pair, remedy)
        if ROLLOUT_REWARD in tokenized.segments.columns:
            refuse(tokenized.is_split, f"{truncate_or_drop} A rollout is never split.")
        if self.settings.whole_groups and GROUP_KEYS in tokenized.segments.columns:
            is_grouped = tokenized.segments.column_by_segment(GROUP_KEYS)[tokenized.bounds[:-1]] != 0
            refuse(tokenized.is_split & is_grouped, f"{truncate_or_drop} Under data.whole_groups, it cannot be split.")
        if overlong == "split":
            has_images = tokenized.documents.image_counts > 0
            refuse(too_long & has_images, f"{truncate_or_drop} A row with images is never split.")
        if overlong != "drop":
            refuse(too_long & tokenized.is_indivisible, "set data.overlong=drop.")
        if overlong == "error":
            refuse(too_long, "set data.overlong to split, truncate or drop.")

    def _error_at(self, tokenized: Tokenized, document: int, fault: str) -> PackingError:
        return PackingError(f"{self.where(tokenized.origins[document], exact=True)}: {fault}")


def _are_in_groups(chunk: Chunk) -> np.ndarray:
    """Give a mask over the chunk's kept rows."""
    if chunk.group_keys is None:
        return np.zeros(len(chunk.kept), bool)
    return chunk.group_keys[chunk.kept] != 0


def _keys_in_stream(keys: np.ndarray, source: int) -> np.ndarray:
    """Make one source's group keys differ from those of every other source. 0 stays 0."""
    mixed = seeded.mixed(keys.view(np.uint64) + np.uint64(seeded.number("source", source))) | np.uint64(1)
    return np.where(keys != 0, mixed.view(np.int64), 0)


def _first_in_file_order(tokenized: Tokenized, documents: list[int]) -> int:
    return min(documents, key=lambda document: tokenized.origins[document].item())


def _row_origins(chunks: Sequence[Chunk], row_counts: np.ndarray) -> np.ndarray:
    origins = np.zeros(row_counts.sum(), ORIGIN)
    if chunks:
        origins["source"] = np.repeat([chunk.source for chunk in chunks], row_counts)
        origins["file"] = np.repeat([chunk.file for chunk in chunks], row_counts)
        origins["row"] = np.concatenate([chunk.rows.numbers[chunk.kept] for chunk in chunks])
    return origins
