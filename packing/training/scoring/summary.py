"""The result of `score`: each source's figures, and the account of its rows."""

import math
from typing import Any

from packing.stream.cursor import Counts
from packing.stream.spec import StreamSpec
from packing.training.scoring.progress import ScoreProgress, Sums

_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


def summarise(spec: StreamSpec, progress: ScoreProgress, gives_rewards: bool) -> dict[str, Any]:
    """Return the totals, and the same under `sources` for each. A figure that has no value is None.

    The output of `pack` has its rows under its own name, and its figures under the names of its sources.
    """
    figures = _reward_figures if gives_rewards else _loss_figures
    sources: dict[str, dict[str, Any]] = {}
    for source, counts in zip(spec.sources, progress.cursor.counts, strict=True):
        sources[source.name] = _account(counts) | {"skipped_by_reason": counts.skipped_by_reason}
    for name, sums in zip(spec.names, progress.sums, strict=True):
        sources[name] = figures(sums) | sources.get(name, {})
    return {
        **figures(sum(progress.sums, Sums())),
        **_account(sum(progress.cursor.counts, Counts())),
        "seq_len": spec.packing.seq_len,
        "sources": sources,
    }


def _reward_figures(sums: Sums) -> dict[str, Any]:
    return {
        "mean_reward": sums.score / sums.segments if sums.segments else None,
        "reward_accuracy": sums.pairs_won / sums.pairs if sums.pairs else None,
        "segments": sums.segments,
        "target_tokens": sums.target_tokens,
    }


def _loss_figures(sums: Sums) -> dict[str, Any]:
    loss = -sums.score / sums.target_tokens if sums.target_tokens else None
    return {
        "loss": loss,
        "perplexity": None if loss is None else math.exp(min(loss, _LARGEST_EXPONENT)),
        "bits_per_byte": -sums.score / math.log(2) / sums.text_bytes if sums.text_bytes else None,
        "segments": sums.segments,
        "target_tokens": sums.target_tokens,
    }


def _account(counts: Counts) -> dict[str, int]:
    numbers = counts.numbers()
    del numbers["free_tokens"]
    unscored_rows = counts.skipped_rows + counts.filtered_rows + counts.dropped_rows
    return {"scored_rows": counts.rows - unscored_rows, **numbers}
