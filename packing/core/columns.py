"""Columns: the values that travel with tokens, such as labels, loss weights or a pair's margin.

A column is declared once. Whatever moves tokens (the packers, the token cache, the feeder, `pack`) reads the
declaration and moves the values, and so needs no change for a new column.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

Level = Literal["token", "segment", "example"]

# As a column's `shape`: each value is a list. A table pads them with the fill to one length, which is its own.
ANY_WIDTH = (-1,)


class Fill(Enum):
    """A fill value that is not a constant."""

    TOKEN_ID = "token id"  # each token's own id


@dataclass(frozen=True, eq=False)
class Column:
    """The declaration of a column. Its values are an array of shape [tokens, segments or examples, *shape].

    The 8 likeliest ids after each token would be `Column("likeliest", "token", np.int32, shape=(8,), fill=-1)`.
    """

    name: str
    level: Level  # what it has one value for
    dtype: DTypeLike
    shape: tuple[int, ...] = ()  # of one value, or `ANY_WIDTH`
    fill: float | Fill = 0  # the value for rows that lack the column, such as those of another source

    def __post_init__(self) -> None:
        if self.level not in get_args(Level):
            raise ValueError(f"The level of the column '{self.name}' should be token, segment or example.")
        # Declarations are dict keys, so those that mean the same must be equal, also after pickling.
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "shape", tuple(self.shape))
        if isinstance(self.fill, np.generic):
            object.__setattr__(self, "fill", self.fill.item())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.name)

    def _key(self) -> tuple[object, ...]:
        fill = "nan" if self.fill != self.fill else self.fill  # NaN is not equal to itself
        return (self.name, self.level, self.dtype, self.shape, fill)

    def filled(self, count: int, ids: np.ndarray) -> np.ndarray:
        """Make the values of `count` tokens, segments or examples that lack this column. `ids` are their tokens."""
        if self.fill is Fill.TOKEN_ID:
            return ids
        shape = (0,) if self.shape == ANY_WIDTH else self.shape
        return np.full((count, *shape), self.fill, self.dtype)

    def concatenate(self, parts: list[np.ndarray]) -> np.ndarray:
        """Put the values of several tables end to end."""
        if self.shape == ANY_WIDTH:
            width = max(part.shape[1] for part in parts)
            fill: Any = self.fill
            parts = [np.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=fill) for part in parts]
        return np.concatenate(parts)


Columns = dict[Column, np.ndarray]

ORIGIN = np.dtype([("source", "<i4"), ("file", "<i4"), ("row", "<i8")])

# Unshifted, and -100 where a token has no loss. Without this column, every token is a target.
LABELS = Column("labels", "token", np.int32, fill=Fill.TOKEN_ID)
# Each target's weight in the loss.
LOSS_WEIGHTS = Column("loss_weights", "token", np.float32, fill=1)
# Which image a placeholder token stands for. See image_spans.py.
IMAGE_KEYS = Column("image_keys", "token", np.int64)
# True on the second segment of a preference pair. It is derived from the segments, for objectives and packed datasets.
REJECTED = Column("rejected", "token", bool)
# For distillation with no teacher: the likeliest tokens in each target's place, and their log-probabilities.
TOP_IDS = Column("top_ids", "token", np.int32, shape=ANY_WIDTH, fill=-1)
TOP_LOG_PROBS = Column("top_log_probs", "token", np.float32, shape=ANY_WIDTH)
# The source, file and row that a segment comes from.
ORIGINS = Column("origins", "segment", ORIGIN)
# Which name in the metrics a segment counts under. Only streams that read the output of `pack` have it.
SOURCE_IDS = Column("source_ids", "segment", np.int32)

# Examples with the same key are one group, which the packer keeps together. 0: the example is in no group.
GROUP_KEYS = Column("group_keys", "example", np.int64)
# After packing: how many of a segment's first tokens its pack holds already, in another segment of its pair or group.
SHARED_TOKENS = Column("shared_tokens", "segment", np.int64)
# In a packed dataset with groups: the same on all rows that one pack has been cut into, and 0 if that had no group.
PACK_KEYS = Column("pack_key", "segment", np.int64)

# Each target's log-probability under the reference model, in rows that `score` has written.
STORED_REFERENCE = Column("stored_reference", "token", np.float32, fill=np.nan)
# In KTO's rows that `score` has written: another row's answer, and its log-probabilities after this row's prompt.
MISMATCHED_IDS = Column("mismatched_ids", "segment", np.int32, shape=ANY_WIDTH, fill=-1)
MISMATCHED_LABELS = Column("mismatched_labels", "segment", np.int32, shape=ANY_WIDTH)
MISMATCHED_LOG_PROBS = Column("mismatched_log_probs", "segment", np.float32, shape=ANY_WIDTH)
MISMATCHED_COLUMNS = (MISMATCHED_IDS, MISMATCHED_LABELS, MISMATCHED_LOG_PROBS)
# Only while scoring: the number of a segment's block, and where it begins among that block's tokens.
PLACES = Column("places_in_stream", "segment", np.int64, shape=(2,))

# These three exist only before packing.
# True on the last token of each answer. A long chat is cut after one of these.
ANSWER_ENDS = Column("answer_ends", "token", bool)
# Where a row function has made several records of one row: which of them an example comes from.
RECORD_NUMBERS = Column("record_numbers", "example", np.int64)
# True for a rollout's first example. One of several segments counts once among its group's rewards.
OPENS_ROLLOUT = Column("opens_rollout", "example", bool)

# Objectives do not see these among their columns, and `pack` writes them in other forms or not at all.
INTERNAL_COLUMNS = frozenset(
    {LABELS, IMAGE_KEYS, ORIGINS, SOURCE_IDS, GROUP_KEYS, SHARED_TOKENS, PACK_KEYS, ANSWER_ENDS, RECORD_NUMBERS}
    | {STORED_REFERENCE, *MISMATCHED_COLUMNS, PLACES, OPENS_ROLLOUT}
)

# In a packed dataset, true for each segment that belongs to the same example as the one before it.
CONTINUES = "continues"

# The names that data.keep_columns may not use: those of the columns above, and of a packed dataset's own.
RESERVED_COLUMN_NAMES = frozenset(
    {column.name for column in (*INTERNAL_COLUMNS, LOSS_WEIGHTS, REJECTED)}
    | {"input_ids", "seq_lengths", "position_ids", "sources", "files", "rows", "images", CONTINUES}
)
