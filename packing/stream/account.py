"""The account of rows and tokens, as a manifest and in words."""

from collections.abc import Sequence
from typing import Any

from packing.data.cache import TokenCache
from packing.data.counts import Counts
from packing.data.readers.listing import PACK_FORMAT_VERSION
from packing.data.spec import StreamSpec
from packing.display import Shown


class Manifest(Shown):
    page = "manifest"


def make_manifest(spec: StreamSpec, packs: int, counts: Sequence[Counts]) -> dict[str, Any]:
    total = sum(counts, Counts())
    return {
        "format_version": PACK_FORMAT_VERSION,
        **total.numbers(),
        "packs": packs,
        "fill": total.tokens / max(packs * spec.config.seq_len, 1),
        "seq_len": spec.config.seq_len,
        "packing": spec.config.packing,
        **({"cache": {"hits": total.cache_hits, "misses": total.cache_misses}} if spec.config.cache_dir else {}),
        "sources": {
            source.name: {**own.numbers(), "skipped_by_reason": own.skipped_by_reason}
            for source, own in zip(spec.sources, counts, strict=True)
        },
    }


def describe_account(spec: StreamSpec, counts: Sequence[Counts]) -> str:
    lines = []
    total = sum(counts, Counts())
    for source, estimate, own in zip(spec.sources, spec.estimates, counts, strict=True):
        line = (
            f"  {source.name}: {own.rows:,} rows read, {own.input_tokens:,} tokens; {own.split_rows:,} split, "
            f"{own.truncated_rows:,} truncated ({own.truncated_tokens:,} tokens), "
            f"{own.dropped_rows:,} dropped ({own.dropped_tokens:,} tokens), {own.skipped_rows:,} skipped as bad"
        )
        if source.function:
            line += f", {own.filtered_rows:,} filtered out"
        if len(counts) > 1:
            line += f"; {own.tokens / max(total.tokens, 1):.1%} of the tokens"
        if own.rows > 1.05 * estimate.rows:
            line += f"; repeated: read about {own.rows / estimate.rows:.1f} times"
        lines.append(line)
        lines += [f"    {count:,} × {reason}" for reason, count in own.skipped_by_reason.items()]
        lines += [f"    such as {example}" for example in own.skipped_examples]
    if spec.config.cache_dir:
        folder = TokenCache.at(spec.config.cache_dir).folder
        lines.append(
            f"  Token cache: {total.cache_hits:,} hits and {total.cache_misses:,} misses, in rows; "
            f"{sum(folder.files().values()) / 1e6:,.1f} MB. To clear it, delete {folder}"
        )
    return "\n".join(lines)
