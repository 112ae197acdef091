"""Reading one call's rows: finding their formats, and tokenizing them as a stream would."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from packing.config.data import DataConfig, SourceConfig
from packing.config.messages import explain_fault
from packing.core.columns import IMAGE_KEYS, STORED_REFERENCE
from packing.core.console import notice, warn
from packing.core.errors import PackingError
from packing.core.image_spans import Image
from packing.core.ragged import runs_at
from packing.core.rollouts import GROUP_SIZE
from packing.core.tokens import Packs
from packing.formats import ANY_FORMAT, check_types, find_format, fitting_formats
from packing.formats.base import FileFormat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.modifiers import VERDICTS
from packing.formats.rows.scored import TOKENS_DIGEST
from packing.objectives.base import Objective
from packing.sources.in_memory import ROWS, AlikeRows, MemoryFile, name_row, sort_by_columns
from packing.sources.index import Files
from packing.sources.records import BadRow
from packing.storage.location import Location
from packing.stream.answers import resolve_as_chat
from packing.stream.pack.block_packer import copy_into_packs
from packing.stream.pack.decoding import with_pixels
from packing.stream.pack.image_sizes import detect_images, expect_images, name_image_in
from packing.stream.pack.packers import split
from packing.stream.pack.row_tokenizer import RowTokenizer
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.blocks import Chunk
from packing.stream.read.source import Source
from packing.stream.settings import Grouping, PackSettings
from packing.stream.startup import RowReading
from packing.tokenization.encoder import Encoder, checked_encoder
from packing.tokenization.pretrained import Pretrained
from packing.training.own_loop.call import CallRows
from packing.training.own_loop.function_columns import number_columns, refuse_lacking_columns

# The keys of a source that a call takes as keyword arguments.
SOURCE_KEYS = ("format", "columns", "ignore_columns", "as_chat", "system_prompt", "group_by", "image_root")
GROUP = "group"  # the column that `group_by: auto` stands for, where the rows have it
_CHECKED_ROWS = 48  # against transformers' own tokenizer and template, the first time that a format is seen
_ENDLESS_PACK = 1 << 40


@dataclass(frozen=True)
class Purpose:
    """What the rows are read for."""

    objective: Objective | None = None  # None: only for their log-probabilities
    is_users_own: bool = False  # the objective may then read any column of numbers


class CallReader:
    def __init__(self, data: DataConfig, pretrained: Pretrained, reading: RowReading, longest_row: int) -> None:
        self.reading = reading
        self.encoder = Encoder(reading.tokenizer)
        self._data = data
        self._pretrained = pretrained
        self._settings = PackSettings(
            seq_len=longest_row,
            packer="none",
            overlong="error" if data.overlong == "auto" else data.overlong,
            bad_rows=data.bad_rows,
            chat=reading.chat,
            position_limit=pretrained.position_limit,
        )
        self._row_encoder = RowEncoder(reading.chat, self.encoder, reading.templates, reading.processor)
        self._checked_formats: set[str] = set()
        self._as_chat: dict[Hashable, bool] = {}  # what `as_chat: auto` has become, for each kind of row
        self._announced: set[str] = set()
        self._warned_of: set[str] = set()

    def read(self, rows: Any, purpose: Purpose, source_keys: Mapping[str, Any]) -> CallRows:
        """Tokenize the rows, or raise an error that names a bad one. `source_keys` are any of `SOURCE_KEYS`."""
        parts = sort_by_columns(rows)
        row_count = sum(len(part.numbers) for part in parts)
        with _in_the_words_of_a_call(), self._undoing_choices_on_failure():
            config = self._source_config(source_keys, purpose, parts)
            if not parts:
                return CallRows(row_count)
            source = self._open(parts, config, purpose)
            has_reference = _has_reference(source, purpose)
            tokenized = self._tokenize(source, purpose)
            packs = self._as_packs(tokenized)
        if source.formats[0].kind.compares_rows:
            self._warn_of_lone_rollouts(tokenized)
        self._warn_of_lost_tokens(tokenized)
        is_cut = (tokenized.kept > 0) & (tokenized.kept < tokenized.documents.lengths)
        truncated_rows = len(np.unique(tokenized.origins["row"][is_cut]))
        left_out_rows = len(np.setdiff1d(tokenized.origins["row"], packs.origins["row"] if packs else []))
        return CallRows(row_count, packs, truncated_rows, left_out_rows, has_reference)

    @contextmanager
    def _undoing_choices_on_failure(self) -> Iterator[None]:
        as_chat = dict(self._as_chat)
        try:
            yield
        except BaseException:
            self._as_chat = as_chat
            raise

    def _source_config(self, given: Mapping[str, Any], purpose: Purpose, parts: list[AlikeRows]) -> SourceConfig:
        try:
            config = SourceConfig.model_validate({"path": ROWS, **given})
        except ValidationError as error:
            raise PackingError(explain_fault(error.errors()[0])) from None
        objective = purpose.objective
        changes = {}
        if objective and objective.source_format:
            if config.format not in ("auto", objective.source_format, *objective.also_reads):
                raise PackingError(f"This objective cannot train on rows of the format {config.format}.")
            changes["format"] = objective.source_format
        has_groups = objective and (objective.needs_whole_groups or purpose.is_users_own)
        if not has_groups:
            changes["group_by"] = "none"
        elif config.group_by == "auto" and (column := _find_group_column(parts, config)):
            changes["group_by"] = column
        return config.model_copy(update=changes)

    def _open(self, parts: list[AlikeRows], config: SourceConfig, purpose: Purpose) -> Source:
        """Make a source with a file for each part."""
        sources = [self._open_part(part, config, purpose) for part in parts]
        refuse_lacking_columns(parts, [source.formats[0] for source in sources])
        grouping = None
        wants_groups = config.group_by == "auto" and purpose.objective and purpose.objective.needs_whole_groups
        if config.group_column or wants_groups:
            grouping = Grouping(config.group_column, last_turn=self._data.targets == "last_turn")
        return replace(
            sources[0],
            files=Files.of(sources[0].files.folder, [source.file(0) for source in sources]),
            formats=tuple(source.formats[0] for source in sources),
            images=any(source.images for source in sources),
            grouping=grouping,
        )

    def _open_part(self, part: AlikeRows, config: SourceConfig, purpose: Purpose) -> Source:
        where = name_row(part.numbers[0])
        file_format = _find_format(where, part.columns, config, purpose)
        read_columns = [*file_format.named.values(), *filter(None, [config.group_column])]
        unread = [
            column
            for column in part.columns
            if column not in read_columns and column.lower() not in (*file_format.ignored, *file_format.kind.notes)
        ]
        if purpose.is_users_own:
            numbers = number_columns(part, unread, file_format)
            file_format = replace(file_format, kept=tuple(dict.fromkeys([*self._data.keep_columns, *numbers])))
            read_columns += file_format.kept
        for column in read_columns:
            if column not in part.columns:
                reason = "names the groups" if column == config.group_column else "data.keep_columns lists"
                raise PackingError(f"{where} has no '{column}', which {reason}.")
        if self.reading.processor:  # so that they are refused, and not left out in silence
            read_columns += [column for column in unread if file_format.is_unread_image(column)]
        if purpose.objective:
            self._announce_unread([column for column in unread if column not in read_columns], file_format)

        file = _as_file(part, list(dict.fromkeys(read_columns)), file_format)
        files = Files.of(Location.of(os.getcwd()), [file])  # the folder that the paths of images must lie in
        return self._settled(Source(ROWS, config, files, (file_format,)), part)

    def _settled(self, source: Source, part: AlikeRows) -> Source:
        """Settle what the model and the config decide about the rows, as `settle_row_reading` does for a stream."""
        file_format = source.formats[0]
        if self.reading.processor:
            (source,) = detect_images([source], self._pretrained.config)
            source = expect_images(source)
        if file_format.kind.tokenized:
            return source
        if file_format.kind.has_prompts:
            source = source.with_formats(system_prompt=self._data.system_prompt_of(source.config))
        if source.config.as_chat == "auto" and self.reading.templates and "prompt" in file_format.columns:
            source = source.with_formats(as_chat=self._choose_as_chat(source, part))
        if file_format.kind.name not in self._checked_formats:
            self._check_against_transformers(source)
            self._checked_formats.add(file_format.kind.name)
        return source

    def _choose_as_chat(self, source: Source, part: AlikeRows) -> bool:
        """The first call with such strings decides, so that a row has the same tokens whichever rows come with it."""
        file_format = source.formats[0]
        column = file_format.columns["prompt"]
        key = (column, file_format.kind.answers, bool(file_format.system_prompt))
        if key in self._as_chat:
            return self._as_chat[key]
        as_chat = resolve_as_chat(source, self.reading.tokenizer.added).formats[0].as_chat
        if isinstance(part.first_cell(column), str):
            self._as_chat[key] = as_chat
            outcome = "becomes the user's message" if as_chat else "is joined to its answer with no chat template"
            notice(f"A string in '{column}' {outcome}. A call's as_chat={not as_chat} changes that.")
        return as_chat

    def _check_against_transformers(self, source: Source) -> None:
        rows = source.rows(0, next(source.read(0, 0)).batch.slice(0, _CHECKED_ROWS))
        reference = self._pretrained.tokenizer
        texts = rows.format.kind.checked_texts(rows, self._row_encoder, reference)
        encoder = checked_encoder(self.encoder.tokenizer, reference, texts)
        if encoder.tokenizer.fast != self.encoder.tokenizer.fast:
            self.encoder = encoder
            self._row_encoder = RowEncoder(self.reading.chat, encoder, self.reading.templates, self.reading.processor)

    def _announce_unread(self, columns: list[str], file_format: FileFormat) -> None:
        new_columns = [column for column in columns if column not in self._announced]
        if new_columns:
            notice(f"Rows of the format {file_format.kind.name}. Not read: {', '.join(new_columns)}.")
            self._announced.update(new_columns)

    def _warn_of_lone_rollouts(self, tokenized: Tokenized) -> None:
        if (tokenized.segments.columns[GROUP_SIZE] <= 1).all():
            self._warn_once(
                "lone rollouts",
                "No two rows of this call are in one group, so no reward can be compared with another, and nothing "
                "is learnt. Give all rollouts of a `group` in one call, or give each an `advantage`.",
            )

    def _warn_of_lost_tokens(self, tokenized: Tokenized) -> None:
        """The config may have been written for a run, and `log_probs` returns no counts."""
        rows = tokenized.origins["row"]
        too_long = rows[tokenized.needed_lengths > tokenized.seq_len]
        if len(too_long):
            self._warn_once(
                "long rows",
                f"{name_row(too_long.min())} has over {tokenized.seq_len:,} tokens, so "
                f"data.overlong={tokenized.overlong} applies to it, and to any later such row.",
            )
        if bad_documents := tokenized.documents.bad_rows():
            first = min(bad_documents, key=lambda document: rows[document])
            self._warn_once(
                "bad rows",
                f"{name_row(rows[first])}: {tokenized.documents.problems[first]}. "
                "data.bad_rows=skip leaves it out, and any later bad row.",
            )

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned_of:
            warn(text)
            self._warned_of.add(subject)

    def _tokenize(self, source: Source, purpose: Purpose) -> Tokenized:
        chunks = [
            Chunk(0, file, rows, sizes=np.zeros(len(rows.places), np.int64), kept=np.arange(len(rows.places)))
            for file in range(len(source.files))
            for rows in source.read(file, 0)
        ]
        whole_groups = bool(purpose.objective and purpose.objective.needs_whole_groups)
        settings = replace(self._settings, whole_groups=whole_groups)
        tokenize = RowTokenizer(
            settings, [source], self.encoder, self.reading.templates, processor=self.reading.processor
        )
        tokenize.row_encoder = self._row_encoder  # which has learnt the template and the tokens' sizes already
        return tokenize(chunks)

    def _as_packs(self, tokenized: Tokenized) -> Packs | None:
        """Give each document a pack of its own. It is micro-batches that join them, by their prefixes."""
        layout = split(np.where(tokenized.is_split, 0, tokenized.kept), _ENDLESS_PACK)
        layout += split(np.where(tokenized.is_split, tokenized.kept, 0), tokenized.seq_len)
        if not len(layout):
            return None
        no_sharing = np.zeros(len(tokenized.segments.lengths), np.int64)
        packs = copy_into_packs(tokenized, layout, no_sharing, block_number=0)
        if not packs.images:
            return packs
        assert self.reading.processor

        def decode_each(decode: Callable[[Image], Image], images: Iterable[Image]) -> Iterator[Image]:
            for image in images:
                try:
                    yield decode(image)
                except BadRow as bad:
                    first_token = np.argmax(packs.columns[IMAGE_KEYS] // 2 == image.key // 2)
                    row = packs.origins["row"][runs_at(packs.offsets, np.asarray(first_token))]
                    raise PackingError(f"{name_row(row)}: {name_image_in(bad.problem, image.file)}.") from None

        return with_pixels(packs, self.reading.processor, decode_each)


def _find_group_column(parts: list[AlikeRows], config: SourceConfig) -> str | None:
    """Find the rows' column of groups as in a file: under its name in `columns`, in any case, unless it is ignored."""
    name = config.columns.get(GROUP, GROUP)
    if name.lower() in (ignored.lower() for ignored in config.ignore_columns):
        return None
    columns = [column for part in parts for column in part.columns]
    if name in columns:
        return name
    return next((column for column in columns if column.strip().lower() == name.lower()), None)


def _find_format(where: str, columns: tuple[str, ...], config: SourceConfig, purpose: Purpose) -> FileFormat:
    """Find the format as for a file, except that ids win over any text beside them, such as a rollout's answer."""

    def ignoring(names: Iterable[str]) -> SourceConfig:
        return config.model_copy(update={"ignore_columns": (*config.ignore_columns, *names)})

    if purpose.objective is None:  # a bad answer has log-probabilities too, and stored ones are not asked for
        config = ignoring(name for name in (*VERDICTS, TOKENS_DIGEST) if name not in config.columns.values())
    fitting = fitting_formats(list(columns), config)
    if any(file_format.kind.tokenized for file_format in fitting):
        of_texts = [file_format for file_format in fitting if not file_format.kind.tokenized]
        config = ignoring(file_format.columns[part] for file_format in of_texts for part in file_format.kind.required)
    takes_any_format = purpose.objective is None or purpose.is_users_own
    if not fitting and config.format == "auto" and takes_any_format:
        config = config.model_copy(update={"format": ANY_FORMAT})
    return find_format(where, list(columns), config)


def _as_file(part: AlikeRows, columns: list[str], file_format: FileFormat) -> MemoryFile:
    """Token rows are many times faster to read as columns. If one is malformed, reading them singly will name it."""
    if file_format.kind.tokenized and (file := part.as_columns(columns)):
        with suppress(PackingError):
            check_types(ROWS, file.schema, file_format)
            return file
    file = part.as_file(columns)
    if not file.holds_json:
        check_types(f"`{ROWS}`", file.schema, file_format)
    return file


def _has_reference(source: Source, purpose: Purpose) -> bool:
    """Tell whether the objective's reference comes with the rows, as `score` writes them. Refuses a mix."""
    if not (purpose.objective and purpose.objective.needs_reference):
        return False
    are_scored = [STORED_REFERENCE in file_format.kind.output_columns for file_format in source.formats]
    if any(are_scored) and not all(are_scored):
        unscored = source.file(are_scored.index(False))
        assert isinstance(unscored, MemoryFile)
        raise PackingError(f"Other rows have the reference's scores, and {name_row(unscored.numbers[0])} has none.")
    return all(are_scored)


@contextmanager
def _in_the_words_of_a_call() -> Iterator[None]:
    """The row formats' messages name a source's keys. Here those are a call's keyword arguments."""
    try:
        yield
    except PackingError as error:
        message = str(error).replace("the source's `", "the call's `")
        message = message.replace(", in data.keep_columns,", ", which is not in `ignore_columns`,")
        raise type(error)(message) from None
