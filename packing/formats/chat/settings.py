"""The part of the config that decides how a chat becomes tokens."""

import datetime
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ChatSettings:
    """Each field but the last is the `data` key of the same name."""

    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    date: datetime.date
    targets: str
    reasoning: str
    strict: bool = True  # the stream's `Conventions.strict_rows`
