"""A conversation with a model: its history, and each answer as a stream of text."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from packing.chat.model import ChatModel
from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.engine.generation.generate import SDPA_KERNELS
from packing.formats.chat.template import Message, make_message
from packing.model.devices import autocast
from packing.model.structure import stop_tokens_of

Write = Callable[[str], None]


class Conversation:
    """Without a chat template, or with `raw`, the model continues each text by itself, and there is no history."""

    def __init__(
        self, chat_model: ChatModel, *, system: str | None, raw: bool, max_tokens: int, temperature: float | None
    ) -> None:
        """With a `temperature` of None, the model's generation config says how to sample."""
        self.chat_model = chat_model
        self.template = None if raw else chat_model.template
        self.max_tokens = max_tokens
        self.history: list[Message] = []  # pairs of a question and its answer
        system = chat_model.system_prompt if system is None else system
        if system and not self.template:
            raise PackingError("A system prompt needs a chat template. Name one, as in data.chat_template=chatml.")
        self._opening = [make_message("system", system)] if system else []
        self._sampling: dict[str, Any] = {}
        if temperature is not None:
            self._sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}

    def answer(self, text: str, write: Write) -> bool:
        """Call `write` with each piece of the answer, and return whether it has ended by itself.

        An answer that Ctrl-C cuts short stays in the history, as far as it got.
        """
        chat_model = self.chat_model
        model = chat_model.model
        prompt = self._prompt_ids(text)
        ids = torch.tensor([prompt], device=chat_model.device)
        stop_tokens = stop_tokens_of(model)
        # A continuation keeps the space that it may begin with, and an answer in a chat does not.
        streamer = _Streamer(chat_model.encoder.reference, () if self.template else prompt, stop_tokens, write)
        try:
            with autocast(chat_model.device, chat_model.dtype), sdpa_kernel(SDPA_KERNELS):
                model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(self.max_tokens, self._room_after(prompt)),
                    max_length=None,
                    num_beams=1,  # beams cannot be streamed
                    num_return_sequences=1,
                    use_cache=True,  # some trainers save a model with it off
                    streamer=streamer,
                    **self._sampling,
                )
        finally:
            if self.template:
                # Some templates refuse a message that holds their own tokens.
                answer = chat_model.encoder.reference.decode(streamer.ids, skip_special_tokens=True)
                self.history += [make_message("user", text), make_message("assistant", answer)]
        return streamer.has_stopped

    def _prompt_ids(self, text: str) -> list[int]:
        """Tokenize the history and the text. The oldest exchanges are forgotten as far as the answer needs room."""
        limit = self.chat_model.position_limit
        wanted_room = min(self.max_tokens, limit // 2) if limit else 0
        messages_before = len(self.history)
        history = self.history
        ids = self._tokenize(history, text)
        while history and self._room_after(ids) < wanted_room:
            history = history[2:]
            ids = self._tokenize(history, text)
        if self._room_after(ids) < 1:
            raise PackingError(f"The message takes {len(ids):,} tokens, and the model has {limit:,} positions.")
        if not ids:
            raise PackingError("The text is empty, so there is nothing to continue.")
        if len(history) < messages_before:
            forgotten = messages_before - len(history)
            notice(f"The oldest {forgotten} messages are forgotten, since the model has {limit:,} positions.")
            self.history = history
        return ids

    def _tokenize(self, history: list[Message], text: str) -> list[int]:
        if not self.template:
            return self.chat_model.encoder.prompt_ids(text)
        try:
            rendered = self.template.render([*self._opening, *history, make_message("user", text)], prompt=True)
        except Exception as error:  # a template is code, and may raise anything
            raise PackingError(f"The chat template raised an error: {brief(error)}") from None
        return self.chat_model.encoder.prompt_ids(rendered, is_rendered=True)

    def _room_after(self, prompt: Sequence[int]) -> int:
        limit = self.chat_model.position_limit
        return limit - len(prompt) if limit else self.max_tokens


class _Streamer:
    """What transformers' `generate` calls with the prompt, and then with each new token."""

    def __init__(self, tokenizer: Any, context: Sequence[int], stop_tokens: Sequence[int], write: Write) -> None:
        """The new tokens are decoded as they would be after those of `context`."""
        self.ids: list[int] = []  # without the stop token
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._decoder = DecodeStream(ids=list(context), skip_special_tokens=False)
        self._stop_tokens = stop_tokens
        self._write = write
        self._has_seen_prompt = False

    def put(self, tokens: Tensor) -> None:
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        token = int(tokens)
        if token in self._stop_tokens:
            self.has_stopped = True
            return
        self.ids.append(token)
        if piece := self._decoder.step(self._tokenizer, token):  # None until a character is complete
            self._write(piece)

    def end(self) -> None:
        pass
