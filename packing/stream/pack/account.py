"""The account of a stream's rows and tokens: as the manifest of `pack`, and as lines for the terminal."""

from collections.abc import Sequence
from typing import Any

from packing.sources.listing import PACK_FORMAT_VERSION
from packing.stream.cursor import Counts
from packing.stream.pack.cache import TokenCache
from packing.stream.spec import StreamSpec

_REPEATED = 1.05  # a source was read more than once if it gave this many times its estimated rows


def make_manifest(spec: StreamSpec, packs: int, counts: Sequence[Counts]) -> dict[str, Any]:
    """Make the content of `_manifest.json`. `counts` has an entry for each source."""

    def numbers_of(some_counts: Counts) -> dict[str, int]:
        numbers = some_counts.numbers()
        del numbers["free_tokens"]  # they show in `fill`
        if spec.processor:
            return numbers
        return {name: number for name, number in numbers.items() if not name.startswith("image")}

    total = sum(counts, Counts())
    seq_len = spec.packing.seq_len
    manifest: dict[str, Any] = {
        "format_version": PACK_FORMAT_VERSION,
        **numbers_of(total),
        "packs": packs,
        "fill": (total.tokens - total.free_tokens) / max(packs * seq_len, 1),
        "seq_len": seq_len,
        "packing": spec.packing.packer,
    }
    if any(source.packed_from for source in spec.sources):
        manifest["packed_from"] = spec.names
    if spec.reading.cache_dir:
        manifest["cache"] = {"hits": total.cache_hits, "misses": total.cache_misses}

    manifest["sources"] = {}
    for source, source_counts in zip(spec.sources, counts, strict=True):
        entry: dict[str, Any] = {**numbers_of(source_counts), "skipped_by_reason": source_counts.skipped_by_reason}
        if source_counts.omitted:
            entry["omitted"] = source_counts.omitted
        manifest["sources"][source.name] = entry
    return manifest


def describe_account(spec: StreamSpec, counts: Sequence[Counts]) -> str:
    """Say what became of each source's rows and tokens."""
    lines = []
    total = sum(counts, Counts())
    for source, estimate, tally in zip(spec.sources, spec.estimates, counts, strict=True):
        line = (
            f"  {source.name}: {tally.rows:,} rows read, {tally.input_tokens:,} tokens; {tally.split_rows:,} split, "
            f"{tally.truncated_rows:,} truncated ({tally.truncated_tokens:,} tokens), "
            f"{tally.dropped_rows:,} dropped ({tally.dropped_tokens:,} tokens), {tally.skipped_rows:,} skipped as bad"
        )
        if source.images:
            line += f"; {tally.images:,} images ({tally.image_tokens:,} tokens)"
        if source.function:
            line += f", {tally.filtered_rows:,} filtered out"
        if len(counts) > 1:
            line += f"; {tally.tokens / max(total.tokens, 1):.1%} of the tokens"
        if estimate.rows > 0 and tally.rows > _REPEATED * estimate.rows:
            line += f"; repeated: read about {tally.rows / estimate.rows:.1f} times"
        lines.append(line)
        lines += [f"    {count:,} × {reason}" for reason, count in tally.skipped_by_reason.items()]
        lines += [f"    such as {example}" for example in tally.skipped_examples]
        lines += [f"    {count:,} × {what} is left out of the row's tokens" for what, count in tally.omitted.items()]

    if cache_dir := spec.reading.cache_dir:
        folder = TokenCache.at(cache_dir).folder
        lines.append(
            f"  Token cache: {total.cache_hits:,} hits and {total.cache_misses:,} misses, in rows; "
            f"{sum(folder.files().values()) / 1e6:,.1f} MB. To clear it, delete {folder}"
        )
    return "\n".join(lines)
