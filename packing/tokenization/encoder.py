"""Text to token ids, with no need of transformers or torch.

fastokens does the work where it gives the right ids, and the slower `tokenizers` library does the rest. The ids of
several texts are always one flat int32 array `ids` [tokens], with an int64 array `lengths` [texts].
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.core.ragged import offsets_of
from packing.tokenization.tokenizer import Tokenizer, base_vocabulary

Span = tuple[int, int]  # from the first character or token to past the last

# `tokenizers` needs over 100 bytes of memory for each character, so it gets a long text in pieces.
_PIECE_CHARS = 1 << 20
_CONTEXT_CHARS = 1 << 10  # how far a token is taken to depend on its neighbours
_GAP_AFTER_WORD = re.compile(r"(?<=\w)\s")

_TAIL_CHARS = 128  # a text's closing token is looked for in this many characters at its end
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's token for one raw byte

# The check at start-up.
_AWKWARD_TEXTS = [
    "",
    "Hello, world! It's 1234567.89 o'clock; they'RE here.",
    "  leading and trailing  \n\n\tdef f(x):\r\n        return x ** 2  \n",
    "naïve cafe\u0301 ﬁ Ⅻ 日本語のテキスト Привет مرحبا 🙂👩‍👩‍👧 \u00a0\u2003end",
]
_CHECKED_ADDED_TOKENS = 8
_CHECKED_TEXTS = 48
_CHECKED_CHARS = 2048  # of each text, since transformers' tokenizer is slow


@dataclass(frozen=True)
class _SpecialTexts:
    """The tokenizer's special tokens as they are spelt in a text."""

    prefix: str  # "" if the tokenizer has no prefix, or one that is not made of special tokens
    endings: tuple[str, ...]  # the EOS, and the tokens that end a turn
    tokens: tuple[str, ...]  # all of them


class Encoder:
    """Tokenizes texts, and adds the special tokens that make them documents."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _fast(self) -> Any:
        import fastokens

        return fastokens.Tokenizer.from_json_str(self.tokenizer.definition)

    @cached_property
    def reference(self) -> Any:
        """The `tokenizers` library's tokenizer, which can also decode and give offsets."""
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.tokenizer.definition)
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the texts' `ids` and `lengths`, with no special tokens added."""
        if not self.tokenizer.fast:
            return self._encode_by_reference(texts)
        fast = self._fast  # outside the `try`: a failure to load it is no fault of a text
        try:
            ids, offsets = fast.encode_batch_flat(texts, False, self.tokenizer.split_special_tokens)
        except (ValueError, RuntimeError):  # such as a byte that the vocabulary lacks
            return self._encode_in_halves(texts)
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))

    def _encode_in_halves(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encode texts that fastokens has refused, so that only the texts at fault take the slow way."""
        if len(texts) == 1:
            return self._encode_by_reference(texts)
        middle = len(texts) // 2
        left_ids, left_lengths = self.encode(texts[:middle])
        right_ids, right_lengths = self.encode(texts[middle:])
        return np.concatenate([left_ids, right_ids]), np.concatenate([left_lengths, right_lengths])

    def _encode_by_reference(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if any(len(text) > _PIECE_CHARS for text in texts):
            arrays = [np.concatenate(list(self._encode_in_pieces(text))) for text in texts]
            return np.concatenate(arrays), np.array([len(array) for array in arrays], np.int64)
        id_lists = [encoding.ids for encoding in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.array([len(ids) for ids in id_lists], np.int64)
        return np.fromiter(chain.from_iterable(id_lists), np.int32), lengths

    def _encode_in_pieces(self, text: str) -> Iterator[np.ndarray]:
        """Encode a long text a piece at a time. Together the pieces have the ids of the whole text."""
        start = 0
        context = ""
        while True:
            stop = self._find_cut(text, start + _PIECE_CHARS)
            # The text before the piece keeps the tokenizer from treating the piece as the start of a text.
            ids = self._reference_ids(context + text[start:stop])
            yield np.array(ids[len(self._reference_ids(context)) :], np.int32)
            if stop == len(text):
                return
            start = stop
            context = text[stop - _CONTEXT_CHARS : stop]

    def _find_cut(self, text: str, earliest: int) -> int:
        """Find the end of a word where the text to the right does not change the ids to the left, or the text's end."""
        while gap := _GAP_AFTER_WORD.search(text, earliest):
            cut = gap.start()
            left_alone = self._reference_ids(text[cut - _CONTEXT_CHARS : cut])
            both_sides = self._reference_ids(text[cut - _CONTEXT_CHARS : cut + _CONTEXT_CHARS])
            if both_sides[: len(left_alone)] == left_alone:
                return cut
            earliest = cut + _CONTEXT_CHARS
        return len(text)

    def _reference_ids(self, text: str) -> list[int]:
        return self.reference.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def prompt_ids(self, text: str, is_rendered: bool = False) -> list[int]:
        """Tokenize a text that a model is to continue, so with the tokenizer's prefix but with no ending.

        A text that `is_rendered` by a chat template, or that begins as one does, has all the tokens that it needs.
        """
        openings = tuple(filter(None, [self._special_texts.prefix, self.tokenizer.chat_opening]))
        prefix = () if is_rendered or text.startswith(openings) else self.tokenizer.prefix
        return [*prefix, *self._reference_ids(text)]

    def find_missing_tokens(self, texts: list[str]) -> np.ndarray:
        """Return bool [texts, 2]: whether each text lacks the tokenizer's prefix, and whether it lacks an ending.

        A text may spell out its own special tokens, as one that a chat template has rendered does. It must not get
        them a second time.
        """
        missing = np.ones((len(texts), 2), bool)
        if self.tokenizer.split_special_tokens:  # what a text spells out does not become a special token
            return missing
        special = self._special_texts
        chat_opening = self.tokenizer.chat_opening
        for row, text in enumerate(texts):
            tail = text[-_TAIL_CHARS:].rstrip()
            has_prefix = bool(special.prefix) and text.startswith(special.prefix)
            # A text that brings its own prefix is trusted to be complete if it ends in any other special token.
            is_self_framed = has_prefix and tail.endswith(special.tokens) and tail != special.prefix
            has_ending = is_self_framed or tail.endswith(special.endings)
            if has_ending:
                missing[row, 1] = False
            # A rendered chat begins as its template has it, even if that is without the prefix.
            is_rendered_chat = has_ending and bool(chat_opening) and text.startswith(chat_opening)
            if has_prefix or is_rendered_chat:
                missing[row, 0] = False
        return missing

    @cached_property
    def _special_texts(self) -> _SpecialTexts:
        tokenizer = self.tokenizer
        added_tokens = json.loads(tokenizer.definition)["added_tokens"]
        text_by_id = {token["id"]: token["content"] for token in added_tokens if token["special"]}
        prefix = ""
        if all(token_id in text_by_id for token_id in tokenizer.prefix):
            prefix = "".join(text_by_id[token_id] for token_id in tokenizer.prefix)
        eos = [text for text, token_id in tokenizer.added.items() if token_id == tokenizer.eos]
        return _SpecialTexts(prefix=prefix, endings=(*eos, *tokenizer.turn_ends), tokens=tuple(text_by_id.values()))

    def add_missing_tokens(
        self, ids: np.ndarray, lengths: np.ndarray, missing: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add to each text what `find_missing_tokens` says that it lacks, and return the new `ids` and `lengths`.

        An ending is the tokenizer's suffix, and then an EOS unless that is already the last token.
        """
        prefix = self.tokenizer.prefix
        suffix = self.tokenizer.suffix
        eos = self.tokenizer.eos
        if eos is None:
            raise PackingError("The tokenizer has no EOS token to end documents with. Name one with model.eos_token.")
        stops = np.cumsum(lengths)
        starts = stops - lengths
        lacks_prefix, lacks_ending = missing.T

        # [texts]: the last token once the prefix and the suffix are there.
        if suffix:
            last_ids = np.full(len(lengths), suffix[-1])
        else:
            last_ids = np.full(len(lengths), prefix[-1] if prefix else -1)
            has_tokens = lengths > 0
            last_ids[has_tokens] = ids[stops[has_tokens] - 1]
        lacks_eos = lacks_ending & (last_ids != eos)

        # [texts, candidates]: a column for each token that may be added, in the order of the result.
        candidates = np.array([*prefix, *suffix, eos], np.int32)
        places = np.stack([starts] * len(prefix) + [stops] * len(suffix) + [stops], axis=1)
        wanted = np.stack([lacks_prefix] * len(prefix) + [lacks_ending] * len(suffix) + [lacks_eos], axis=1)
        new_ids = np.broadcast_to(candidates, wanted.shape)[wanted]
        return np.insert(ids, places[wanted], new_ids), lengths + wanted.sum(axis=1)


def checked_encoder(tokenizer: Tokenizer, reference: Any, sample: list[str]) -> Encoder:
    """Return the fastest encoder that agrees with the transformers tokenizer `reference`.

    They are compared on some texts of `sample`, and on made-up ones that tokenizers tend to differ on.
    """
    added_tokens = list(reference.get_added_vocab())[:_CHECKED_ADDED_TOKENS]
    texts = _AWKWARD_TEXTS + [f"a{token}b {token} c\n{token}" for token in added_tokens]
    stride = len(sample) // _CHECKED_TEXTS + 1
    texts += [text[:_CHECKED_CHARS] for text in sample[::stride]]
    expected = reference(texts, add_special_tokens=False, verbose=False)["input_ids"]
    expected_ids = list(chain.from_iterable(expected))
    expected_lengths = [len(ids) for ids in expected]

    def agrees(encoder: Encoder) -> bool:
        ids, lengths = encoder.encode(texts)
        return lengths.tolist() == expected_lengths and ids.tolist() == expected_ids

    fast_encoder = Encoder(tokenizer)
    try:
        if agrees(fast_encoder):
            return fast_encoder
        reason = "gives other ids than AutoTokenizer on a sample"
    except (ValueError, RuntimeError, ImportError) as error:
        reason = f"cannot load this tokenizer ({brief(error)})"

    slow_encoder = Encoder(replace(tokenizer, fast=False))
    if not agrees(slow_encoder):
        raise PackingError(
            f"The tokenizer of {reference.name_or_path} changes text in Python, outside its tokenizer.json, so "
            "its ids cannot be reproduced. Tokenize the data beforehand and give an input_ids column."
        )
    notice(f"fastokens {reason}. Using the slower `tokenizers` library.")
    return slow_encoder


class SpanEncoder:
    """Tokenizes texts, and finds the tokens that cover given spans of characters.

    Asking a tokenizer for offsets is slow. Most tokenizers' tokens spell the text exactly, and then the running sum of
    the tokens' sizes in bytes gives the same offsets.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def __call__(self, texts: list[str], spans: list[list[Span]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `ids`, `lengths` and the token spans. `spans` has a list of character spans for each text.

        The token spans are int64 [spans, 3]: the index of the text, and the first and past-the-last token within it.
        A token that lies only partly in a span belongs to it.
        """
        ids, lengths = self.encoder.encode(texts)
        token_offsets = offsets_of(lengths)  # [texts + 1]: where each text begins in `ids`
        byte_offsets = offsets_of(self._token_bytes[ids])  # [tokens + 1]: where each token begins in all the texts
        spelt_bytes = np.diff(byte_offsets[token_offsets]).tolist()  # for each text

        byte_spans: list[tuple[int, int, int]] = []
        slow_spans: dict[int, list[Span]] = {}  # in tokens, by the index of the text's first span
        for row, (text, text_spans) in enumerate(zip(texts, spans, strict=True)):
            if not text_spans:
                continue
            is_ascii = text.isascii()
            text_bytes = len(text) if is_ascii else len(text.encode())
            if spelt_bytes[row] != text_bytes:  # the tokenizer has normalized the text, or put a space before it
                slow_spans[len(byte_spans)] = self._find_spans_by_offsets(text, text_spans)
            if is_ascii:
                byte_spans += [(row, start, stop) for start, stop in text_spans]
            else:
                byte_spans += [
                    (row, len(text[:start].encode()), len(text[:stop].encode())) for start, stop in text_spans
                ]

        rows, start_bytes, stop_bytes = np.array(byte_spans, np.int64).reshape(-1, 3).T
        text_first_token = token_offsets[rows]
        text_first_byte = byte_offsets[text_first_token]
        starts = np.searchsorted(byte_offsets[1:], text_first_byte + start_bytes, side="right") - text_first_token
        stops = np.searchsorted(byte_offsets, text_first_byte + stop_bytes, side="left") - text_first_token
        token_spans = np.stack([rows, starts, stops], axis=1)
        for first_span, text_spans in slow_spans.items():
            token_spans[first_span : first_span + len(text_spans), 1:] = text_spans
        return ids, lengths, token_spans

    def _find_spans_by_offsets(self, text: str, spans: list[Span]) -> list[Span]:
        """Turn one text's character spans into token spans, with the tokenizer's own offsets."""
        encoding = self.encoder.reference.encode(text, add_special_tokens=False)
        token_starts, token_stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        added_ids = self.encoder.tokenizer.added.values()
        token_spans = []
        for start, stop in spans:
            first = int(np.searchsorted(token_stops, start, side="right"))
            begins_before_span = first < len(token_starts) and token_starts[first] < start
            # A header's token may swallow the white space after it, which does not make it a part of the answer.
            if begins_before_span and encoding.ids[first] in added_ids:
                first += 1
            token_spans.append((first, int(np.searchsorted(token_starts, stop, side="left"))))
        return token_spans

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """int64 [ids]: how many bytes of text each id stands for."""
        definition = json.loads(self.encoder.tokenizer.definition)
        vocabulary = dict(base_vocabulary(definition))
        if '"ByteLevel"' in json.dumps(definition["pre_tokenizer"]):  # each character of a token is one byte
            sizes = {token_id: len(token) for token, token_id in vocabulary.items()}
        else:
            sizes = {token_id: _sentencepiece_bytes(token) for token, token_id in vocabulary.items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in definition["added_tokens"]}
        table = np.zeros(max(sizes) + 1, np.int64)
        table[list(sizes)] = list(sizes.values())
        return table

    def text_sizes(self) -> np.ndarray:
        """Return int64 [ids + 1]: the bytes of text in each id, which is 0 for a special token.

        The last entry, 0, is for all ids beyond the tokenizer's.
        """
        added_tokens = json.loads(self.encoder.tokenizer.definition)["added_tokens"]
        sizes = np.append(self._token_bytes, 0)
        sizes[[token["id"] for token in added_tokens if token["special"]]] = 0
        return sizes


def _sentencepiece_bytes(token: str) -> int:
    if _BYTE_TOKEN.fullmatch(token):
        return 1
    return len(token.replace("▁", " ").encode())
