"""A prompt and its completion: two strings, which are joined with no template, or lists of messages."""

from packing.formats.chat import Rendered
from packing.formats.conversation import Chat, add_turns
from packing.formats.messages import ChatFormat
from packing.formats.modifiers import IMAGES, is_filled
from packing.formats.placeholders import REFERENCES
from packing.sources.base import BadRow, Record


class PromptCompletion(ChatFormat):
    name, required = "prompt_completion", ("prompt", "completion")

    def turns(self, row: Record) -> Chat:
        chat = Chat()
        for part, role in (("prompt", "user"), ("completion", "assistant")):
            chat.context = len(chat.messages)
            add_turns(chat, [{"role": role, "content": row[part]}] if isinstance(row[part], str) else row[part], part)
        return chat

    def without_template(self, row: Record) -> Rendered | None:
        if list in (type(row["prompt"]), type(row["completion"])):
            return None
        for part in self.required:
            if type(row[part]) not in (str, int, float):
                raise BadRow(f"'{part}' is not text", type(row[part]).__name__)
        for part in ("system", "tools", "functions", "history", *IMAGES * (REFERENCES in row)):
            if is_filled(row.get(part)):
                raise BadRow(
                    f"'{part}' has no place in a prompt and a completion that are joined with no template",
                    "for a chat, set the source's `as_chat`; or list it in `ignore_columns`",
                )
        text = f"{row['prompt']}{row['completion']}"
        return Rendered(text, [(len(str(row["prompt"])), len(text))], plain=True)
