"""The account of rows and tokens, as a manifest and in words."""

from collections.abc import Sequence
from typing import Any

from packing.data.counts import Counts
from packing.data.spec import StreamSpec

PACK_FORMAT_VERSION = 1


def make_manifest(spec: StreamSpec, packs: int, counts: Sequence[Counts]) -> dict[str, Any]:
    total = sum(counts, Counts())
    return {
        "format_version": PACK_FORMAT_VERSION,
        **total.numbers(),
        "packs": packs,
        "fill": total.tokens / max(packs * spec.config.seq_len, 1),
        "seq_len": spec.config.seq_len,
        "packing": spec.config.packing,
        "sources": {
            source.name: {**own.numbers(), "skipped_by_reason": own.skipped_by_reason}
            for source, own in zip(spec.sources, counts, strict=True)
        },
    }


def describe_account(spec: StreamSpec, counts: Sequence[Counts]) -> str:
    lines = []
    for source, own in zip(spec.sources, counts, strict=True):
        lines.append(
            f"  {source.name}: {own.rows:,} rows read, {own.input_tokens:,} tokens; {own.split_rows:,} split, "
            f"{own.truncated_rows:,} truncated ({own.truncated_tokens:,} tokens), "
            f"{own.dropped_rows:,} dropped ({own.dropped_tokens:,} tokens), {own.skipped_rows:,} skipped as bad"
        )
        lines += [f"    {count:,} × {reason}" for reason, count in own.skipped_by_reason.items()]
        lines += [f"    such as {example}" for example in own.skipped_examples]
    return "\n".join(lines)
