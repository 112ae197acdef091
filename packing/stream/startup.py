"""Making a `StreamSpec`: sample each source, check our tokens against transformers' own, and set up the mixture."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from packing.config.data import USUAL_SEQ_LEN, DataConfig
from packing.core.errors import PackingError, brief
from packing.core.prefixes import distinct_tokens
from packing.core.stages import stages_of
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.settings import ChatSettings
from packing.formats.chat.style import Style, learn_style
from packing.formats.chat.template import Templates, make_templates
from packing.sources.token_files import FlatFile
from packing.storage.credentials import Credentials
from packing.stream.answers import refuse_blank_answers, resolve_as_chat
from packing.stream.fingerprint import deciding_keys
from packing.stream.pack.image_sizes import detect_images, expect_images
from packing.stream.pack.output import check_packed_with
from packing.stream.pack.row_tokenizer import RowTokenizer
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.grouping import sample_whole_groups, settle_groupings
from packing.stream.read.mixture import Mixture
from packing.stream.read.opening import evaluation_sources, map_in_threads
from packing.stream.read.sample import Sample, draw_sample
from packing.stream.read.source import Source, naming_file
from packing.stream.remarks import remarks_on
from packing.stream.sampling import TokenizedSample, estimate_source
from packing.stream.seq_len import find_limits, find_losses, measure_loss, needed_seq_len, seq_len_for_groups
from packing.stream.settings import NEW_STREAM, Conventions, PackSettings, ReadSettings, chat_settings
from packing.stream.spec import StreamSpec, no_yield_error
from packing.tokenization.encoder import Encoder, checked_encoder
from packing.tokenization.pretrained import Pretrained
from packing.tokenization.processor import Processor, load_processor, takes_images
from packing.tokenization.tokenizer import Tokenizer, describe_tokenizer

_SOURCES_SAMPLED_AT_ONCE = 8
# About so many rows of each source are checked against transformers, from at most so many chunks of its sample.
_CHECKED_ROWS = 48
_CHECKED_CHUNKS = 16
_ENDLESS_PACK = 1 << 40  # a length at which nothing is cut


@dataclass(frozen=True)
class _SampledSources:
    """Some sources, a sample of each, and all that it takes to tokenize their rows. None of it depends on a length."""

    sources: tuple[Source, ...]  # they now know their EOS, their images and their groupings
    conventions: Conventions  # with those groupings
    samples: list[Sample]
    group_samples: list[Sample]  # of whole groups. Where `samples` divides none, it is the same object.
    chat: ChatSettings
    encoder: Encoder
    templates: Templates
    styles: list[Style]  # of the templates that the sample uses
    processor: Processor | None

    def row_tokenizer(self, packing: PackSettings) -> RowTokenizer:
        return RowTokenizer(packing, self.sources, self.encoder, self.templates, processor=self.processor)

    def tokenize_uncut(self, sample: Sample) -> Tokenized:
        uncut = PackSettings(seq_len=_ENDLESS_PACK, packer="none", overlong="auto", bad_rows="skip", chat=self.chat)
        return self.row_tokenizer(uncut)(sample.chunks)


def make_spec(
    data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained, conventions: Conventions = NEW_STREAM
) -> StreamSpec:
    """Make the stream of these sources. They must have been opened under the same `conventions`.

    This is the one place where `data.seq_len: auto` gets its value. The stream's own conventions then hold it.
    """
    data = conventions.resolve_packing(data)
    sampled = _sample_sources(data, sources, pretrained, conventions)
    conventions = sampled.conventions
    seq_len = data.seq_len
    if seq_len == "auto":
        seq_len = conventions.auto_seq_len or _choose_seq_len(data, sampled, pretrained, conventions)
    data = data.model_copy(update={"seq_len": seq_len})
    reading = ReadSettings.from_config(data)
    packing = replace(PackSettings.from_config(data), chat=sampled.chat, position_limit=pretrained.position_limit)

    sources = sampled.sources
    samples = sampled.samples
    encoder = sampled.encoder
    styles = sampled.styles
    processor = sampled.processor
    tokenize = sampled.row_tokenizer(packing)
    tokenized_samples = [
        _tokenize_sample(tokenize, source, sample, pretrained.position_limit)
        for source, sample in zip(sources, samples, strict=True)
    ]
    tokenized_groups = []
    measured = []
    for source, sample, rows, groups in zip(sources, samples, tokenized_samples, sampled.group_samples, strict=True):
        tokenized_groups.append(rows if groups is sample else tokenize(groups.chunks))
        whole_groups = TokenizedSample(groups, tokenized_groups[-1])
        measured.append(estimate_source(source, TokenizedSample(sample, rows), whole_groups, packing))
    estimates = tuple(source_estimate for source_estimate, _ in measured)
    rates = tuple(source_rates for _, source_rates in measured)

    weights = _highest_weights(sources)
    if not weights.any():
        weights = np.array([source_estimate.tokens for source_estimate in estimates])
    shared_by_source = [_shared_prefix_share(rows, packing.seq_len) for rows in tokenized_groups]
    shared = float(weights @ shared_by_source / (weights.sum() or 1))

    sampled_tokens = _added_tokens_in(tokenized_samples, encoder.tokenizer)
    added_tokens = sampled_tokens | _added_tokens_written_by(styles, encoder.tokenizer)
    if processor:
        added_tokens.discard(processor.token)  # an image's features replace its placeholders' embeddings

    has_prompts = any(source.has_prompts for source in sources)
    remarks = remarks_on(tokenize, samples, tokenized_samples, styles, shared)
    losses = find_losses(sources, samples, tokenized_samples, pretrained.position_limit)
    return StreamSpec(
        reading=reading,
        packing=packing,
        conventions=replace(conventions, auto_seq_len=seq_len),
        deciding_keys=deciding_keys(data, sources),
        sources=sources,
        tokenizer=encoder.tokenizer,
        templates=sampled.templates if has_prompts else {},
        added_tokens=tuple(sorted(added_tokens)),
        stop_tokens=_stop_tokens(styles, encoder.tokenizer, sampled_tokens, pretrained.has_other_eos),
        estimates=estimates,
        mixture=Mixture(reading, sources, estimates, rates),
        credentials=Credentials.of_this_process(),
        remarks=replace(remarks, losses=losses),
        limits=find_limits(sources, tokenized_groups, weights, packing.seq_len),
        is_new=conventions.auto_seq_len != seq_len,
        processor=processor,
        image_files=tuple(rows.image_files for rows in tokenized_samples),
    )


class RowReading(NamedTuple):
    """How a model's stream reads the rows of some sources."""

    sources: tuple[Source, ...]  # they now know their EOS, whether they have images, and what `as_chat: auto` means
    chat: ChatSettings
    tokenizer: Tokenizer
    templates: Templates
    processor: Processor | None


def settle_row_reading(
    data: DataConfig,
    sources: tuple[Source, ...],
    pretrained: Pretrained,
    conventions: Conventions,
    processor: Processor | None = None,
) -> RowReading:
    """Settle what the model decides about the sources' rows. Only then can a source's fingerprint be compared.

    `processor` is for rows that are not known yet, and may have images.
    """
    chat = replace(chat_settings(data), strict=conventions.strict_rows)
    tokenizer = describe_tokenizer(pretrained.tokenizer, pretrained.vocab_size)
    sources = tuple(replace(source, files=replace(source.files, eos=tokenizer.eos)) for source in sources)
    sources = detect_images(sources, pretrained.config)
    if conventions.strict_rows and takes_images(pretrained.config):
        sources = tuple(map(expect_images, sources))
    if any(source.images for source in sources):
        processor = load_processor(pretrained, data.processor_kwargs)
    check_packed_with(tokenizer, sources)

    templates = _load_templates(chat, pretrained, processor)
    if default_style := _default_style(tokenizer, templates):
        turn_ends = tuple(end for end in default_style.stops if end in tokenizer.added)
        tokenizer = replace(tokenizer, chat_opening=default_style.opening, turn_ends=turn_ends)
        if not conventions.auto_splits_chats:
            chat = _keep_chats_whole(chat, default_style)
        if conventions.strict_rows:
            sources = tuple(resolve_as_chat(source, tokenizer.added) for source in sources)
    return RowReading(sources, chat, tokenizer, templates, processor)


def tokens_of_any_rows(reading: RowReading) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a stream's `added_tokens` and `stop_tokens` for rows that are not known yet, and may be chats or texts."""
    tokenizer = reading.tokenizer
    styles = list(filter(None, [_default_style(tokenizer, reading.templates)]))
    added_tokens = _added_tokens_written_by(styles, tokenizer)
    if reading.processor:
        added_tokens.discard(reading.processor.token)
    return tuple(sorted(added_tokens)), _stop_tokens(styles, tokenizer, set(), is_eos_chosen=True)


def _sample_sources(
    data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained, conventions: Conventions
) -> _SampledSources:
    """Draw each source's sample, and check our tokens of it against transformers' own."""
    sources, chat, tokenizer, templates, processor = settle_row_reading(data, sources, pretrained, conventions)
    with _reading_data():
        sources, conventions = settle_groupings(sources, data, conventions)
        samples = _draw_samples(sources, data.seed)
        group_samples = [_with_whole_groups(sources[index], index, sample) for index, sample in enumerate(samples)]
    for source, sample in zip(sources, samples, strict=True):
        if conventions.strict_rows and not source.gives_held_out_rows:
            refuse_blank_answers(source, sample)
    row_encoder = RowEncoder(chat, Encoder(tokenizer), templates, processor)
    texts = _check_sampled_rows(sources, samples, row_encoder, pretrained.tokenizer)
    return _SampledSources(
        sources=sources,
        conventions=conventions,
        samples=samples,
        group_samples=group_samples,
        chat=chat,
        encoder=checked_encoder(tokenizer, pretrained.tokenizer, texts),
        templates=templates,
        styles=list(row_encoder.checked_styles.values()),
        processor=processor,
    )


def _choose_seq_len(
    data: DataConfig, training: _SampledSources, pretrained: Pretrained, conventions: Conventions
) -> int:
    """Return the length that fits the samples of the training and the evaluation data, as far as the model allows."""
    needed = _needed_seq_lens(training, least=USUAL_SEQ_LEN)
    if eval_sources := evaluation_sources(data, training.sources):
        needed += _needed_seq_lens(_sample_sources(data, eval_sources, pretrained, conventions), least=0)
    seq_len = max(needed)
    if data.packing != "none":
        seq_len = _with_room_for_groups(training, seq_len)
    return min(seq_len, pretrained.position_limit or seq_len)


def _with_room_for_groups(sampled: _SampledSources, least: int) -> int:
    lengths = [least]
    for source, sample in zip(sampled.sources, sampled.group_samples, strict=True):
        if source.grouping and not source.is_prepacked:
            lengths.append(seq_len_for_groups(sampled.tokenize_uncut(sample), least))
    return max(lengths)


def _needed_seq_lens(sampled: _SampledSources, least: int) -> list[int]:
    return [
        needed_seq_len(source, sample, sampled.tokenize_uncut(sample), least)
        for source, sample in zip(sampled.sources, sampled.samples, strict=True)
    ]


def _highest_weights(sources: Sequence[Source]) -> np.ndarray:
    """Return the highest weight that each source has in any stage. All are 0 if the sources have no weights."""
    return np.array([max(weight or 0 for _, weight in stages_of(source.config.weight)) for source in sources], float)


def _draw_samples(sources: Sequence[Source], seed: int) -> list[Sample]:
    """Sample each source. One with a larger share of the mixture gets a larger sample."""
    weights = _highest_weights(sources)
    shares = weights / weights.sum() if weights.any() else np.full(len(sources), 1 / len(sources))

    def draw(index: int) -> Sample:
        source = sources[index]
        first_file = source.files[0]
        if isinstance(first_file, FlatFile):
            first_file.check_eos()
        return draw_sample(source, index, seed, shares[index], thorough=not source.gives_held_out_rows)

    # The hold-out and the groups' keys call a row function, which need not be thread-safe.
    calls_function = any(
        source.function and (source.holdout or source.grouping or source.lists_answers) for source in sources
    )
    return list(map_in_threads(draw, range(len(sources)), 1 if calls_function else _SOURCES_SAMPLED_AT_ONCE))


def _with_whole_groups(source: Source, index: int, sample: Sample) -> Sample:
    """Return a sample that shows what the source's groups share. One of single rows has only parts of them."""
    if not source.grouping or sample.whole:
        return sample
    chunks = sample_whole_groups(source, index)
    return replace(sample, chunks=chunks, weights=np.ones(sum(len(chunk.kept) for chunk in chunks)))


@contextmanager
def _reading_data() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PackingError(f"Cannot read the data: {brief(error)}") from None


def _load_templates(chat: ChatSettings, pretrained: Pretrained, processor: Processor | None) -> Templates:
    if not takes_images(pretrained.config):
        return make_templates(pretrained.tokenizer, chat)

    # An older vision-language model has its template in a file that only its processor reads.
    processor_template = None
    if not chat.chat_template and (processor or not pretrained.tokenizer.chat_template):
        file = pretrained.source.processor_files(True).get("chat_template.json")
        processor_template = json.loads(file)["chat_template"] if file else None
    templates = make_templates(pretrained.tokenizer, chat, processor_template)
    image_marks = (processor.mark, processor.framed_mark) if processor else ()
    return {name: template.for_model_with_images(*image_marks) for name, template in templates.items()}


def _default_style(tokenizer: Tokenizer, templates: Templates) -> Style | None:
    """Learn how the default template writes turns. Rows of plain text need no template, nor one that works."""
    try:
        return learn_style(templates["default"], list(tokenizer.added))
    except (KeyError, PackingError):
        return None


def _keep_chats_whole(chat: ChatSettings, style: Style) -> ChatSettings:
    """Replace `reasoning: auto` by the value that does the same, except that it never splits a chat.

    Under a template that knows nothing of reasoning, `auto` splits no chat anyway, whereas `last_turn` would add
    reasoning that the model never writes.
    """
    if chat.reasoning == "auto" and (style.knows_think or style.wants_field):
        return replace(chat, reasoning="last_turn")
    return chat


def _check_sampled_rows(
    sources: Sequence[Source], samples: Sequence[Sample], row_encoder: RowEncoder, reference: Any
) -> list[str]:
    """Check that some sampled rows render as they do with `reference`, transformers' tokenizer. Return their texts."""
    texts: list[str] = []
    for source, sample in zip(sources, samples, strict=True):
        stride = len(sample.chunks) // _CHECKED_CHUNKS + 1
        for chunk in sample.chunks[::stride]:
            rows_per_chunk = _CHECKED_ROWS // min(len(sample.chunks), _CHECKED_CHUNKS)
            rows = source.rows(chunk.file, chunk.rows.batch.take(chunk.kept[:rows_per_chunk]))
            with naming_file(source, chunk.file):
                texts += rows.format.kind.checked_texts(rows, row_encoder, reference)
    return texts


def _tokenize_sample(tokenize: RowTokenizer, source: Source, sample: Sample, position_limit: int | None) -> Tokenized:
    """Tokenize a source's sample, and refuse the source if that shows it to have no target tokens."""
    rows = tokenize(sample.chunks)
    if rows.documents.count_targets(rows.kept).any():
        return rows
    # Its other rows may yet have targets. But a share by weight cannot be worked out from a sample that has none.
    if not sample.whole and source.config.weight is None:
        return rows
    bad_rows = rows.documents.bad_rows()
    examples = [f"{tokenize.where(rows.origins[row])}: {rows.documents.problems[row]}" for row in bad_rows[:1]]
    row_count = int(rows.opens_row.sum())
    error = no_yield_error(source, tokenize.settings, rows=row_count, bad_rows=len(bad_rows), examples=examples)
    if loss := measure_loss(source, sample, rows, position_limit):
        raise PackingError(f"{error} Its examples have up to {loss.longest:,} tokens. {loss.remedy}.")
    raise error


def _shared_prefix_share(rows: Tokenized, seq_len: int) -> float:
    """Return the share of the tokens that one prefix tree of all these segments would save."""
    segments = rows.segments
    lengths = np.minimum(segments.lengths, seq_len)
    saved_tokens = lengths.sum() - distinct_tokens(segments.prefix_ids, segments.offsets[:-1], lengths)
    return saved_tokens / max(segments.offsets[-1], 1)


def _added_tokens_in(tokenized_samples: Sequence[Tokenized], tokenizer: Tokenizer) -> set[int]:
    added_ids = list(tokenizer.added.values())
    return {token for rows in tokenized_samples for token in np.intersect1d(rows.documents.ids, added_ids).tolist()}


def _added_tokens_written_by(styles: Sequence[Style], tokenizer: Tokenizer) -> set[int]:
    return {tokenizer.added[token] for style in styles for token in style.tokens if token in tokenizer.added}


def _stop_tokens(
    styles: Sequence[Style], tokenizer: Tokenizer, sampled_tokens: set[int], is_eos_chosen: bool
) -> tuple[int, ...]:
    """Return the tokens on which generation should stop. `styles` are those of the templates that the sample uses."""
    stops = [tokenizer.added[end] for style in styles for end in style.stops if end in tokenizer.added]
    if tokenizer.eos is not None and (is_eos_chosen or tokenizer.eos in sampled_tokens or not styles):
        stops.append(tokenizer.eos)
    if not styles:  # the texts may be chats that were rendered beforehand
        stops += [tokenizer.added[end] for end in tokenizer.turn_ends if tokenizer.added[end] in sampled_tokens]
    return tuple(dict.fromkeys(stops))
