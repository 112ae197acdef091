"""Reading messages from the terminal or a pipe, and writing the answers to standard output."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from packing.chat.conversation import Conversation
from packing.chat.model import load_chat_model
from packing.core.console import log_error, notice, printable
from packing.core.errors import PackingError
from packing.model.failures import is_out_of_gpu_memory

_CLEAR = "/clear"
_EXIT = "/exit"
_MARKER = "> "


def chat(
    name: str,
    overrides: Sequence[str] = (),
    *,
    prompt: str | None,
    system: str | None,
    raw: bool,
    max_tokens: int,
    temperature: float | None,
    seed: int | None,
) -> None:
    """Answer `prompt`, or else each line of standard input. The arguments are those of `packing chat`."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise PackingError(f"--temperature should be a finite number from 0, not {temperature}.")
    if prompt is not None and not prompt.strip():
        raise PackingError("--prompt is empty.")
    if raw and system:
        raise PackingError("--raw uses no chat template, so it has no place for --system.")
    try:
        chat_model = load_chat_model(name, overrides)
        conversation = Conversation(chat_model, system=system, raw=raw, max_tokens=max_tokens, temperature=temperature)
        if not chat_model.template and not raw:
            notice("This model has no chat template, so it continues each text that you give it.")
        if seed is not None:
            torch.manual_seed(seed)
        else:
            torch.seed()  # loading has seeded the generators, so every chat would get the same answers
        _converse(conversation, prompt)
    except Exception as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise PackingError("Out of memory on the one GPU that chat uses. train.use_gpu=false uses the CPU.") from None


def _converse(conversation: Conversation, prompt: str | None) -> None:
    if prompt is not None:
        _print_answer(conversation, sys.stdin.read() if prompt == "-" else prompt)
        return
    is_typed = sys.stdin.isatty()
    if is_typed:
        notice(f"Ctrl-C stops an answer, {_CLEAR} forgets the conversation, and Ctrl-D or {_EXIT} ends it.")
    for line in _typed_lines() if is_typed else sys.stdin:
        if line.strip() == _EXIT:
            return
        if line.strip() == _CLEAR:
            conversation.history.clear()
        elif line.strip():
            try:
                _print_answer(conversation, line.rstrip("\r\n"))
            except KeyboardInterrupt:
                if not is_typed:
                    raise
            except PackingError as error:
                if not is_typed:
                    raise
                log_error(str(error))


def _typed_lines() -> Iterator[str]:
    """Yield what the user types, until Ctrl-D or Ctrl-C."""
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it lets `input` edit a line and recall earlier ones)

    try:
        while True:
            if sys.stdout.isatty():
                yield input(_MARKER)
            else:  # standard output gets only the answers
                print(_MARKER, end="", file=sys.stderr, flush=True)
                yield input()
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)


def _print_answer(conversation: Conversation, text: str) -> None:
    def write(piece: str) -> None:
        print(printable(piece), end="", flush=True)

    # Bytes that are not UTF-8 arrive as lone surrogates, which no tokenizer takes.
    text = text.encode(errors="replace").decode()
    try:
        has_ended = conversation.answer(text, write)
    finally:
        print(flush=True)
    if not has_ended:
        notice("The answer was cut short, by --max-tokens or by the model's last position.")
