"""Start-up: sample each source, check our tokens against transformers' own, and plan the stream."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from packing.config.schema import WHOLE_CHATS, DataConfig
from packing.core.errors import PackingError, brief
from packing.core.prefixes import distinct_tokens
from packing.core.stages import stages_of
from packing.formats.chat import RowEncoder
from packing.formats.style import Style, learn_style
from packing.formats.template import Templates, templates_of
from packing.sources.token_files import FlatFile
from packing.storage.location import Credentials
from packing.stream.pack.image_sizes import knowing_images
from packing.stream.pack.output import check_packed_with
from packing.stream.pack.row_tokenizer import RowTokenizer, Tokenized
from packing.stream.read.mixture import Mixture
from packing.stream.read.opening import in_threads
from packing.stream.read.sample import TokenRates, draw_sample, estimate
from packing.stream.read.source import Source, naming_file
from packing.stream.remarks import remarks_on
from packing.stream.spec import Fingerprint, Plan, StreamSpec, no_yield
from packing.stream.version1 import sample as sample1
from packing.stream.version1.plan import Origin, make_plan
from packing.stream.version1.upgrade import with_kept_plan
from packing.stream.version1.windows import Windows
from packing.tokenization.encoder import Encoder, Tokenizer, checked_encoder, describe
from packing.tokenization.pretrained import Pretrained
from packing.tokenization.processor import Processor, load_processor, takes_images

_SAMPLED_AT_ONCE = 8
_CHUNKS, _ROWS = 16, 3  # checked of each source, and of each of those chunks


def make_spec(
    data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained, origin: Origin | None = None
) -> StreamSpec:
    """`origin`: where a branch under stream version 1 begins."""
    data, tokenizer = data.begun_with(), describe(pretrained.tokenizer, pretrained.vocab_size)
    if data.version == 1 and data.reasoning == "auto":
        data = data.model_copy(update={"reasoning": WHOLE_CHATS})
    sources = tuple(replace(each, files=replace(each.files, eos=tokenizer.eos)) for each in sources)
    sources = knowing_images(data, sources, pretrained.config)
    processor = load_processor(pretrained, data.processor_kwargs) if any(each.images for each in sources) else None
    check_packed_with(tokenizer, sources)
    weights = np.array([max(weight or 0 for _, weight in stages_of(each.config.weight)) for each in sources], float)
    shares = weights / weights.sum() if weights.any() else np.full(len(sources), 1 / len(sources))

    def draw(index: int, source: Source) -> Any:
        if isinstance(first := source.files[0], FlatFile):
            first.check_eos()
        if data.version == 1:
            return sample1.draw_sample(source, index, data.seed)
        return draw_sample(source, index, data.seed, shares[index], not (source.holdout and source.holdout.held))

    try:
        samples = list(in_threads(draw, list(enumerate(sources)), _SAMPLED_AT_ONCE))
    except OSError as error:
        raise PackingError(f"Cannot read the data: {brief(error)}") from None
    templates = _templates(data, pretrained, processor)
    encoder, styles = check_against_reference(
        data, sources, samples, _knowing_turns(tokenizer, templates), pretrained.tokenizer, templates, processor
    )
    tokenize = RowTokenizer(data, sources, encoder, templates, processor=processor)
    tokenized = []
    for source, sample in zip(sources, samples, strict=True):
        rows = tokenize(sample.chunks)
        # A mixture cannot be planned on a sample that yields nothing. A lone source may yet yield later on.
        if not rows.documents.targets(rows.kept).any() and (sample.whole or source.config.weight is not None):
            bad = rows.documents.bad_rows()
            examples = [f"{tokenize.where(rows.origins[row])}: {rows.documents.problems[row]}" for row in bad[:1]]
            raise no_yield(source, data, len(rows.kept), len(bad), examples)
        tokenized.append(rows)
    added = encoder.tokenizer.added
    written = {added[token] for style in styles for token in style.tokens if token in added}
    seen = {token for each in tokenized for token in np.intersect1d(each.documents.ids, list(added.values())).tolist()}
    stops = [added[end] for style in styles for end in style.stops if end in added]
    if encoder.tokenizer.eos is not None and (encoder.tokenizer.eos in seen or not styles):
        stops.append(encoder.tokenizer.eos)
    if not styles:  # the texts may be chats that were rendered beforehand
        stops += [added[end] for end in encoder.tokenizer.turn_ends if added[end] in seen]
    plan: Plan
    if data.version == 1:
        estimates = tuple(sample1.estimate(*each, data) for each in zip(samples, tokenized, strict=True))
        plan = Windows(make_plan(data, sources, estimates, origin or Origin()), data.block_bytes)
    else:
        estimates, rates = zip(*(estimate(*each, data) for each in zip(samples, tokenized, strict=True)), strict=True)
        plan = Mixture(data, sources, estimates, rates)
    shares = weights if weights.any() else np.array([each.tokens for each in estimates])
    shared = float(shares @ [_shared(each, data.seq_len) for each in tokenized] / (shares.sum() or 1))
    return StreamSpec(
        data,
        sources,
        encoder.tokenizer,
        templates if any(source.has_prompts for source in sources) else {},
        tuple(sorted((written | seen) - {processor.token if processor else None})),
        tuple(dict.fromkeys(stops)),
        estimates,
        plan,
        Credentials.of_this_process(),
        remarks_on(tokenize, [sample.chunks for sample in samples], tokenized, styles, shared),
        processor=processor,
    )


def _templates(data: DataConfig, pretrained: Pretrained, processor: Processor | None) -> Templates:
    """An older vision-language model has its template in a file that only its processor reads."""
    if data.version == 1 or not takes_images(pretrained.config):
        return templates_of(pretrained.tokenizer, data)
    wanted = not data.chat_template and (processor or not pretrained.tokenizer.chat_template)
    file = pretrained.source.processor_files(True).get("chat_template.json") if wanted else None
    templates = templates_of(pretrained.tokenizer, data, json.loads(file)["chat_template"] if file else None)
    marks = (processor.mark, processor.framed_mark) if processor else ()
    return {name: each.for_model_with_images(*marks) for name, each in templates.items()}


def with_plan_of(old: Fingerprint, spec: StreamSpec) -> StreamSpec:
    """A stream that has begun keeps what it took from its sample, whatever a later release makes of that."""
    if old["version"] != spec.config.version or len(old["plan"]) != len(spec.sources):
        return spec
    if isinstance(spec.plan, Mixture):
        return replace(spec, plan=replace(spec.plan, rates=tuple(map(TokenRates.from_json, old["plan"]))))
    return with_kept_plan(old, spec)


def _shared(rows: Tokenized, seq_len: int) -> float:
    """The part of the tokens that one prefix tree of all these would save."""
    offsets, ends = rows.documents.offsets, rows.documents.ends
    ends = ends[rows.segmented[np.searchsorted(offsets, ends) - 1]]
    edges = np.union1d(offsets, ends)
    lengths = np.minimum(np.diff(edges), seq_len)
    return (lengths.sum() - distinct_tokens(rows.documents.prefix_ids, edges[:-1], lengths)) / max(offsets[-1], 1)


def _knowing_turns(tokenizer: Tokenizer, templates: Templates) -> Tokenizer:
    with suppress(KeyError, PackingError):  # rows of text need no template, nor one that works
        style = learn_style(templates["default"], list(tokenizer.added))
        ends = tuple(end for end in style.stops if end in tokenizer.added)
        return replace(tokenizer, chat_opening=style.opening, turn_ends=ends)
    return tokenizer


def check_against_reference(
    config: DataConfig,
    sources: Sequence[Source],
    samples: Sequence[Any],
    tokenizer: Tokenizer,
    reference: Any,
    templates: Templates,
    processor: Processor | None = None,
) -> tuple[Encoder, list[Style]]:
    """The encoder that passed, and the style of each template that the sample's chats use."""
    encoder = RowEncoder(config, Encoder(tokenizer), templates, processor)
    texts: list[str] = []
    for source, sample in zip(sources, samples, strict=True):
        for chunk in sample.chunks[:: len(sample.chunks) // _CHUNKS + 1]:
            batch = chunk.rows.batch.take(chunk.kept[: _ROWS * _CHUNKS // min(len(sample.chunks), _CHUNKS)])
            rows = source.rows(chunk.file, batch)
            with naming_file(source, chunk.file):
                texts += rows.format.kind.checked_texts(rows, encoder, reference)
    return checked_encoder(tokenizer, reference, texts), list(encoder.checked_styles.values())
