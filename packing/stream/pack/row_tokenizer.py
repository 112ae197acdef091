"""From chunks of rows to documents, and how much of each is kept."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.config.schema import DataConfig, Overlong
from packing.core.errors import PackingError
from packing.core.image_spans import IMAGE_KEYS, Image, outside_images
from packing.core.tokens import IGNORE, ORIGIN, REJECTED, SOURCE_IDS, Documents, Problem, sums
from packing.formats.chat import RowEncoder
from packing.formats.placeholders import Measured
from packing.formats.template import Templates
from packing.sources import base
from packing.sources.base import integers
from packing.stream.pack.cache import TokenCache, chat_recipe
from packing.stream.pack.fitting import kept_sides, spread, with_segments_marked
from packing.stream.pack.image_sizes import measure, without_stray_placeholders
from packing.stream.read.blocks import Chunk
from packing.stream.read.source import SOURCES, Source, metered_names, naming_file
from packing.stream.settings import PackSettings
from packing.tokenization.encoder import Encoder
from packing.tokenization.processor import Processor


@dataclass(frozen=True)
class Tokenized:
    """Each array has an entry for each document."""

    documents: Documents  # with the column `origins`
    kept: np.ndarray  # how many of its tokens are packed
    segmented: np.ndarray  # `marks` ends each of its segments
    bound: np.ndarray  # which are one example to an objective
    prepacked: np.ndarray
    opens_row: np.ndarray  # false for a row's further documents
    cached: np.ndarray  # 1: found in the cache; -1: tokenized and stored; 0: no cache
    images: dict[int, Image] = field(default_factory=dict)  # by key; not yet decoded

    @property
    def origins(self) -> np.ndarray:
        return self.documents.origins

    @cached_property
    def segments(self) -> Documents:
        offsets, ends = self.documents.offsets, self.documents.ends
        ends = ends[self.segmented[np.searchsorted(offsets, ends) - 1]]
        return Documents(self.documents.ids, np.diff(np.union1d(offsets, ends)), self.documents.token_columns)

    @cached_property
    def paired(self) -> np.ndarray:
        sides = self.documents.token_columns.get(REJECTED)
        return self.bound & (sides is not None and sums(sides, self.documents.offsets) > 0)

    def kept_at(self, capacity: int, policy: Overlong) -> np.ndarray:
        """Of examples, only a pair is ever cut."""
        documents, lengths = self.documents, self.documents.lengths
        whole = self.bound | self.prepacked
        kept = np.where(whole, lengths * (lengths <= capacity), kept_lengths(documents, capacity, policy))
        if not self.paired.any():
            return kept
        pairs = kept_sides(documents, capacity).sum(axis=1) * ((policy in ("auto", "truncate")) | (lengths <= capacity))
        return np.where(self.paired, pairs, kept)


class RowTokenizer:
    """Applies the row formats, the cache, and the policies for bad and long rows."""

    def __init__(
        self,
        settings: PackSettings | DataConfig,
        sources: Sequence[Source],
        encoder: Encoder,
        templates: Templates,
        cache: TokenCache | None = None,
        processor: Processor | None = None,
    ) -> None:
        if isinstance(settings, DataConfig):  # TEMPORARY: pass PackSettings
            self.config = settings
            settings = PackSettings.from_config(settings)
        self.settings, self.sources, self.encoder, self.cache = settings, sources, encoder, cache
        self.row_encoder = RowEncoder(settings.chat, encoder, templates, processor)

    def __call__(self, chunks: Sequence[Chunk]) -> Tokenized:
        processor = self.row_encoder.processor
        measured = [self._measured(chunk) for chunk in chunks]
        parts = [self._kept_documents(*each) for each in zip(chunks, measured, strict=True)]
        if any(each.packed_from for each in self.sources):
            parts = [(self._metered(chunk, part), cached) for chunk, (part, cached) in zip(chunks, parts, strict=True)]
        documents = Documents.join([part for part, _ in parts])
        documents = without_stray_placeholders(documents, processor) if processor else documents
        images = {e.key: e for own in measured for e in (own or {}).values() if isinstance(e, Image)}
        sizes = [len(chunk.kept) for chunk in chunks]
        origins = np.zeros(len(documents), ORIGIN)
        if chunks:
            origins["source"] = np.repeat([chunk.source for chunk in chunks], sizes)
            origins["file"] = np.repeat([chunk.file for chunk in chunks], sizes)
            origins["row"] = np.concatenate([chunk.rows.numbers[chunk.kept] for chunk in chunks])
        documents.segment_columns["origins"] = origins
        kinds = [self.sources[chunk.source].formats[chunk.file].kind for chunk in chunks]
        documents, row = spread(documents, self.settings.seq_len).divided()
        documents, several = with_segments_marked(documents)
        segmented = np.repeat(np.array([kind.segmented for kind in kinds], bool), sizes)[row]
        prepacked = np.repeat(np.array([kind.prepacked for kind in kinds], bool), sizes)[row]
        opens_row = np.diff(row, prepend=-1) > 0
        cached = np.repeat([cached for _, cached in parts], sizes)[row] * opens_row
        flags = (segmented | several, segmented & ~prepacked, prepacked, opens_row)
        rows = Tokenized(documents, documents.lengths, *flags, cached, images)
        self._enforce(rows)
        return replace(rows, kept=rows.kept_at(self.settings.seq_len, self.settings.overlong))

    def where(self, origin: np.void, exact: bool = False) -> str:
        return self.sources[origin["source"]].files[origin["file"]].where(int(origin["row"]), exact)

    def _measured(self, chunk: Chunk) -> Measured | None:
        """The cache has whole chunks, and its entries follow the images' bytes."""
        source, processor = self.sources[chunk.source], self.row_encoder.processor
        if not source.images or not processor:
            return None
        return measure(source, chunk.file, chunk.rows.batch if self.cache else chunk.compact().rows.batch, processor)

    def _kept_documents(self, chunk: Chunk, images: Measured | None) -> tuple[Documents, int]:
        source, batch = self.sources[chunk.source], chunk.rows.batch
        whole = len(chunk.kept) == len(batch)
        if self.cache is None or (source.formats[chunk.file].kind.tokenized and not source.function):
            documents, cached = self._convert(chunk, batch if whole else batch.take(chunk.kept), images), 0
        else:
            documents, cached = self._through_cache(self.cache, chunk, images)
            documents = documents if whole else documents.select(chunk.kept)
        if huge := np.flatnonzero(chunk.sizes[chunk.kept] > base.MAX_ROW_BYTES).tolist():  # the reader left them out
            problem = Problem(f"the row is over the limit of {base.MAX_ROW_BYTES:,} bytes")
            documents = replace(documents, problems=documents.problems | dict.fromkeys(huge, problem))
        return documents, cached

    def _metered(self, chunk: Chunk, documents: Documents) -> Documents:
        """With the token column `SOURCE_IDS`, which for the output of `pack` follows the names in its rows."""
        source, names = self.sources[chunk.source], metered_names(self.sources)
        if not source.packed_from:
            ids = np.full(len(documents.ids), names.index(source.name))
        else:
            rows = chunk.rows.batch.take(chunk.kept[documents.lengths > 0])
            given = pc.index_in(rows[SOURCES].flatten(), pa.array(names))
            lengths = integers(rows[source.formats[chunk.file].columns["seq_lengths"]].flatten())
            if given.null_count or len(given) != len(lengths) or lengths.sum() != len(documents.ids):
                raise PackingError(
                    f"The column '{SOURCES}' of {source.file(chunk.file).location} does not fit its folder's manifest. "
                    "Give the source a `name`, to train on all of it under that."
                )
            ids = np.repeat(integers(given), lengths)
        return replace(documents, token_columns=documents.token_columns | {SOURCE_IDS: ids.astype(np.int32)})

    def _through_cache(self, cache: TokenCache, chunk: Chunk, images: Measured | None) -> tuple[Documents, int]:
        source, batch, tokenizer = self.sources[chunk.source], chunk.rows.batch, self.encoder.tokenizer
        form = source.formats[chunk.file]
        base_recipe = self._recipes[form.kind.has_prompts or form.kind.tokenized]
        function = source.function.digests[0] if source.function else None
        reasoning = self.settings.chat.reasoning if form.kind.has_prompts else "auto"
        settings: list[Any] = [form.modifiers, sorted(form.ignored), reasoning]
        settings += [tokenizer.chat_opening, tokenizer.turn_ends]
        settings += [*form.kept, *[{"as_chat": True}] * form.as_chat]
        if images is not None:
            settings.append([[e.key, e.text] if isinstance(e, Image) else str(e) for e in images.values()])
        entry = cache.entry(json.dumps([base_recipe, form.kind.name, form.columns, function, settings]), batch)
        if (stored := cache.load(entry)) is not None:
            return stored, 1
        documents = self._convert(chunk, batch, images)
        cache.store(entry, documents)
        return documents, -1

    def _convert(self, chunk: Chunk, batch: pa.RecordBatch, images: Measured | None) -> Documents:
        with naming_file(source := self.sources[chunk.source], chunk.file):
            return replace(source.rows(chunk.file, batch), images=images).documents(self.row_encoder)

    @cached_property
    def _recipes(self) -> tuple[str, str]:
        """What decides the documents of text rows, and of all others."""
        plain = self.encoder.tokenizer.digest
        return plain, chat_recipe(plain, self.settings.chat.targets, self.row_encoder.templates)

    def _enforce(self, rows: Tokenized) -> None:
        documents, origins, paired, bound, prepacked = (
            rows.documents,
            rows.origins,
            rows.paired,
            rows.bound,
            rows.prepacked,
        )

        def refuse(rows: list[int], fault: str) -> None:
            if rows:
                row = min(rows, key=lambda row: origins[row].item())
                details = {"problem": documents.problems.get(row), "length": documents.lengths[row]}
                raise PackingError(f"{self.where(origins[row], exact=True)}: {fault.format(**details)}")

        config = self.settings
        if config.bad_rows == "error":
            refuse(documents.bad_rows(), "{problem}. Fix the row, or set data.bad_rows=skip.")
        too_long = documents.lengths > config.seq_len
        unfit = f"{{length:,}} tokens do not fit data.seq_len={config.seq_len}. Raise it"
        refuse(np.flatnonzero(too_long & prepacked).tolist(), unfit + " to the length that the data was packed at.")
        if config.overlong in ("split", "error"):
            both = ", or set data.overlong to truncate or drop. A pair counts both its sides, each with the prompt."
            refuse(np.flatnonzero(too_long & paired).tolist(), unfit + both)
        if config.overlong == "split":
            whole = ", or set data.overlong to truncate or drop. A row with images is never split."
            refuse(np.flatnonzero(too_long & (documents.image_counts > 0)).tolist(), unfit + whole)
        if config.overlong != "drop":
            refuse(np.flatnonzero(too_long & bound & ~paired).tolist(), unfit + ", or set data.overlong=drop.")
        if config.overlong == "error":
            refuse(np.flatnonzero(too_long).tolist(), unfit + ", or set data.overlong to split, truncate or drop.")
        vocab_size = self.encoder.tokenizer.vocab_size
        if len(documents.ids) and documents.ids.max() >= vocab_size:
            token = int(documents.ids.argmax())
            refuse(
                [int(np.searchsorted(documents.offsets, token, side="right")) - 1],
                f"the tokenizer gives the id {documents.ids[token]}, outside the model's vocabulary of {vocab_size}. "
                "Check that model.tokenizer belongs to model.name.",
            )


def kept_lengths(documents: Documents, capacity: int, policy: Overlong) -> np.ndarray:
    """The length of each document's kept prefix: 0 if it is dropped, over `capacity` if it is to be split.

    Under `error`, long documents are kept, for the caller to name.
    """
    lengths = documents.lengths
    too_long = lengths > capacity
    masked = documents.targets(lengths) < lengths - 1  # some later token has no loss: a prompt, as a rule
    if policy == "drop":
        kept = np.where(too_long, 0, lengths)
    elif policy in ("truncate", "auto") and too_long.any():
        answers = documents.ends
        starts = documents.offsets[:-1]
        before, fitting, held = (np.searchsorted(answers, starts + n, side="right") for n in (0, capacity, lengths))
        # After the last whole answer that fits, and inside one only when none does.
        cut = np.where(fitting > before, np.append(0, answers)[fitting] - starts, capacity)
        has_prompt = masked | (held > before)  # splitting would leave an answer without it
        kept = np.where(too_long & (has_prompt | (policy == "truncate")), cut, lengths)
    else:
        kept = lengths
    if (keys := documents.token_columns.get(IMAGE_KEYS)) is not None:
        kept = outside_images(keys, documents.offsets[:-1] + kept) - documents.offsets[:-1]
    if "labels" not in documents.token_columns:
        return kept
    # A one-token text has no target either, but it is no masked row, and every token of a text is kept.
    labelled = np.zeros(len(lengths), bool)
    labelled[lengths > 0] = documents.labels[documents.offsets[:-1][lengths > 0]] != IGNORE
    return np.where((documents.targets(kept) > 0) | (labelled & ~masked), kept, 0)
