"""Counting an epoch's rows and tokens: exactly, by making the epoch, or from a seeded sample if that would be slow."""

import math
from dataclasses import dataclass, replace
from itertools import islice

from packing.core.tokens import Packs
from packing.reports.estimation import SourceEstimator, tokenizing_work
from packing.reports.groups import GroupRecorder
from packing.reports.lengths import LengthRecorder
from packing.stream.cursor import Address, Counts, add_counts
from packing.stream.pack.block_packer import BlockPacker, Blocks, in_stages
from packing.stream.read.grouping import sample_whole_groups
from packing.stream.spec import StreamSpec

_TEXT_BYTES = 128 << 20  # the work of a sample, as in `tokenizing_work`. It takes about a second.
_FIRST_PACKS = 32  # at least so many of the first block's packs are kept, where a block comes in parts


@dataclass(frozen=True)
class Survey:
    """What one epoch holds."""

    counts: tuple[Counts, ...]  # for each source
    errors: tuple[dict[str, float], ...] | None  # of each of those counts, for 95% confidence; None if they are exact
    packs: int | None  # known only if the counts are exact
    lengths: LengthRecorder
    groups: GroupRecorder
    first_packs: Packs  # of the first block that has any


def take_survey(spec: StreamSpec, full: bool) -> Survey:
    """Count the first epoch. With `full`, count it exactly however large it is."""
    epoch_work = sum(
        tokenizing_work(spec, source, estimate.bytes, estimate.rows) * passes
        for source, estimate, passes in zip(spec.sources, spec.estimates, spec.mixture.passes, strict=True)
    )
    is_small = epoch_work <= 2 * _TEXT_BYTES
    # The estimator takes whole row groups as typical, which they are not under a slice or max_rows.
    has_selection = any(source.selection for source in spec.sources)
    if full or is_small or has_selection:
        return _count_exactly(spec)
    return _estimate_from_sample(spec)


def _count_exactly(spec: StreamSpec) -> Survey:
    packer = BlockPacker(spec)
    latest_tokenized = None

    def blocks_from(start: Address, _singles: int) -> Blocks:
        nonlocal latest_tokenized
        for block in spec.mixture.blocks(start, 1):
            latest_tokenized = packer.tokenize(block.chunks)
            yield from packer.finished(packer.pack(block, latest_tokenized))

    lengths = _make_length_recorder(spec)
    groups = GroupRecorder(spec)
    counts = (Counts(),) * len(spec.sources)
    pack_count = 0
    first_packs: list[Packs] = []
    for packed in in_stages(spec, spec.start(), blocks_from):
        # Lengths are recorded here and not in `blocks_from`, since `in_stages` discards a block that ends a stage.
        is_later_part = packed.address.part > 0
        if not is_later_part:
            assert latest_tokenized is not None
            lengths.add(latest_tokenized)
            groups.add(latest_tokenized)
        wants_packs = not first_packs or (is_later_part and pack_count < _FIRST_PACKS)
        if wants_packs and len(packed.packs):
            first_packs.append(packed.packs)
        counts = add_counts(counts, packed.counts)
        pack_count += len(packed.packs)
    spec.require_yield(counts)
    return Survey(
        counts=counts,
        errors=None,
        packs=pack_count,
        lengths=lengths,
        groups=groups,
        first_packs=Packs.join(first_packs),
    )


def _estimate_from_sample(spec: StreamSpec) -> Survey:
    # The sample's chunks are not the stream's, so their entries in the token cache would never be used.
    spec = replace(spec, reading=replace(spec.reading, cache_dir=None))
    packer = BlockPacker(spec)
    lengths = _make_length_recorder(spec)
    work_budget = _TEXT_BYTES / math.sqrt(len(spec.sources))  # for each source
    groups = GroupRecorder(spec)
    estimates = []
    for index, (source, passes) in enumerate(zip(spec.sources, spec.mixture.passes, strict=True)):
        # The estimator takes single chunks, which may hold only parts of groups. So those get a sample of their own.
        estimator = SourceEstimator(spec, index, packer, _make_length_recorder(spec) if source.grouping else lengths)
        estimate = estimator.estimate_epoch(passes, work_budget)
        if source.grouping:
            whole_groups = packer.tokenize(sample_whole_groups(source, index))
            lengths.add(whole_groups)
            groups.add(whole_groups)
            sampled = groups.counts[index]
            free_tokens = round(estimate.counts.tokens * (1 - sampled.room / max(sampled.tokens, 1)))
            estimate = replace(estimate, counts=replace(estimate.counts, free_tokens=free_tokens))
        estimates.append(estimate)
    counts = tuple(estimate.counts for estimate in estimates)
    errors = tuple(estimate.errors for estimate in estimates)
    spec.require_yield(counts)

    packed_blocks = (packer(block) for block in spec.mixture.blocks(Address(), 1))
    first_block = next(packed for packed in packed_blocks if len(packed.packs))
    first_packs = Packs.join([part.packs for part in islice(packer.finished(first_block), _FIRST_PACKS)])
    return Survey(counts=counts, errors=errors, packs=None, lengths=lengths, groups=groups, first_packs=first_packs)


def _make_length_recorder(spec: StreamSpec) -> LengthRecorder:
    return LengthRecorder(len(spec.sources), seq_len=spec.packing.seq_len, overlong=spec.packing.overlong)
