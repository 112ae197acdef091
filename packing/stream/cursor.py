"""The cursor: a place in the stream, and the counts of all rows and tokens before it.

A checkpoint stores these classes under their field names (see checkpoint/record.py). A bare GPU host imports this
module, so it uses only the standard library.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

_MAX_SKIPPED_EXAMPLES = 5


@dataclass(frozen=True)
class Counts:
    """What became of one source's rows and tokens. `input_tokens = tokens + truncated_tokens + dropped_tokens`."""

    rows: int = 0
    skipped_rows: int = 0
    filtered_rows: int = 0
    dropped_rows: int = 0
    truncated_rows: int = 0
    split_rows: int = 0
    input_tokens: int = 0
    tokens: int = 0
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    target_tokens: int = 0
    images: int = 0
    image_tokens: int = 0  # the placeholders of those images
    free_tokens: int = 0  # those of `tokens` that do not count toward the fill: see `Packs.free_tokens`
    skipped_by_reason: dict[str, int] = field(default_factory=dict)
    skipped_examples: list[str] = field(default_factory=list)
    omitted: dict[str, int] = field(default_factory=dict)  # by kind of content: the rows whose tokens leave it out
    # Rows found in the token cache, and rows added to it. The stream does not depend on them, so `==` ignores them.
    cache_hits: int = field(default=0, compare=False)
    cache_misses: int = field(default=0, compare=False)

    def numbers(self) -> dict[str, int]:
        """Return the row, token and image counts, under the names that a manifest gives them."""
        return {
            "rows": self.rows,
            "skipped_rows": self.skipped_rows,
            "filtered_rows": self.filtered_rows,
            "dropped_rows": self.dropped_rows,
            "truncated_rows": self.truncated_rows,
            "split_rows": self.split_rows,
            "input_tokens": self.input_tokens,
            "tokens": self.tokens,
            "truncated_tokens": self.truncated_tokens,
            "dropped_tokens": self.dropped_tokens,
            "target_tokens": self.target_tokens,
            "images": self.images,
            "image_tokens": self.image_tokens,
            "free_tokens": self.free_tokens,
        }

    def __add__(self, other: "Counts") -> "Counts":
        totals: dict[str, Any] = {name: count + getattr(other, name) for name, count in self.numbers().items()}
        distinct_examples = list(dict.fromkeys(self.skipped_examples + other.skipped_examples))
        return Counts(
            **totals,
            cache_hits=self.cache_hits + other.cache_hits,
            cache_misses=self.cache_misses + other.cache_misses,
            skipped_by_reason=_add_by_key(self.skipped_by_reason, other.skipped_by_reason),
            omitted=_add_by_key(self.omitted, other.omitted),
            skipped_examples=distinct_examples[:_MAX_SKIPPED_EXAMPLES],
        )

    def without(self, part: "Counts") -> "Counts":
        """Take away the counts of some of these rows, none of which is bad."""
        numbers: dict[str, Any] = {name: count - getattr(part, name) for name, count in self.numbers().items()}
        return replace(self, **numbers, omitted=dict(Counter(self.omitted) - Counter(part.omitted)))


def _add_by_key(left: dict[str, int], right: dict[str, int]) -> dict[str, int]:
    if not right:
        return left
    return dict(Counter(left) + Counter(right))


def add_counts(left: tuple[Counts, ...], right: tuple[Counts, ...]) -> tuple[Counts, ...]:
    """Add two sets of counts, source by source."""
    return tuple(first + second for first, second in zip(left, right, strict=True))


class WindowShape(NamedTuple):
    """How a window of one source is read. It is stored as a list, so the order of the fields is fixed."""

    groups: int  # row groups in the window
    lanes: int  # row groups that are open at once
    chunk_bytes: int
    buffer_bytes: int  # of the shuffle buffer


class BegunRow(NamedTuple):
    """A row of which a branch's parent has trained on some tokens, and not on all. It is stored as a list."""

    row: int  # it is the n-th row after the bookmark's place
    length: int  # in tokens, with its segments laid end to end
    trained: tuple[tuple[int, int], ...]  # the starts and stops of the trained stretches, which rise and do not touch

    @property
    def trained_share(self) -> float:
        return sum(stop - start for start, stop in self.trained) / self.length

    def untrained(self, start: int, stop: int) -> list[tuple[int, int]]:
        """List the stretches of the tokens `start:stop` that have not been trained on."""
        stretches = []
        for trained_start, trained_stop in (*self.trained, (stop, stop)):
            if start < min(trained_start, stop):
                stretches.append((start, min(trained_start, stop)))
            start = max(start, trained_stop)
        return stretches

    def with_trained(self, start: int, stop: int) -> "BegunRow":
        """Add the tokens `start:stop` to those that have been trained on."""
        apart = []
        for other_start, other_stop in self.trained:
            if other_stop < start or other_start > stop:
                apart.append((other_start, other_stop))
            else:
                start = min(start, other_start)
                stop = max(stop, other_stop)
        return self._replace(trained=tuple(sorted([*apart, (start, stop)])))


class Bookmark(NamedTuple):
    """Where one source stands. Reading on from it needs no other source's files.

    Every line of metrics.jsonl has one for each source. So it is stored as a list, in the fixed order of its fields.
    """

    passes: int = 0  # completed passes over the source
    group: int = 0  # the window's first row group, counted in this pass's order
    taken: int = 0  # rows of the window that have been taken
    progress: float = 0.0  # the same place, as a number of passes
    credit: float = 0.0  # what the mixture owes the source; negative after a long row
    done: bool = False  # the source has reached the end of a pass in this epoch
    skip_hex: str = "0"  # `skip` in hexadecimal, since it can have more digits than a JSON parser takes
    shape: WindowShape | None = None  # of the current window, once that has been opened
    next_shape: WindowShape | None = None  # of the windows that are opened during this block
    begun: tuple[BegunRow, ...] = ()  # none of them is among the rows to `skip`

    @property
    def skip(self) -> int:
        """A bit mask. Bit n is set if a branch's parent has finished the n-th row after this place."""
        return int(self.skip_hex, 16)


@dataclass(frozen=True)
class SourcePosition:
    """How far one source has been read, as positions along its line of passes (see `Source`).

    Unlike a bookmark, it does not depend on the order in which the rows of a window are taken.
    """

    first_unread: int  # every row before this position has been read; some after it may have been too
    epoch_start: int  # where the source stood when the current epoch began


@dataclass(frozen=True, order=True)
class Address:
    """A block's place in the stream."""

    epoch: int = 0
    stage: int = 0  # of the schedule of source weights
    block: int = 0
    bookmarks: tuple[Bookmark, ...] = ()  # one for each source. If empty, the address is the epoch's beginning.
    turn_in: int | None = None  # if set, this block is its stage's last, and has about this many tokens
    ended: bool = False  # every source has reached its max_epochs
    part: int = 0  # a block with images travels in parts. This part begins with the block's pack of that number.

    @property
    def key(self) -> tuple[int, int, int]:
        """The numbers that seed the block's shuffles."""
        return self.epoch, self.stage, self.block


@dataclass(frozen=True)
class Cursor:
    """The place between two steps."""

    address: Address = Address()  # of the block that holds the next pack
    pack: int = 0  # the next pack's index in that block
    step: int = 0  # this and the next five fields count what has been trained on so far
    packs: int = 0
    documents: int = 0
    target_tokens: int = 0
    free_tokens: int = 0  # as in `Counts`
    source_tokens: dict[str, int] = field(default_factory=dict)  # a branch keeps those of the sources that it dropped
    counts: tuple[Counts, ...] = ()  # for each source, of every block that has been begun
    singles: int = 0  # single-document packs (train.unpacked_steps) still due when the block at `address` began
    epoch_part: float = 0  # the share of the epoch's estimated tokens that lies before the cursor
    # These three let a branch skip what has been trained on of the current block. See `RowProgress.after`.
    spans: tuple[int, ...] = ()  # the block's `spans`
    read: bytes = b""  # a bit for each of those rows, set if the packs before `pack` have finished the row
    # The pieces of unfinished rows in those packs. None: not known, and nor is whether a row in `read` is finished.
    begun: bytes | None = b""
    # For each source: what `counts` holds of the block's unfinished rows and unread packs. A branch counts those anew.
    counts_ahead: tuple[Counts, ...] = ()
    images_digest: str = ""  # the block's, to notice an image file that is replaced while the block is half read
    # Where a branch begins: for each source, the estimated passes beyond its bookmark that the parent has trained on.
    passes_ahead: tuple[float, ...] = ()
    # Set in a cursor whose bookmarks have yet to be looked up in the sources' files: see `find_bookmarks`.
    positions: tuple[SourcePosition, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.source_tokens.values())
