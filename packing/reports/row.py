"""One row, decoded, as the stream would make it."""

from dataclasses import replace
from typing import Any

from packing.config.schema import DataConfig
from packing.core.errors import PackingError, suggestion
from packing.core.tokens import Packs
from packing.reports.decode import describe_segments
from packing.stream.cursor import Address, Counts
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.blocks import Block, read_chunks
from packing.stream.read.holdout import held_out
from packing.stream.read.opening import open_sources
from packing.stream.read.selection import sliced
from packing.stream.read.source import Source
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import Pretrained


def describe_row(data: DataConfig, training: tuple[Source, ...], pretrained: Pretrained, given: str) -> dict[str, Any]:
    """Rows count from 0, through the source's files in name order, whatever part of them the config takes."""
    name, _, number = str(given).rpartition(":")
    named = {
        each.name: each for each in (*(replace(e, holdout=None) for e in open_sources(data, data.eval)), *training)
    }
    name = name or training[0].name * (len(training) == 1)
    if not number.isdecimal() or name not in named:
        hint = suggestion(name, named) * (name not in named) or f" The sources are {', '.join(named)}."
        raise PackingError(f"--row should be SOURCE:N, with N from 0, not '{given}'.{hint}")
    source = named[name]
    if not (selection := dict(sliced(replace(source, selection=None), int(number), int(number) + 1))):
        raise PackingError(f"--row: the source '{name}' has no row {int(number):,}.")
    ((file, group), own), *_ = selection.items()
    # Whatever is wrong with it is to be shown, and is no error.
    lenient = {"bad_rows": "skip", "shuffle": False, "cache_dir": None, "packing": "none"}
    lenient |= {"overlong": "auto"} if data.overlong == "error" else {}
    spec = replace(make_spec(data.model_copy(update=lenient), (source,), pretrained), pixels=False)
    source = spec.sources[0]
    alone = replace(spec.sources[0], selection=selection, holdout=None)
    chunk = next(each for each in read_chunks(alone, 0, file, group, 1 << 16) if len(each.kept)).compact()
    packer = BlockPacker(spec)
    parts = list(packer.finished(packer(Block(Address(), Address(), [chunk]))))
    packs = Packs.join([each.packs for each in parts])
    counts, taken = (
        sum((each.counts[0] for each in parts), Counts()),
        source.selection and source.selection.get((file, group)),
    )
    notes = {
        "It is outside the source's slice or its max_rows.": source.selection
        and not (taken and taken.wanted(file, group)[own.start :][:1].any()),
        "It is held out.": source.holdout and held_out(source, file, group, chunk.rows)[0],
        f"It is a bad row: {''.join(counts.skipped_examples)}.": counts.skipped_rows,
        "The row function filters it out.": counts.filtered_rows,
        f"It is dropped: its {counts.dropped_tokens:,} tokens are too many, or keep no target.": counts.dropped_rows,
        f"{counts.truncated_tokens:,} of its tokens are cut off.": counts.truncated_rows,
        **{f"Its tokens leave out {what}.": True for what in counts.omitted},
    }
    segments = describe_segments(spec, pretrained.tokenizer, packs, spec.config.seq_len, thumbnails=True)
    row = alone.files[file].row_number(int(chunk.rows.numbers[0]))
    return {
        **spec.name_origin(0, file, row),
        "tokens": counts.tokens,
        "target_tokens": counts.target_tokens,
        "segments": [each | {"row": row} for each in segments],
        "notes": [note for note, holds in notes.items() if holds],
    }
