"""What a tokenized sample says of `data.seq_len`: the value of `auto`, and what a length costs in targets and work."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from packing.core.columns import ANSWER_ENDS, GROUP_KEYS
from packing.core.pack_limits import PACKS_JOINED, SMALL_DIVISION_COST, PackLimits
from packing.core.ragged import run_starts, sums
from packing.core.tokens import LONGEST_AUTO_SEQ_LEN
from packing.sources.listing import MANIFEST
from packing.storage.location import Location
from packing.stream.pack.bundles import Bundles, number_groups
from packing.stream.pack.packers import lay_out
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.sample import Sample
from packing.stream.read.source import Source
from packing.stream.spec import TargetLoss

_MOST_TARGETS_LOST = 0.1
_GROWTHS_FOR_GROUPS = (1, 2, 4)
_LOW_FILL = 0.75


def needed_seq_len(source: Source, sample: Sample, rows: Tokenized, least: int) -> int:
    """Return the length that one source asks of `auto`, whatever the model's limit. `rows` are those of `sample`.

    It is not below `least`, unless the source is known to have been packed at a shorter length.
    """
    if not source.is_prepacked or not len(rows.kept):
        return min(max(_round_up(_longest_unsplittable(rows)), least), LONGEST_AUTO_SEQ_LEN)
    # Each row stays one pack. So a shorter length is an error, and a longer one would only leave room unused.
    longest_pack = int(rows.needed_lengths.max())
    parents = [source.file(chunk.file).location.parent for chunk in sample.chunks]
    distinct_folders = {folder.key: folder for folder in parents}.values()
    packed_at = max(_packed_at(folder) for folder in distinct_folders)
    if packed_at >= longest_pack:
        return packed_at
    return max(_round_up(longest_pack), least)


def seq_len_for_groups(rows: Tokenized, least: int) -> int:
    """Return `least`, or twice or four times that if it suits the groups of `rows` much better.

    It grows while dividing them would repeat many tokens. It also doubles, once, if they would fill its packs badly.
    """
    costs = _division_costs(rows, [packs * least for packs in _GROWTHS_FOR_GROUPS])
    enough = SMALL_DIVISION_COST * min(costs)
    growth = next(growth for growth, cost in zip(_GROWTHS_FOR_GROUPS, costs, strict=True) if cost <= enough)
    if growth == 1 and _fill_of_groups(rows, least) < _LOW_FILL:
        growth = 2
    return min(growth * least, max(LONGEST_AUTO_SEQ_LEN, least))


def _fill_of_groups(rows: Tokenized, seq_len: int) -> float:
    """Give the fill of all packs but the emptiest, which is left over because the sample ends."""
    layout = lay_out(Bundles.of(rows, number_groups(rows), seq_len).rooms, seq_len, "best_fit")
    sizes = np.sort(sums(layout.length, layout.bounds))[1:]
    return float(sizes.mean()) / seq_len if len(sizes) else 1.0


def find_limits(
    sources: Sequence[Source], tokenized: Sequence[Tokenized], weights: np.ndarray, seq_len: int
) -> PackLimits:
    """Find what the sources' pairs and groups mean for micro-batches. `tokenized` has a sample of each source."""
    capacities = [packs * seq_len for packs in PACKS_JOINED]
    costs = np.array([_division_costs(rows, capacities) for rows in tokenized])  # [sources, capacities]
    return PackLimits(
        has_pairs=any(file_format.kind.cuts_pairs for source in sources for file_format in source.formats),
        has_groups=any(source.grouping for source in sources),
        division_costs=tuple(np.average(costs, axis=0, weights=weights if weights.any() else None).tolist()),
    )


def _division_costs(rows: Tokenized, capacities: list[int]) -> list[float]:
    """For each capacity, give the tokens that are computed if groups must fit it, over those if they need not."""
    if GROUP_KEYS not in rows.segments.columns or not rows.kept.any():
        return [1.0] * len(capacities)
    groups = number_groups(rows)
    return [
        Bundles.of(rows, groups, capacity).computed_tokens
        / Bundles.of(rows, groups, capacity, whole_groups=True).computed_tokens
        for capacity in capacities
    ]


def _packed_at(folder: Location) -> int:
    """Return the length in the manifest that `pack` wrote into the folder, or 0 if there is none."""
    try:
        return int(json.loads((folder / MANIFEST).read())["seq_len"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return 0


def _longest_unsplittable(rows: Tokenized) -> int:
    """Return the length of the longest example that has targets and must lie in one pack, or 0 if none must.

    Only plain text can be split: one segment, with a loss on every token, and with no answer and no image.
    A pair counts as its longer side.
    """
    table = rows.segments
    targets = table.count_targets(table.lengths)
    stays_whole = (targets < table.lengths - 1) | (table.image_counts > 0)
    answer_ends = np.flatnonzero(table.columns.get(ANSWER_ENDS, ()))
    stays_whole[np.searchsorted(table.offsets, answer_ends, side="right") - 1] = True

    example_of_segment = run_starts(table.examples).cumsum() - 1
    has_several_segments = np.bincount(example_of_segment) > 1
    is_unsplittable = has_several_segments | (np.bincount(example_of_segment, stays_whole) > 0)
    has_targets = np.bincount(example_of_segment, targets) > 0
    lengths = np.bincount(example_of_segment, table.lengths)
    if rows.is_pair.any():
        lengths = np.maximum.reduceat(table.lengths, np.flatnonzero(run_starts(table.examples)))
    return int(lengths[is_unsplittable & has_targets].max(initial=0))


def _round_up(tokens: int) -> int:
    """Round up to a power of two. That leaves room for longer rows than the sample has."""
    return 1 << max(tokens - 1, 1).bit_length()


def find_losses(
    sources: Sequence[Source], samples: Sequence[Sample], tokenized: Sequence[Tokenized], position_limit: int | None
) -> tuple[TargetLoss, ...]:
    """List the sources that lose more of their targets than `data.overlong: auto` accepts."""
    losses = []
    for source, sample, rows in zip(sources, samples, tokenized, strict=True):
        # Held-out rows are like the rest of their source, and may be too few to judge by.
        if rows.overlong != "auto" or source.config.weight == 0 or source.gives_held_out_rows:
            continue
        if loss := measure_loss(source, sample, rows, position_limit):
            losses.append(loss)
    return tuple(losses)


def measure_loss(source: Source, sample: Sample, rows: Tokenized, position_limit: int | None) -> TargetLoss | None:
    """Describe what the source loses at the length of `rows`. Returns None if that is at most a tenth."""
    share = _share_of_targets_lost(sample, rows)
    longest = _longest_unsplittable(rows)
    if share <= _MOST_TARGETS_LOST or longest <= rows.seq_len:
        return None
    fitting_seq_len = _round_up(longest)
    is_within_reach = True
    if position_limit and fitting_seq_len > position_limit:
        is_within_reach = _share_of_targets_lost(sample, replace(rows, seq_len=position_limit)) <= _MOST_TARGETS_LOST
        if is_within_reach:
            fitting_seq_len = position_limit
    return TargetLoss(
        source=source.name,
        seq_len=rows.seq_len,
        share=share,
        longest=longest,
        fitting_seq_len=fitting_seq_len,
        position_limit=None if is_within_reach else position_limit,
    )


def _share_of_targets_lost(sample: Sample, rows: Tokenized) -> float:
    """Estimate the share of the source's targets that are cut off or dropped."""
    table = rows.segments
    document_of_segment = np.repeat(np.arange(len(rows.kept)), rows.segment_counts)
    starts_in_document = table.offsets[:-1] - table.offsets[rows.bounds[document_of_segment]]
    kept_of_document = rows.kept[document_of_segment]
    kept = np.clip(kept_of_document - starts_in_document, 0, table.lengths)
    is_side_of_kept_pair = rows.is_pair[document_of_segment] & (kept_of_document > 0)
    kept = np.where(is_side_of_kept_pair, rows.kept_segment_lengths(), kept)

    weights = sample.weights[table.rows]
    all_targets = float(weights @ table.count_targets(table.lengths))
    kept_targets = float(weights @ table.count_targets(kept))
    return (all_targets - kept_targets) / all_targets if all_targets else 0.0
