"""`StreamSpec`: all that a process needs in order to make the stream. The driver sends it to every actor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packing.config.train import TrainConfig
from packing.core.errors import PackingError
from packing.core.pack_limits import PackLimits
from packing.core.stages import stages_of, value_at
from packing.formats.chat.template import Templates
from packing.storage.credentials import Credentials
from packing.stream.cursor import Counts, Cursor
from packing.stream.read.estimates import SourceEstimate
from packing.stream.read.mixture import Mixture
from packing.stream.read.source import Source, metered_names
from packing.stream.settings import Conventions, PackSettings, ReadSettings
from packing.tokenization.processor import Processor
from packing.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class TargetLoss:
    """A source whose long examples lose many of their targets."""

    source: str
    seq_len: int
    share: float  # of its targets, estimated from the sample
    longest: int  # the tokens of the longest sampled example that cannot be split
    fitting_seq_len: int  # a length that would do
    position_limit: int | None  # the model's, if that length is over it

    @property
    def remedy(self) -> str:
        remedy = f"Set data.seq_len={self.fitting_seq_len}"
        if self.position_limit:
            remedy += (
                f" with a model that takes it (this one has {self.position_limit:,} positions: see model.overrides)"
            )
        return remedy

    def __str__(self) -> str:
        return (
            f"'{self.source}' loses {self.share:.0%} of its targets in packs of {self.seq_len:,} tokens, since its "
            f"examples have up to {self.longest:,} and cannot be split. {self.remedy}, "
            "or accept the loss with data.overlong=truncate."
        )


@dataclass(frozen=True)
class Remarks:
    """What the sample has shown, for each command to tell the user once."""

    ignored: dict[str, list[str]]  # by source: the columns and message keys that are not read
    weighted: list[str]  # the sources in which some targets weigh more than others
    omitted: dict[str, tuple[dict[str, int], int]]  # by source: `Counts.omitted`, and the number of sampled rows
    warnings: list[str]
    shared: float = 0  # the share of the tokens that lie in a prefix which another document has too
    # By source: the columns that rate its answers, which plain fine-tuning has no use for.
    rewards: dict[str, str] = field(default_factory=dict)
    bad_answers: dict[str, str] = field(default_factory=dict)  # only labels of which some are, or may be, false
    losses: tuple[TargetLoss, ...] = ()  # those that `data.overlong: auto` does not accept of a new stream


@dataclass(frozen=True)
class StreamSpec:
    reading: ReadSettings
    packing: PackSettings
    conventions: Conventions
    deciding_keys: dict[str, Any]  # the config keys that the two settings were made from, for the fingerprint
    sources: tuple[Source, ...]
    tokenizer: Tokenizer
    templates: Templates
    added_tokens: tuple[int, ...]  # the tokenizer's added tokens that the chat template writes or the sample has
    stop_tokens: tuple[int, ...]  # the tokens that end an answer, a tool call or a text
    estimates: tuple[SourceEstimate, ...]  # of one pass over each source
    mixture: Mixture  # reads the sources' rows into blocks
    credentials: Credentials
    remarks: Remarks
    limits: PackLimits
    is_new: bool = True  # false if it goes on from a stream that had the same length
    processor: Processor | None = None  # set if a source has images
    image_files: tuple[dict[str, int], ...] = ()  # for each source: `Tokenized.image_files` of its sample
    pixels: bool = True  # if false, images are decoded only to find the bad ones, and travel as their files' bytes

    @cached_property
    def names(self) -> list[str]:
        """The names under which a step's tokens and losses are reported."""
        return metered_names(self.sources)

    @cached_property
    def epoch(self) -> SourceEstimate:
        """The estimated size of the first epoch."""

        def total(per_pass: list[float]) -> float:
            return math.fsum(size * passes for size, passes in zip(per_pass, self.mixture.passes, strict=True))

        rows = total([estimate.rows for estimate in self.estimates])
        examples = total([estimate.rows * estimate.examples_per_row for estimate in self.estimates])
        return SourceEstimate(
            bytes=total([estimate.bytes for estimate in self.estimates]),
            rows=rows,
            tokens=total([estimate.tokens for estimate in self.estimates]),
            packs=total([estimate.packs for estimate in self.estimates]),
            examples_per_row=examples / rows if rows else 1,
        )

    def start(self, train: TrainConfig | None = None) -> Cursor:
        """Return the cursor before the first step."""
        singles = train.unpacked_steps * value_at(train.packs_per_step, 0) if train else 0
        if singles and any(file_format.kind.prepacked for source in self.sources for file_format in source.formats):
            raise PackingError("train.unpacked_steps cannot be used with data that is already packed.")
        return Cursor(
            source_tokens=dict.fromkeys(self.names, 0),
            counts=(Counts(),) * len(self.sources),
            singles=singles,
        )

    def name_origin(self, source: int, file: int, row: int) -> dict[str, Any]:
        """Turn a segment's origin, which has the indices of its source and file, into their names."""
        return {"source": self.sources[source].name, "file": self.sources[source].files[file].name, "row": row}

    def require_yield(self, counts: Sequence[Counts]) -> None:
        """Refuse an epoch in which a source gave no target tokens."""
        for source, source_counts in zip(self.sources, counts, strict=True):
            if source_counts.target_tokens:
                continue
            if source.config.weight == 0:
                continue
            if len(stages_of(source.config.weight)) > 1 and not source_counts.rows:
                continue  # its turn has not come yet
            raise no_yield_error(
                source,
                self.packing,
                rows=source_counts.rows,
                bad_rows=source_counts.skipped_rows,
                examples=source_counts.skipped_examples,
            )


def no_yield_error(
    source: Source, packing: PackSettings, *, rows: int, bad_rows: int, examples: list[str]
) -> PackingError:
    """Explain why a source gave no target tokens. `examples` describe its first bad rows."""
    message = f"The source '{source.name}' ({source.config.path}) yields no target tokens in {rows:,} rows."
    if source.holdout and source.holdout.held:
        message += f" They are its held-out rows: raise data.holdout from {source.holdout.share}."
    if bad_rows:
        message += f" {bad_rows:,} are bad, such as {examples[0]}."
    if bad_rows < rows:
        filtered = "filtered out, " if source.function else ""
        equal = "pairs with equal sides, " if source.formats[0].kind.cuts_pairs else ""
        message += (
            f" {rows - bad_rows:,} are {filtered}{equal}empty, unlabelled, or keep no target within "
            f"data.seq_len={packing.seq_len} under data.overlong={packing.overlong}."
        )
    return PackingError(message)
