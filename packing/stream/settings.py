"""The parts of `data` that reading and packing need. Neither sees the rest of the config."""

from dataclasses import dataclass, field
from typing import Literal, Self

from packing.config.data import DataConfig, Overlong, Packer
from packing.formats.chat.settings import ChatSettings

# What identifies a row in the hold-out: what it says (see read/content.py), the bytes of the columns or of the line
# that are read, or its file's name and its place there.
HoldoutBy = Literal["words", "content", "place"]


@dataclass(frozen=True)
class Grouping:
    """How a source's related rows are found. It decides their order, so a run stores it, under these field names."""

    column: str | None  # the one that names the groups. None: rows with the same prompt are a group.
    last_turn: bool  # a chat's prompt reaches to its last answer, as under `data.targets: last_turn`
    scattered: bool = False  # other rows lie between those of a group
    run_places: int = 1  # row groups keep their neighbours through the shuffle, in runs of about so many places
    whole: bool = False  # no group is ever cut: see read/whole_groups.py


@dataclass(frozen=True)
class Conventions:
    """Choices that no config key makes. A stream keeps those that it began with, when it resumes and in its branches.

    The defaults are those of a new stream.
    """

    auto_packer: Packer = "fair"  # what `data.packing: auto` stands for
    auto_seq_len: int | None = None  # what `data.seq_len: auto` stands for. None until the stream has been sampled.
    auto_splits_chats: bool = True  # `data.reasoning: auto` may split a chat into segments to keep its reasoning
    holdout_by: HoldoutBy = "words"
    # Compressed shards of lines are read in place, and of many alike shards only a few are opened. If false, every
    # shard is opened and compressed ones are converted first, which gives their rows other places.
    streams_shards: bool = True
    # A folder's card and layout decide its splits, and the files of data.eval are not trained on. If false, a file's
    # split is the last such word in its path, and a folder that names only one split is read whole.
    strict_splits: bool = True
    assumed_encoding: str | None = None  # of a table or plain text that is not UTF-8. None: such a file is refused.
    markdown_unit: Literal["line", "file"] = "file"  # what `text_unit: auto` stands for in a .md file
    # A row is refused, and not only counted, if its tokens would leave out one of its cells. `auto` keeps reasoning
    # under any template, and may read strings as chats. A pair's sides are scored after the same tokens, and differ.
    strict_rows: bool = True
    auto_groups: bool = True  # `group_by: auto` looks for rows with the same prompt. If false, it stands for `none`.
    # What has been decided for each source that might have groups, by a digest of the source. See read/grouping.py.
    groupings: dict[str, Grouping | None] = field(default_factory=dict)

    def resolve_packing(self, data: DataConfig) -> DataConfig:
        """Return `data` with a packer's name in place of `packing: auto`."""
        if data.packing != "auto":
            return data
        return data.model_copy(update={"packing": self.auto_packer})


NEW_STREAM = Conventions()


@dataclass(frozen=True)
class ReadSettings:
    """What decides the order of the rows, and where blocks end. Most fields are the `data` key of the same name."""

    seed: int
    shuffle: bool
    shuffle_groups: int
    block_bytes: int
    holdout: float
    cache_dir: str | None
    weighted: bool  # there are several sources, and they are mixed by weight
    # For `score`, which does not shuffle: a block is a run of consecutive rows, and its segments keep their `PLACES`.
    for_scoring: bool = False
    mismatched_sources: tuple[int, ...] = ()  # for `score`: those whose rows also get another row's answer, for KTO

    @property
    def shuffle_seed(self) -> int | None:
        """The seed of the rows' order, or None if they are read in file order."""
        return self.seed if self.shuffle else None

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        return cls(
            seed=data.seed,
            shuffle=data.shuffle,
            shuffle_groups=data.shuffle_groups,
            block_bytes=data.block_bytes,
            holdout=data.holdout,
            cache_dir=data.cache_dir,
            weighted=data.weighted,
        )


@dataclass(frozen=True)
class PackSettings:
    """What decides the packs that a block of rows becomes. Most fields are the `data` key of the same name."""

    seq_len: int
    packer: Packer  # data.packing, which is never `auto` here
    overlong: Overlong
    bad_rows: str
    chat: ChatSettings
    whole_groups: bool = False
    position_limit: int | None = None  # the model's. It changes no pack, only the advice on long rows.

    def advice_to_fit(self, tokens: int) -> str:
        """Say how a pack could come to hold so many tokens."""
        if self.position_limit and tokens > self.position_limit:
            return f"Use a model with more than this one's {self.position_limit:,} positions"
        return "Raise data.seq_len"

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        """`data` has no `auto` for its length or its packer."""
        chat = chat_settings(data)
        return cls(
            seq_len=data.seq_len,
            packer=data.packer,
            overlong=data.overlong,
            bad_rows=data.bad_rows,
            chat=chat,
            whole_groups=data.whole_groups,
        )


def chat_settings(data: DataConfig) -> ChatSettings:
    return ChatSettings(
        chat_template=data.chat_template,
        chat_template_kwargs=data.chat_template_kwargs,
        date=data.date,
        targets=data.targets,
        reasoning=data.reasoning,
    )
