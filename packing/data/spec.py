"""Everything that decides the stream, worked out once and sent to every actor."""

from collections.abc import Sequence
from dataclasses import dataclass

from packing.config import Config, DataConfig
from packing.data.counts import Counts
from packing.data.encoder import Encoder, Tokenizer
from packing.data.plan import Plan, make_plan
from packing.data.pretrained import Pretrained
from packing.data.sample import Estimate, draw_sample, estimate
from packing.data.source import Source
from packing.data.tokenize import RowTokenizer
from packing.data.tokenizer import checked_encoder, describe
from packing.errors import PackingError


@dataclass(frozen=True)
class StreamSpec:
    config: DataConfig
    sources: tuple[Source, ...]
    tokenizer: Tokenizer
    estimates: tuple[Estimate, ...]
    plan: Plan

    def require_yield(self, counts: Sequence[Counts]) -> None:
        """Refuse an epoch in which a source gave nothing to learn from."""
        for source, own in zip(self.sources, counts, strict=True):
            if not own.target_tokens:
                raise _no_yield(source, self.config, own.rows, own.skipped_rows, own.skipped_examples[:1])


def make_spec(config: Config, sources: tuple[Source, ...], pretrained: Pretrained) -> StreamSpec:
    data = config.data
    samples = [draw_sample(source, index, data.seed) for index, source in enumerate(sources)]
    tokenizer = describe(pretrained.tokenizer, pretrained.vocab_size)
    unchecked = RowTokenizer(data, sources, Encoder(tokenizer))
    texts = [
        text
        for sample in samples
        for chunk in sample.chunks[:: len(sample.chunks) // 32 + 1]
        for text in unchecked.texts(chunk)
    ]
    encoder = checked_encoder(tokenizer, pretrained.tokenizer, texts)
    tokenize = RowTokenizer(data, sources, encoder)
    estimates = []
    for source, sample in zip(sources, samples, strict=True):
        rows = tokenize(sample.chunks)
        # A mixture cannot be planned on a sample that yields nothing. A lone source may yet yield later on.
        if not rows.documents.targets(rows.kept).any() and (sample.whole or source.config.weight):
            problems = rows.documents.problems
            examples = [f"{tokenize.where(rows.origins[row])}: {problems[row]}" for row in list(problems)[:1]]
            raise _no_yield(source, data, len(rows.kept), len(problems), examples)
        estimates.append(estimate(sample, rows, data))
    return StreamSpec(data, sources, encoder.tokenizer, tuple(estimates), make_plan(data, sources, estimates))


def _no_yield(source: Source, config: DataConfig, rows: int, bad: int, examples: list[str]) -> PackingError:
    message = f"The source '{source.name}' ({source.config.path}) yields no target tokens in {rows:,} rows."
    if bad:
        message += f" {bad:,} are bad, such as {examples[0]}."
    if bad < rows:
        message += (
            f" {rows - bad:,} are empty, have no labels, or keep no target within data.seq_len={config.seq_len} "
            f"under data.overlong={config.overlong}."
        )
    return PackingError(message)
