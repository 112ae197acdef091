"""The cursor: a place in the stream, and the account of every row and token before it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_EXAMPLES = 5
_ADDRESS = ("epoch", "window", "block")


@dataclass(frozen=True)
class Counts:
    """One source's account. `input_tokens` = `tokens` + `truncated_tokens` + `dropped_tokens`."""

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
    image_tokens: int = 0  # their placeholders
    skipped_by_reason: dict[str, int] = field(default_factory=dict)
    skipped_examples: list[str] = field(default_factory=list)
    omitted: dict[str, int] = field(default_factory=dict)  # rows, by what they hold and their tokens do not
    # Rows found in the token cache, and rows added to it. They are no part of the stream.
    cache_hits: int = field(default=0, compare=False)
    cache_misses: int = field(default=0, compare=False)

    def numbers(self) -> dict[str, int]:
        """Under the names that a manifest and a stored cursor have."""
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
        }

    def to_json(self) -> dict[str, Any]:
        skipped = {"skipped_by_reason": self.skipped_by_reason, "skipped_examples": self.skipped_examples}
        cache = {"cache_hits": self.cache_hits, "cache_misses": self.cache_misses}
        later = {"omitted": self.omitted, "images": self.images, "image_tokens": self.image_tokens}
        every = self.numbers() | skipped | cache | later
        return {key: each for key, each in every.items() if each or key not in later}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Counts":
        return cls(**{key: saved[key] for key in (*cls().to_json(), *cls().numbers(), "omitted") if key in saved})

    def __add__(self, other: "Counts") -> "Counts":
        totals: dict[str, Any] = {name: value + getattr(other, name) for name, value in self.numbers().items()}
        return Counts(
            **totals,
            cache_hits=self.cache_hits + other.cache_hits,
            cache_misses=self.cache_misses + other.cache_misses,
            skipped_by_reason=_added(self.skipped_by_reason, other.skipped_by_reason),
            omitted=_added(self.omitted, other.omitted),
            skipped_examples=list(dict.fromkeys(self.skipped_examples + other.skipped_examples))[:_EXAMPLES],
        )


def _added(left: dict[str, int], right: dict[str, int]) -> dict[str, int]:
    return dict(Counter(left) + Counter(right)) if right else left


def add_counts(left: tuple[Counts, ...], right: tuple[Counts, ...]) -> tuple[Counts, ...]:
    return tuple(a + b for a, b in zip(left, right, strict=True))


class Shape(NamedTuple):
    """How a window of one source is read."""

    groups: int
    lanes: int  # groups that are open at once
    chunk_bytes: int
    buffer_bytes: int


class Bookmark(NamedTuple):
    """Where one source stands. It needs no other source's files to be found again."""

    passes: int = 0  # whole ones
    group: int = 0  # the window's first, in that pass's order
    taken: int = 0  # rows of that window
    progress: float = 0.0  # in passes
    credit: float = 0.0  # what the mixture owes it; less than 0 after a long row
    done: bool = False  # it has reached its end in this epoch
    skip: int = 0  # bit n: a branch's parent has trained on the row that lies n on
    shape: Shape | None = None  # of the window, once that has been opened
    coming: Shape | None = None  # of those that are opened in this block

    def to_json(self) -> list[Any]:
        return [*self[:6], f"{self.skip:x}", *(each and list(each) for each in self[7:])]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Bookmark":
        passes, group, taken, progress, credit, done, skip, shape, coming = saved
        shapes = (shape and Shape(*shape), coming and Shape(*coming))
        return cls(passes, group, taken, progress, credit, done, int(skip, 16), *shapes)


@dataclass(frozen=True, order=True)
class Address:
    """A block's place in the stream."""

    epoch: int = 0
    stage: int = 0  # of the weights; under stream version 1, the window
    block: int = 0
    bookmarks: tuple[Bookmark, ...] = ()  # for each source. With none, the epoch's beginning has to be looked for.
    turn_in: int | None = None  # this block is its stage's last, and has about this many tokens
    ended: bool = False  # every source has reached its max_epochs
    part: int = 0  # a block with images goes on in parts. This one begins with the block's pack of that number.

    @property
    def key(self) -> tuple[int, int, int]:
        """As seeds and stored cursors have it."""
        return self.epoch, self.stage, self.block

    def mixture_json(self) -> dict[str, Any]:
        """The other fields."""
        marks = [each.to_json() for each in self.bookmarks]
        own = {"bookmarks": marks, "turn_in": self.turn_in, "ended": self.ended}
        return {"mixture": own | ({"part": self.part} if self.part else {})} if marks else {}

    @classmethod
    def from_json(cls, key: Sequence[int], saved: dict[str, Any]) -> "Address":
        if not (own := saved.get("mixture")):
            return cls(key[0], key[1], key[2])
        marks = tuple(map(Bookmark.from_json, own["bookmarks"]))
        return cls(key[0], key[1], key[2], marks, own["turn_in"], own["ended"], own.get("part", 0))


@dataclass(frozen=True)
class Cursor:
    address: Address = Address()  # of the block that holds the next pack
    pack: int = 0  # the next pack's place in that block
    step: int = 0  # steps so far
    packs: int = 0
    documents: int = 0
    target_tokens: int = 0
    source_tokens: dict[str, int] = field(default_factory=dict)  # a branch also keeps those of the sources it dropped
    counts: tuple[Counts, ...] = ()  # for each source, of every block that has been begun
    singles: int = 0  # packs of one document that were still due when the block at `address` began
    epoch_part: float = 0  # of the epoch's estimated tokens, that lie before it
    # For a branch: the block's `spans`, and a bit for each of those rows that the packs before `pack` have.
    spans: tuple[int, ...] = ()
    read: bytes = b""

    @property
    def tokens(self) -> int:
        return sum(self.source_tokens.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "address": dict(zip(_ADDRESS, self.address.key, strict=True)),
            "pack": self.pack,
            "step": self.step,
            "packs": self.packs,
            "documents": self.documents,
            "target_tokens": self.target_tokens,
            "source_tokens": dict(self.source_tokens),
            "counts": [each.to_json() for each in self.counts],
            "singles": self.singles,
            **self.address.mixture_json(),
            **({"epoch_part": self.epoch_part} if self.epoch_part else {}),
            **({"spans": list(self.spans), "read": self.read.hex()} if self.spans else {}),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Cursor":
        return cls(
            address=Address.from_json([saved["address"][key] for key in _ADDRESS], saved),
            pack=saved["pack"],
            step=saved["step"],
            packs=saved["packs"],
            documents=saved["documents"],
            target_tokens=saved["target_tokens"],
            source_tokens=saved["source_tokens"],
            counts=tuple(map(Counts.from_json, saved["counts"])),
            singles=saved["singles"],
            epoch_part=saved.get("epoch_part", 0),
            spans=tuple(saved.get("spans", ())),
            read=bytes.fromhex(saved.get("read", "")),
        )
