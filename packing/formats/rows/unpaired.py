"""Rows for KTO: a prompt and one answer, with a label that says whether the answer is a good one."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from packing.core.columns import REJECTED
from packing.core.documents import Documents
from packing.formats.base import FileFormat, RowBatch
from packing.formats.chat.conversation import Chat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.turn_segments import tokenize_segments
from packing.formats.modifiers import VERDICTS, number_of
from packing.formats.rows.answer_list import LABEL, AnswerList
from packing.formats.rows.messages import ChatFormat, refuse_omissions
from packing.formats.rows.preference import PreferencePairs, RejectedResponse
from packing.sources.records import BadRow, Record

UNPAIRED = "unpaired"  # the name of all formats in this file

_LABEL_WORDS = {"yes": 1, "no": 0, "good": 1, "bad": 0, "desirable": 1, "undesirable": 0}


class Labelled(ChatFormat):
    """The rows of another format, each with a label. The label judges one answer, which alone has targets."""

    name = UNPAIRED
    description = "answers that are labelled as good or bad"
    aliases = {"label": ("kto_tag",)}  # noqa: RUF012
    output_columns = (LABEL,)
    only_for_objective = True

    def __init__(self, unlabelled: ChatFormat) -> None:
        self.unlabelled = unlabelled
        self.required = (*unlabelled.required, "label")
        self.optional = unlabelled.optional
        self.modifiers = tuple(part for part in unlabelled.modifiers if part not in VERDICTS)
        self.answers = unlabelled.answers
        self.fallback = unlabelled.fallback

    def read_cells(self, row: Record, file_format: FileFormat) -> Record:
        cell = row.get("label")
        if cell is not None:
            value = _LABEL_WORDS.get(str(cell).strip().lower(), number_of(cell))
            if value not in (0, 1):
                raise BadRow(f"'{file_format.columns['label']}' is neither true nor false", f"{cell!r:.40}")
            row["label"] = bool(value)
        return self.unlabelled.read_cells(row, file_format)

    def turns(self, row: Record) -> Chat:
        return self.unlabelled.turns(row)

    def chats(self, row: Record) -> list[Chat | Rendered]:
        """Give the one chat. Unless the row names its prompt, that is all up to the user's last turn."""
        (chat,) = self.unlabelled.chats(row)
        if isinstance(chat, Rendered) or "prompt" in self.required:
            return [chat]
        roles = [message["role"] for message in chat.messages]
        last_answer = max((number for number, role in enumerate(roles) if role == "assistant"), default=0)
        questions = [number for number, role in enumerate(roles[:last_answer]) if role == "user"]
        return [replace(chat, context=questions[-1] + 1 if questions else last_answer)]

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        def render(row: Record) -> list[Rendered]:
            (chat,) = self.chats(row)
            return refuse_omissions(encoder, [chat if isinstance(chat, Rendered) else encoder.render(chat)])

        labels = np.array([label is True for label in rows.map(lambda row: row["label"])], bool)
        return tokenize_segments(encoder, rows.map(render), rows.images).with_columns({LABEL: labels})

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        return None if part == "label" else self.unlabelled.expected_type(part, arrow_type)


class LabelledList(AnswerList):
    """A list of answers with a list of labels."""

    name = UNPAIRED
    only_for_objective = True


class UnpairedPairs(PreferencePairs):
    """A preference pair as two examples: the chosen answer as a good one, and the rejected one as a bad one."""

    name = UNPAIRED
    output_columns = (LABEL,)
    fallback = True
    cuts_pairs = False

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        pairs = super().documents(rows, encoder).without_columns(REJECTED)
        is_chosen = np.diff(pairs.examples, prepend=-1) > 0
        return pairs.with_examples(np.ones_like(is_chosen)).with_columns({LABEL: is_chosen})


class UnpairedRejectedResponse(UnpairedPairs, RejectedResponse):
    pass
