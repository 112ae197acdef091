"""Deciding whether a source's rows are grouped, from a few stretches of consecutive rows.

The estimates' sample will not do for that: it keeps single rows, and so hardly ever two of one group. The decision
depends on the rows alone, not on the seed or the hold-out. So a source and its held-out rows always agree on it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from packing.config.data import DataConfig
from packing.core import seeded
from packing.core.errors import PackingError
from packing.core.ragged import offsets_of
from packing.formats.prompted import Prompted
from packing.sources.base import digest_of
from packing.stream.read.blocks import IMAGE_THRIFT, Chunk, read_chunks
from packing.stream.read.group_keys import key_of, record_keys
from packing.stream.read.source import Source, naming_file
from packing.stream.read.whole_groups import survey_groups
from packing.stream.settings import Conventions, Grouping

WORTH_GROUPING = 0.2  # the part of a source's work that groups have to save

_STRETCHES = 4
_CHUNK_BYTES = 64 << 10
# A first look covers two blocks. Only if that leaves a doubt does a second one cover a whole shuffle buffer.
_FIRST_LOOK_BYTES = 8 << 20
_SECOND_LOOK_BYTES = 64 << 20
_LEAST_ROW_BYTES = 1024  # a shorter row takes about as long to parse, and counts as so many
_FEW_REPEATS = 0.03  # of the rows. Pairs of rows that lie anywhere in a buffer show twice that at a first look.
_MOSTLY_ADJACENT = 0.9  # of the rows that repeat a key, the part that directly follows a row with that key

# So many bytes of consecutive rows come into the shuffle buffer together.
_ADJACENT_RUN_BYTES = 1 << 20
_SCATTERED_RUN_BYTES = 32 << 20

# A prompt with more than both of these is a fixed instruction, which every step shares without any group.
_COMMON_PROMPT_SHARE = 1 / 8
_COMMON_PROMPT_ROWS = 64
_FEW_PROMPTS = 16  # among so few, one may well have that share
_COMPARED_PROMPTS = 8  # what a prompt has in common with one of so many others is shared without groups, too

_SAMPLED_GROUPS_BYTES = 4 << 20


def with_known_grouping(source: Source, conventions: Conventions) -> Source:
    """Give the source the grouping that the stream began with, if it has been decided."""
    return replace(source, grouping=conventions.groupings.get(_identity(source)))


def settle_groupings(
    sources: Sequence[Source], data: DataConfig, conventions: Conventions
) -> tuple[tuple[Source, ...], Conventions]:
    """Give each source its grouping, and return the conventions that hold them all."""
    groupings = dict(conventions.groupings)
    for source in sources:
        if _may_be_grouped(source, conventions) and _identity(source) not in groupings:
            groupings[_identity(source)] = _choose_grouping(source, data)
    conventions = replace(conventions, groupings=groupings)
    sources = tuple(with_known_grouping(source, conventions) for source in sources)
    if data.whole_groups:
        for source in sources:
            _require_whole_groups(source)
    return sources, conventions


def _require_whole_groups(source: Source) -> None:
    need = "data.whole_groups or train.objective needs"
    if not source.grouping:
        if source.config.group_by == "auto":
            raise PackingError(
                f"{need} groups, and none are known of the source '{source.name}'. "
                "Set its `group_by` to a column, or to none if its rows are unrelated."
            )
    elif source.groups_span_rows and source.config.max_rows:
        raise PackingError(
            f"{need} whole groups, and the `max_rows` of the source '{source.name}' would draw single rows from them. "
            "Take a slice in its `split` instead, such as train[:1000]."
        )
    elif source.groups_span_rows and not source.grouping.whole:
        raise PackingError(
            f"{need} whole groups, and this stream began to read the source '{source.name}' in an order that may cut "
            "them. Start a new run, with the earlier one's export as its model."
        )


def _identity(source: Source) -> str:
    """Name a source's rows and its `group_by`, whatever the source is called and wherever it lies."""
    config = source.config
    ends = [(file.name, file.size, file.digest) for file in (source.files[0], source.files[len(source.files) - 1])]
    function = source.function.digest if source.function else None
    read_as = [source.formats[0].kind.name, source.formats[0].columns, function, config.slice, config.max_rows]
    return digest_of(json.dumps([source.key, ends, read_as, config.group_by], sort_keys=True).encode())


def _may_be_grouped(source: Source, conventions: Conventions) -> bool:
    if source.config.group_by != "auto":
        return source.config.group_by != "none"
    if source.lists_answers or source.group_column:
        return True
    return conventions.auto_groups and source.formats[0].kind.gives_prompts


def _choose_grouping(source: Source, data: DataConfig) -> Grouping | None:
    grouping = Grouping(
        column=source.group_column,
        last_turn=data.targets == "last_turn",
        whole=data.whole_groups and source.groups_span_rows,
    )
    if grouping.whole and not source.is_prepacked:
        survey = survey_groups(replace(source, grouping=grouping))
        return _with_runs(source, grouping, scattered=survey.scattered, places=source.size, size=survey.bytes)

    is_asked_for = grouping.column is not None or source.lists_answers or data.whole_groups
    if not is_asked_for and data.targets == "all" and not source.formats[0].kind.tokenized:
        return None  # nothing comes before the first target

    look = _look_at(source, grouping, _FIRST_LOOK_BYTES)
    if look.repeats < _FEW_REPEATS * len(look.keys) and not is_asked_for:
        return None
    # The rest of each group may lie further on. Or a few large groups fill the look, and seem fixed instructions.
    leaves_doubt = look.is_scattered or (not is_asked_for and 1 < len(set(look.keys)) < _FEW_PROMPTS)
    if leaves_doubt and look.places < source.size:
        look = _look_at(source, grouping, _SECOND_LOOK_BYTES)
    if not is_asked_for and _saving(look.records) < WORTH_GROUPING:
        return None
    return _with_runs(source, grouping, scattered=look.is_scattered, places=look.places, size=look.bytes)


def _with_runs(source: Source, grouping: Grouping, *, scattered: bool, places: int, size: int) -> Grouping:
    """Say how long the source's runs are, given that so many of its `places` have this `size` in bytes."""
    run_bytes = _SCATTERED_RUN_BYTES if scattered else _ADJACENT_RUN_BYTES
    run_places = math.ceil(run_bytes / _thrift(source) * places / max(size, 1))
    return replace(grouping, scattered=scattered, run_places=max(run_places, 1))


def _thrift(source: Source) -> int:
    return IMAGE_THRIFT if source.images else 1


@dataclass
class _Look:
    """What some stretches of a source hold."""

    keys: list[int] = field(default_factory=list)  # of each record, in file order
    records: list[Prompted] = field(default_factory=list)  # only if they are grouped by their prompts
    bytes: int = 0
    places: int = 0

    @property
    def repeats(self) -> int:
        """How many records have the key of an earlier one."""
        keys = [key for key in self.keys if key]
        return len(keys) - len(set(keys))

    @property
    def is_scattered(self) -> bool:
        adjacent = sum(previous == key for previous, key in pairwise(key for key in self.keys if key))
        return adjacent < _MOSTLY_ADJACENT * self.repeats


def _look_at(source: Source, grouping: Grouping, budget_bytes: int) -> _Look:
    look = _Look()
    for chunk, places in _read_stretches(replace(source, grouping=None), budget_bytes):
        rows = source.rows(chunk.file, chunk.compact().rows.batch)
        with naming_file(source, chunk.file):
            if grouping.column:
                look.keys += record_keys(rows, grouping).tolist()
            else:
                records = rows.format.kind.prompts(rows, grouping.last_turn)
                look.records += records
                look.keys += [key_of(record.prompt) for record in records]
        look.bytes += int(chunk.sizes.sum())
        look.places += places
    return look


def _read_stretches(source: Source, budget_bytes: int, index: int = 0) -> Iterator[tuple[Chunk, int]]:
    """Read on from a few evenly spaced row groups, held-out rows included. Yield each chunk and its places.

    A source within the budget is read whole, or nearly so.
    """
    source = replace(source, holdout=None)
    starts = offsets_of(source.groups[:, 2])[:-1]
    stretch_of_group = starts * _STRETCHES // source.size
    stretches = np.split(source.groups, np.flatnonzero(np.diff(stretch_of_group)) + 1)
    bytes_left = budget_bytes / _thrift(source)
    for number, groups in enumerate(stretches):
        stop_at = bytes_left - bytes_left / (len(stretches) - number)
        for chunk, places in _read_groups(source, index, groups):
            if len(chunk.kept):
                yield chunk, places
                bytes_left -= max(chunk.bytes, _LEAST_ROW_BYTES * len(chunk.kept))
                if bytes_left <= stop_at:
                    break


def _read_groups(source: Source, index: int, groups: np.ndarray) -> Iterator[tuple[Chunk, int]]:
    for file, group, _ in groups.tolist():
        stop = 0
        for chunk in read_chunks(source, index, file, group, _CHUNK_BYTES):
            start = stop
            stop = int(chunk.rows.places[-1]) + 1
            yield chunk, stop - start


def _saving(records: Sequence[Prompted]) -> float:
    """Return the part of these records' work that is saved if those with one prompt are computed as one tree.

    What unrelated rows share anyway, such as a system prompt, counts neither as work nor as saved.
    """
    records_by_prompt: dict[bytes, list[Prompted]] = defaultdict(list)
    for record in records:
        records_by_prompt[record.prompt].append(record)
    prompts = [prompt for prompt in records_by_prompt if prompt]
    others = [prompts[number] for number in seeded.permutation(len(prompts), "prompts")[: _COMPARED_PROMPTS + 1]]
    most_rows = max(_COMMON_PROMPT_SHARE * len(records), _COMMON_PROMPT_ROWS)

    apart = 0
    together = 0
    for prompt, members in records_by_prompt.items():
        answers_apart = sum(_tree_bytes(member.answers) for member in members)
        if not prompt or len(members) > most_rows or len(members) == len(records):
            apart += answers_apart
            together += answers_apart
            continue
        shared_anyway = max((_common_bytes(prompt, other) for other in others if other != prompt), default=0)
        prompt_bytes = len(prompt) - shared_anyway
        apart += len(members) * prompt_bytes + answers_apart
        together += prompt_bytes + _tree_bytes([answer for member in members for answer in member.answers])
    return 1 - together / apart if apart else 0.0


def _tree_bytes(texts: Sequence[bytes]) -> int:
    """Count the bytes of the texts' prefix tree."""
    return sum(map(len, texts)) - sum(_common_bytes(left, right) for left, right in pairwise(sorted(texts)))


def _common_bytes(left: bytes, right: bytes) -> int:
    """Count the first bytes that are equal. Read as numbers, the two differ from the first unequal byte down."""
    length = min(len(left), len(right))
    difference = int.from_bytes(left[:length], "big") ^ int.from_bytes(right[:length], "big")
    return length - (difference.bit_length() + 7) // 8


def sample_whole_groups(source: Source, index: int) -> list[Chunk]:
    """Draw rows of a grouped source, each with the rest of its group, to estimate how its packs fill."""
    assert source.grouping
    budget_bytes = _SECOND_LOOK_BYTES if source.grouping.scattered else _FIRST_LOOK_BYTES
    chunks = [chunk for chunk, _ in _read_stretches(source, budget_bytes, index)]
    weight = sum(max(chunk.bytes, _LEAST_ROW_BYTES * len(chunk.kept)) for chunk in chunks)
    share = _SAMPLED_GROUPS_BYTES / _thrift(source) / max(weight, 1)

    draws = []
    for chunk in chunks:
        assert chunk.group_keys is not None
        keys = np.where(chunk.group_keys != 0, chunk.group_keys, chunk.rows.numbers.astype(np.uint64))
        draws.append(seeded.fractions(keys, "whole groups"))
    lowest = min(
        (float(row_draws[chunk.kept].min()) for chunk, row_draws in zip(chunks, draws, strict=True)), default=0
    )
    drawn = [chunk.keep_rows(row_draws <= max(share, lowest)) for chunk, row_draws in zip(chunks, draws, strict=True)]
    return [chunk.compact() for chunk in drawn if len(chunk.kept)]
