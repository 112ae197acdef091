"""Everything that decides the stream, worked out once and sent to every actor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packing.config import DataConfig
from packing.console import warn
from packing.credentials import Credentials
from packing.data.counts import Counts
from packing.data.encoder import Tokenizer
from packing.data.origin import Origin
from packing.data.plan import Plan, make_plan
from packing.data.pretrained import Pretrained
from packing.data.prompt_rows import Templates
from packing.data.reference import check_against_reference
from packing.data.sample import Estimate, draw_sample, estimate
from packing.data.source import Source
from packing.data.tokenize import RowTokenizer
from packing.errors import PackingError, brief


@dataclass(frozen=True)
class StreamSpec:
    config: DataConfig
    sources: tuple[Source, ...]
    tokenizer: Tokenizer
    templates: Templates
    template_tokens: tuple[int, ...]  # the special tokens that the chat template writes; none without chats
    stop_tokens: tuple[int, ...]  # those that end an assistant's turn
    estimates: tuple[Estimate, ...]
    plan: Plan
    credentials: Credentials

    def name_origin(self, source: int, file: int, row: int) -> dict[str, Any]:
        return {"source": self.sources[source].name, "file": self.sources[source].files[file].name, "row": row}

    def require_yield(self, counts: Sequence[Counts]) -> None:
        """Refuse an epoch in which a source gave nothing to learn from."""
        for source, own in zip(self.sources, counts, strict=True):
            if not own.target_tokens:
                raise _no_yield(source, self.config, own.rows, own.skipped_rows, own.skipped_examples)


def make_spec(
    data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained, origin: Origin | None = None
) -> StreamSpec:
    try:
        samples = [draw_sample(source, index, data.seed) for index, source in enumerate(sources)]
    except OSError as error:
        raise PackingError(f"Cannot read the data: {brief(error)}") from None
    encoder, styles = check_against_reference(data, sources, samples, pretrained)
    tokenize = RowTokenizer(data, sources, encoder, pretrained.templates)
    estimates = []
    for source, sample in zip(sources, samples, strict=True):
        rows = tokenize(sample.chunks)
        # A mixture cannot be planned on a sample that yields nothing. A lone source may yet yield later on.
        if not rows.documents.targets(rows.kept).any() and (sample.whole or source.config.weight):
            bad = rows.documents.bad_rows()
            examples = [f"{tokenize.where(rows.origins[row])}: {rows.documents.problems[row]}" for row in bad[:1]]
            raise _no_yield(source, data, len(rows.kept), len(bad), examples)
        estimates.append(estimate(sample, rows, data))
    added = encoder.tokenizer.added
    ends = dict.fromkeys(end for style in styles for end in style.text_ends)
    for end in ends.keys() - added.keys():
        warn(
            f"The template ends turns with {end}, which is not one token, so generation cannot stop on it. "
            "Put it in model.add_tokens."
        )
    if styles and (data.packing == "wrap" or data.overlong == "split"):
        warn("data.packing=wrap and data.overlong=split cut chats anywhere, so some answers will lose their prompts.")
    return StreamSpec(
        data,
        sources,
        encoder.tokenizer,
        pretrained.templates if any(source.has_prompts for source in sources) else {},
        tuple(sorted({added[token] for style in styles for token in style.tokens if token in added})),
        tuple(added[end] for end in ends if end in added),
        tuple(estimates),
        make_plan(data, sources, estimates, origin or Origin()),
        Credentials.of_this_process(),
    )


def _no_yield(source: Source, config: DataConfig, rows: int, bad: int, examples: list[str]) -> PackingError:
    message = f"The source '{source.name}' ({source.config.path}) yields no target tokens in {rows:,} rows."
    if source.holdout and source.holdout.held:
        message += f" They are its held-out rows: raise data.holdout from {config.holdout}."
    if bad:
        message += f" {bad:,} are bad, such as {examples[0]}."
    if bad < rows:
        filtered = "filtered out, " if source.function else ""
        message += (
            f" {rows - bad:,} are {filtered}empty, unlabelled, or keep no target within data.seq_len={config.seq_len} "
            f"under data.overlong={config.overlong}."
        )
    return PackingError(message)
