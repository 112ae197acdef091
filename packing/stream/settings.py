"""The parts of `data` that reading and packing need. Neither sees the rest of the config."""

from dataclasses import dataclass
from typing import Self

from packing.config.schema import DataConfig, Overlong, Packer
from packing.formats.settings import ChatSettings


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

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        chat = ChatSettings(
            chat_template=data.chat_template,
            chat_template_kwargs=data.chat_template_kwargs,
            date=data.date,
            targets=data.targets,
            reasoning=data.reasoning,
        )
        return cls(seq_len=data.seq_len, packer=data.packer, overlong=data.overlong, bad_rows=data.bad_rows, chat=chat)
