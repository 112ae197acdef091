"""A prompt and its completion: two strings, which are joined with no template, or lists of messages."""

from packing.formats.chat.conversation import Chat, add_turns
from packing.formats.chat.placeholders import REFERENCES
from packing.formats.chat.rendered import Rendered
from packing.formats.modifiers import IMAGES, is_filled
from packing.formats.rows.messages import ChatFormat
from packing.sources.records import BadRow, Record

_PARTS_FOR_A_TEMPLATE = ("system", "tools", "functions", "history")


class PromptCompletion(ChatFormat):
    """Only the completion is trained on, even if the prompt holds earlier answers."""

    name = "prompt_completion"
    required = ("prompt", "completion")

    def turns(self, row: Record) -> Chat:
        chat = Chat()
        _add_text_or_turns(chat, row, part="prompt", role="user")
        chat.context = len(chat.messages)
        _add_text_or_turns(chat, row, part="completion", role="assistant")
        return chat

    def without_template(self, row: Record) -> Rendered | None:
        """Join the prompt and the completion as they are, unless one of them is a list of messages."""
        if isinstance(row["prompt"], list) or isinstance(row["completion"], list):
            return None
        for part in self.required:
            if type(row[part]) not in (str, int, float):
                raise BadRow(f"'{part}' is not text", type(row[part]).__name__)

        unusable_parts = list(_PARTS_FOR_A_TEMPLATE)
        if REFERENCES in row:  # otherwise images are not being read, and the row's modifiers refuse them
            unusable_parts += IMAGES
        for part in unusable_parts:
            if is_filled(row.get(part)):
                raise BadRow(
                    f"'{part}' has no place in a prompt and a completion that are joined with no template",
                    "for a chat, set the source's `as_chat`; or list it in `ignore_columns`",
                )

        prompt = str(row["prompt"])
        text = prompt + str(row["completion"])
        return Rendered(text, [(len(prompt), len(text))], plain=True)


def _add_text_or_turns(chat: Chat, row: Record, part: str, role: str) -> None:
    """Add a row's list of messages, or its string as one message of this role."""
    turns = row[part]
    if isinstance(turns, str):
        turns = [{"role": role, "content": turns}]
    add_turns(chat, turns, part)
