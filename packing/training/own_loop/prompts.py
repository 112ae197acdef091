"""The prompts of a call of `Engine.generate`: reading and tokenizing them, and making rollouts of their answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from packing.core import seeded
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE
from packing.engine.generation.sampling import Answer, Prompt, Sampling
from packing.formats.chat.conversation import Chat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.serialized import parse_if_chat
from packing.formats.modifiers import MEDIA, is_filled
from packing.formats.rows.messages import DEFAULT_SYSTEM
from packing.formats.rows.prompt_completion import PromptCompletion, add_text_or_turns
from packing.sources.in_memory import as_plain, list_rows
from packing.sources.records import BadRow, Record
from packing.stream.answers import tokens_of_templates

_PROMPT_COLUMNS = ("input_ids", "prompt", "messages", "conversations")  # the first that a row has is its prompt
_CHAT_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")
_GROUP_IDS = 2**53  # a float holds any of so many exactly, so they survive JSON and pandas
_KINDS = "a string, a list of messages, a list of token ids, or a dict with `prompt`, `messages` or `input_ids`"


def checked_sampling(n: Any, max_tokens: Any, temperature: Any, seed: Any) -> Sampling:
    """Make the settings from the arguments of `Engine.generate`, or raise an error that names a wrong one."""
    for name, count in (("n", n), ("max_tokens", max_tokens)):
        if not _is_whole(count) or count < 1:
            raise PackingError(f"`{name}` should be a whole number from 1, not {count!r}.")
    if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise PackingError(f"`temperature` should be a finite number from 0, not {temperature!r}.")
    if not _is_whole(seed):
        raise PackingError(f"`seed` should be a whole number or None, not {seed!r}.")
    return Sampling(max_tokens=int(max_tokens), answers=int(n), temperature=float(temperature), seed=int(seed))


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def list_prompts(prompts: Any) -> list[Any]:
    """Return the caller's prompts one by one. A table's are dicts."""
    prompts = list_rows(prompts, "prompts")
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise PackingError(f"`prompts` should be a list, not {type(prompts).__name__}. For one, give [prompt].")
    return list(prompts)


@dataclass(frozen=True)
class PromptReader:
    encoder: RowEncoder
    system_prompt: str | None  # data.system_prompt
    longest_row: int
    position_limit: int | None  # the model's

    def read(self, prompts: Sequence[Any], max_tokens: int, as_chat: Any) -> list[Prompt]:
        """Tokenize the prompts, or raise an error that names a bad one."""
        if as_chat != "auto" and not isinstance(as_chat, bool):
            raise PackingError(f"`as_chat` should be True, False or 'auto', not {as_chat!r}.")
        tokenized = []
        for number, prompt in enumerate(prompts):
            try:
                ids = self._tokenize(_as_row(prompt), as_chat)
            except BadRow as bad:
                raise PackingError(f"prompts[{number}]: {bad.problem}.") from None
            if len(ids) + max_tokens > self.longest_row:
                is_models = self.longest_row == self.position_limit
                remedy = "The model has no more positions." if is_models else "Raise data.seq_len, or lower max_tokens."
                raise PackingError(
                    f"prompts[{number}] has {len(ids):,} tokens. With max_tokens={max_tokens:,}, that is over the "
                    f"{self.longest_row:,} that a row may have. {remedy}"
                )
            tokenized.append(Prompt(ids))
        return tokenized

    def _tokenize(self, row: Record, as_chat: bool | str) -> list[int]:
        if "input_ids" in row:
            return self._checked_ids(row["input_ids"], row.get("attention_mask"))
        column = next(column for column in _PROMPT_COLUMNS if column in row)
        cell = parse_if_chat(row[column], column)
        if isinstance(cell, str):
            if not cell:
                raise BadRow("it is empty")
            if column == "prompt" and not self._is_message(cell, as_chat):
                for part in _CHAT_COLUMNS:
                    if row.get(part):
                        raise BadRow(f"'{part}' has no place in a text that is continued with no chat template")
                return self.encoder.text.prompt_ids(cell)
        chat = add_text_or_turns(Chat(), cell, part=column, role="user")
        chat = PromptCompletion().complete_chat(chat, row | {DEFAULT_SYSTEM: self.system_prompt})
        return self.encoder.text.prompt_ids(self._render(chat), is_rendered=True)

    def _is_message(self, text: str, as_chat: bool | str) -> bool:
        """Tell whether a string is the user's message, and not a text to continue."""
        if isinstance(as_chat, bool):
            return as_chat
        is_rendered = any(token in text for token in tokens_of_templates(self.encoder.text.tokenizer.added))
        return bool(self.encoder.templates) and not is_rendered

    def _render(self, chat: Chat) -> str:
        if chat.messages[-1]["role"] == "assistant":
            raise BadRow("it ends with the assistant's message", "leave out the answer that is to be generated")
        if chat.omitted:
            raise BadRow(f"{chat.omitted[0]} would be left out")
        finder = self.encoder.finder_for(chat)
        return finder.render(finder.adapt_messages(chat), chat, prompt=True)

    def _checked_ids(self, ids: Any, mask: Any) -> list[int]:
        """Return the ids without their padding."""
        if not isinstance(ids, list) or not all(map(_is_whole, ids)):
            raise BadRow("its token ids are not a list of whole numbers")
        if mask is not None:
            if not isinstance(mask, list) or len(mask) != len(ids):
                raise BadRow("'attention_mask' has another length than 'input_ids'")
            ids = [token for token, is_real in zip(ids, mask, strict=True) if is_real]
        if not ids:
            raise BadRow("it is empty")
        vocab_size = self.encoder.text.tokenizer.vocab_size
        for token in ids:
            if not 0 <= token < vocab_size:
                raise BadRow(f"it has an id outside the vocabulary of {vocab_size}", str(token))
        return ids


def _as_row(prompt: Any) -> Record:
    """Give any kind of prompt as a row in Python's own types, with only those columns that bear on its tokens."""
    if not isinstance(prompt, Mapping):
        cell = as_plain(prompt)
        if not isinstance(cell, str | list):
            raise BadRow(f"it should be {_KINDS}", f"it is {type(prompt).__name__}")
        is_tokenized = isinstance(cell, list) and (not cell or isinstance(cell[0], int | float))
        return {"input_ids" if is_tokenized else "prompt": cell}

    wanted = (*_PROMPT_COLUMNS, *_CHAT_COLUMNS, *MEDIA, "attention_mask")
    row = {column: as_plain(prompt[column]) for column in wanted if prompt.get(column) is not None}
    for column in MEDIA:
        if is_filled(row.get(column)):
            raise BadRow(f"it has '{column}', and a rollout holds only tokens")
    if "role" in prompt and row.keys().isdisjoint(_PROMPT_COLUMNS):
        raise BadRow("it is a message", "for one chat, give [messages]")
    if row.keys().isdisjoint(_PROMPT_COLUMNS):
        raise BadRow(f"it should be {_KINDS}", f"it has {', '.join(map(str, prompt))}")
    return row


def group_id(prompt: Prompt, *, place: int, seed: int, step: int) -> int:
    """Return the id of one prompt's answers in one call.

    It is a hash and not a count, so that rollouts of other calls, engines or restarts can be joined with these.
    """
    return seeded.number("group", step, seed, place, *prompt.ids) % _GROUP_IDS


def make_rollout(group: int, prompt: Prompt, answer: Answer, tokenizer: Any) -> dict[str, Any]:
    """Make a token row. Its `text` has no stop token, but any other special token, which a reward may look for."""
    return {
        "input_ids": [*prompt.ids, *answer.ids],
        "labels": [IGNORE] * len(prompt.ids) + answer.ids,
        "group": group,
        "text": tokenizer.decode(answer.ids[:-1] if answer.finished else answer.ids, skip_special_tokens=False),
        "finished": answer.finished,
    }
