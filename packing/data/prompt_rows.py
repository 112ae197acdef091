"""Rows that have a prompt: chats, and prompt and completion strings."""

from functools import cached_property

import numpy as np

from packing.config import DataConfig
from packing.data.chat.messages import Chat, chat_of
from packing.data.chat.template import Template
from packing.data.chat.turns import Rendered, TurnFinder
from packing.data.documents import IGNORE, Documents, Problem
from packing.data.encoder import Encoder
from packing.data.ragged import offsets_of, ranges
from packing.data.records import BadRow, Record
from packing.data.spans import SpanEncoder
from packing.errors import PackingError

Templates = dict[str, Template]  # "default", and "tool_use" where a tokenizer has a second one


def is_joined(form: str, row: Record) -> bool:
    """Whether the row is two strings to be joined, with no template."""
    return form == "prompt_completion" and list not in (type(row["prompt"]), type(row["completion"]))


class PromptRows:
    def __init__(self, config: DataConfig, encoder: Encoder, templates: Templates) -> None:
        self.targets, self.encoder, self.templates = config.targets, encoder, templates
        self.encode = SpanEncoder(encoder)

    @cached_property
    def finders(self) -> dict[str, TurnFinder]:
        if not self.templates:
            raise PackingError(
                "The rows are chats, but the tokenizer has no chat template. Set data.chat_template to a jinja file, "
                "or to the hub id or folder of a model that has one, and list its special tokens in model.add_tokens."
            )
        return {name: TurnFinder(each, list(self.encoder.tokenizer.added)) for name, each in self.templates.items()}

    def finder(self, chat: Chat) -> TurnFinder:
        return self.finders["tool_use" if chat.tools and "tool_use" in self.finders else "default"]

    def render(self, form: str, row: Record) -> Rendered:
        if is_joined(form, row):
            for part in ("prompt", "completion"):
                if type(row[part]) not in (str, int, float):
                    raise BadRow(f"'{part}' is not text", type(row[part]).__name__)
            text = f"{row['prompt']}{row['completion']}"
            return Rendered(text, [(len(str(row["prompt"])), len(text))])
        chat = chat_of(form, row)
        if self.targets == "last_turn":
            last = max((i for i, each in enumerate(chat.messages) if each["role"] == "assistant"), default=-1)
            chat.trained = [trained and i == last for i, trained in enumerate(chat.trained)]
        return self.finder(chat)(chat)

    def documents(self, form: str, rows: list[Record | Problem]) -> Documents:
        rendered, problems, joined = [], {}, np.zeros(len(rows), bool)
        for index, row in enumerate(rows):
            try:
                if isinstance(row, Problem):
                    raise BadRow(row.reason, row.detail)
                rendered.append(self.render(form, row))
                joined[index] = is_joined(form, row)
            except BadRow as bad:
                rendered.append(Rendered("", []))
                problems[index] = bad.problem
        spans = [[*each.turns, each.closing] if each.closing else each.turns for each in rendered]
        ids, lengths, found = self.encode([each.text for each in rendered], spans)
        row, first, stop = found.T
        if joined.any():  # a template writes its own special tokens; joined strings get the tokenizer's, and an EOS
            ids, lengths = self.encoder.frame(ids, lengths, joined)
            first = first + joined[row] * len(self.encoder.tokenizer.prefix)
            stop = np.where(joined[row], lengths[row], stop)
        starts = offsets_of(lengths)[row]
        marks = np.zeros(len(ids), bool)
        marks[(starts + stop - 1)[stop > first]] = True
        if self.targets == "all":
            return Documents(ids, lengths, None, marks, problems)
        labels = np.full(len(ids), IGNORE, np.int32)
        trained = ranges(starts + first, np.maximum(stop - first, 0))
        labels[trained] = ids[trained]
        return Documents(ids, lengths, labels, marks, problems)
