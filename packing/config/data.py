"""The `data` section, and its sources."""

import datetime
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, field_validator

from packing.config.values import (
    AbsolutePath,
    Amount,
    BelowOne,
    Count,
    PoolSize,
    Positive,
    Section,
    Text,
    Whole,
    value_or_schedule,
    value_or_word,
)
from packing.core.columns import RESERVED_COLUMN_NAMES
from packing.core.stages import stages_of, value_at
from packing.core.user_code import load_row_function

Packer = Literal["fair", "best_fit", "in_order", "wrap", "none"]
Overlong = Literal["auto", "split", "truncate", "drop", "error"]

USUAL_SEQ_LEN = 2048  # what `seq_len: auto` is, unless the data needs more or the model takes less

_SLICED_SPLIT = re.compile(r"(?P<name>[^\[\]]*)\[\s*(?P<start>(?:-?\d+%?)?)\s*:\s*(?P<stop>(?:-?\d+%?)?)\s*\]")


def _row_function(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if callable(value):
        return load_row_function(value)  # with its code, so that the config can be sent to any process
    raise ValueError("should be module:function")


def _free_column(name: str) -> str:
    if name in RESERVED_COLUMN_NAMES:
        raise ValueError("is the name of one of a pack's own columns")
    return name


def _split_with_slice(split: str) -> str:
    if set(split) & set("[]") and not _SLICED_SPLIT.fullmatch(split):
        raise ValueError("should be a name, with at most one slice, such as train[:1000] or train[10%:20%]")
    return split


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("should be an encoding that Python knows, such as cp1251") from None
    return name


class SourceConfig(Section):
    path: Text
    name: Text | None = None
    weight: Annotated[Any, value_or_schedule(Amount | None, Amount)] = None
    max_epochs: Positive | None = None
    max_rows: Count | None = None
    format: Text = "auto"  # or a name in packing.formats.FORMATS
    columns: dict[str, str] = {}
    ignore_columns: tuple[Text, ...] = ()
    transform: Annotated[Any, PlainValidator(_row_function)] = None
    as_chat: Literal["auto"] | bool = "auto"
    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this source. `""` gives its rows none."""
    group_by: Text = "auto"  # or none, or a column
    image_root: AbsolutePath | None = None
    split: Annotated[Text, AfterValidator(_split_with_slice)] | None = None
    subset: Text | None = None
    revision: Text | None = None
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    text_unit: Literal["auto", "line", "paragraph", "file"] = "auto"
    quoted: bool | None = None
    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64"] | None = None
    eos_token_id: Whole | None = None

    @property
    def group_column(self) -> str | None:
        """The column that `group_by` names, if it names one."""
        return None if self.group_by in ("auto", "none") else self.group_by

    @property
    def split_name(self) -> str | None:
        """The split without its slice."""
        if sliced := _SLICED_SPLIT.fullmatch(self.split or ""):
            return sliced["name"] or None
        return self.split

    @property
    def slice(self) -> tuple[str, str] | None:
        """The two ends of the split's slice. Each is empty, a row number or a percentage."""
        sliced = _SLICED_SPLIT.fullmatch(self.split or "")
        return (sliced["start"], sliced["stop"]) if sliced else None


class DataConfig(Section):
    sources: list[SourceConfig] = Field(min_length=1)
    eval: list[SourceConfig] = []
    holdout: BelowOne = 0.0
    seq_len: Annotated[Any, value_or_word(Annotated[Count, Field(ge=2)], "a number from 2", "auto")] = "auto"
    packing: Literal["auto", Packer] = "auto"
    overlong: Overlong = "auto"
    whole_groups: bool = False
    bad_rows: Literal["error", "skip"] = "error"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    system_prompt: str | None = None
    """The system message of every chat that has none of its own. With it, a prompt and a completion that are strings
    become a chat. The export's chat template has it as its default too, so the model is served as it was trained."""
    processor_kwargs: dict[str, Any] = {}
    date: datetime.date = datetime.date(2024, 7, 26)
    targets: Literal["assistant", "last_turn", "all"] = "assistant"
    reasoning: Literal["auto", "each_turn", "last_turn", "drop"] = "auto"
    keep_columns: tuple[Annotated[Text, AfterValidator(_free_column)], ...] = ()
    cache_dir: AbsolutePath | None = None
    block_bytes: Annotated[Count, Field(le=1 << 30)] = 4 << 20
    shuffle: bool = True
    shuffle_groups: Annotated[Count, Field(le=1024)] = 64
    seed: Whole = 0
    actors: PoolSize = "auto"

    @field_validator("sources", "eval", mode="before")
    @classmethod
    def _paths_are_sources(cls, given: Any) -> Any:
        if given is None:
            return []
        entries = given if isinstance(given, list | tuple) else [given]
        return [entry if isinstance(entry, dict | SourceConfig) else {"path": entry} for entry in entries]

    @field_validator("sources")
    @classmethod
    def _all_weights_or_none(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        unweighted = [source.path for source in sources if source.weight is None]
        if len(unweighted) == len(sources):
            return sources
        if unweighted:
            raise ValueError(f"give every source a weight, or none: {unweighted[0]} has no weight")
        for start in sorted({start for source in sources for start, _ in stages_of(source.weight)}):
            if not any(value_at(source.weight, start) for source in sources):
                raise ValueError(f"every source has the weight 0 from {start:,} tokens on")
        return sources

    def system_prompt_of(self, source: SourceConfig) -> str:
        """Return the system prompt for those of a source's chats that have none, or "" if they get none."""
        if source.system_prompt is not None:
            return source.system_prompt
        return self.system_prompt or ""

    @property
    def packer(self) -> Packer:
        """`packing`, with `auto` resolved."""
        return "fair" if self.packing == "auto" else self.packing

    @property
    def weighted(self) -> bool:
        """Whether there are several sources, which are mixed by weight."""
        return len(self.sources) > 1 and self.sources[0].weight is not None
