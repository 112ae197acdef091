"""`packing inspect --row`: one row, decoded, as the stream would make it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from packing.core.errors import PackingError, suggestion
from packing.core.tokens import Packs
from packing.reports.decode import describe_segments
from packing.stream.cursor import Address, Counts
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.blocks import Block, read_chunks
from packing.stream.read.holdout import held_out
from packing.stream.read.selection import slice_rows
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec

_CHUNK_BYTES = 1 << 16


def describe_row(
    name: str,
    training: Sequence[Source],
    evaluation: Sequence[Source],
    make_spec: Callable[[Source], StreamSpec],
    tokenizer: Any,
) -> dict[str, Any]:
    """Describe the row that `name` gives as "SOURCE:N". `make_spec` makes a stream of that one source.

    Rows count from 0, through the source's files in name order, whatever part of them the config takes.
    """
    source, number = _parse_row_name(name, training, evaluation)
    selection = dict(slice_rows(replace(source, selection=None), number, number + 1))
    if not selection:
        raise PackingError(f"--row: the source '{source.name}' has no row {number:,}.")
    (file, group), selected = next(iter(selection.items()))

    spec = make_spec(source)
    source = spec.sources[0]  # which now knows its EOS and its images
    only_this_row = replace(source, selection=selection, holdout=None)
    chunks = read_chunks(only_this_row, 0, file, group, _CHUNK_BYTES)
    chunk = next(chunk for chunk in chunks if len(chunk.kept)).compact()
    packer = BlockPacker(spec)
    parts = list(packer.finished(packer(Block(Address(), Address(), [chunk]))))
    packs = Packs.join([part.packs for part in parts])
    counts = sum((part.counts[0] for part in parts), Counts())

    notes = []
    if not _is_selected(source, file, group, row_in_group=selected.start):
        notes.append("It is outside the source's slice or its max_rows.")
    if source.holdout and held_out(source, file, group, chunk.rows, chunk.group_keys)[0]:
        notes.append("It is held out.")
    notes += _describe_losses(counts)

    row_in_file = source.files[file].row_number(int(chunk.rows.numbers[0]))
    segments = describe_segments(spec, tokenizer, packs, most_tokens=spec.packing.seq_len, thumbnails=True)
    return {
        **spec.name_origin(0, file, row_in_file),
        "tokens": counts.tokens,
        "target_tokens": counts.target_tokens,
        "segments": [segment | {"row": row_in_file} for segment in segments],
        "notes": notes,
    }


def _parse_row_name(name: str, training: Sequence[Source], evaluation: Sequence[Source]) -> tuple[Source, int]:
    """Parse "SOURCE:N". A config with one source needs only "N"."""
    source_name, _, number = name.rpartition(":")
    if not source_name and len(training) == 1:
        source_name = training[0].name
    sources = {source.name: source for source in (*evaluation, *training)}
    if source_name in sources and number.isdecimal():
        return sources[source_name], int(number)
    hint = "" if source_name in sources else suggestion(source_name, sources)
    if not hint:
        hint = f" The sources are {', '.join(sources)}."
    raise PackingError(f"--row should be SOURCE:N, with N from 0, not '{name}'.{hint}")


def _is_selected(source: Source, file: int, group: int, row_in_group: int) -> bool:
    """Say whether the source's slice and its max_rows take this row."""
    if not source.selection:
        return True
    selected = source.selection.get((file, group))
    if selected is None:
        return False
    wanted = selected.wanted(file, group)  # it ends where the selection does
    return row_in_group < len(wanted) and bool(wanted[row_in_group])


def _describe_losses(counts: Counts) -> list[str]:
    """Say what of the row does not reach the packs, from the counts of that row alone."""
    notes = []
    if counts.skipped_rows:
        notes.append(f"It is a bad row: {''.join(counts.skipped_examples)}.")
    if counts.filtered_rows:
        notes.append("The row function filters it out.")
    if counts.dropped_rows:
        notes.append(f"It is dropped: its {counts.dropped_tokens:,} tokens are too many, or keep no target.")
    if counts.truncated_rows:
        notes.append(f"{counts.truncated_tokens:,} of its tokens are cut off.")
    return notes + [f"Its tokens leave out {what}." for what in counts.omitted]
