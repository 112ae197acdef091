"""Text to ids, fast, with no need of transformers or torch."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.core.tokens import Problem, offsets_of

# `tokenizers` needs over 100 bytes of memory for each character, so it gets a long text in pieces.
_PIECE_CHARS = 1 << 20
_CONTEXT_CHARS = 1 << 10
_WORD_GAP = re.compile(r"(?<=\w)\s")
_PROBES = [
    "",
    "Hello, world! It's 1234567.89 o'clock; they'RE here.",
    "  leading and trailing  \n\n\tdef f(x):\r\n        return x ** 2  \n",
    "naïve cafe\u0301 ﬁ Ⅻ 日本語のテキスト Привет مرحبا 🙂👩‍👩‍👧 \u00a0\u2003end",
]
_CHECKED_TEXTS = 48
_CHECKED_CHARS = 2048  # of each text: the reference is slow
_TAIL_CHARS = 128
MAX_WORD_CHARS = 10_000_000  # byte-pair encoding takes seconds on a word of this length, and grows faster than it
_WORD = re.compile(r"\S+|\s+")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Tokenizer:
    """All that an actor needs of a transformers tokenizer."""

    definition: str  # the backend's JSON, which may differ from the model's tokenizer.json
    eos: int | None
    prefix: tuple[int, ...]  # what the tokenizer itself puts around a text
    suffix: tuple[int, ...]
    vocab_size: int  # ids from here on are outside the model's embedding
    added: dict[str, int]  # special and other added tokens
    split_special_tokens: bool = False
    fast: bool = True  # whether fastokens passed the check at start-up
    # A text that the chat template has already rendered is known by its first token, and by one that ends a turn.
    chat_opening: str = ""
    turn_ends: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """Changes with anything that changes the ids, but not with how a library version spells the rest."""
        definition = json.loads(self.definition)
        deciding = [definition.get(key) for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        text = json.dumps([deciding, self.eos, self.prefix, self.suffix, self.split_special_tokens], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(text.encode())

    def tokens(self) -> dict[int, str]:
        vocab = json.loads(self.definition)["model"]["vocab"]
        ids = vocab.items() if isinstance(vocab, dict) else ((token, i) for i, (token, _) in enumerate(vocab))
        return {i: token for token, i in (*ids, *self.added.items())}

    def vocabulary_digest(self, size: int) -> str:
        """Of what the first `size` ids stand for. Adding tokens leaves it as it is."""
        return xxhash.xxh3_128_hexdigest(json.dumps(list(map(self.tokens().get, range(size)))).encode())


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _fast(self) -> Any:
        import fastokens

        return fastokens.Tokenizer.from_json_str(self.tokenizer.definition)

    @cached_property
    def reference(self) -> Any:
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.tokenizer.definition)
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids in one array, with no special tokens added, and how many each text has."""
        if not self.tokenizer.fast:
            return self._encode_by_reference(texts)
        fast = self._fast
        try:
            ids, offsets = fast.encode_batch_flat(texts, False, self.tokenizer.split_special_tokens)
        except (ValueError, RuntimeError):  # such as a byte that the vocabulary lacks
            if len(texts) == 1:
                return self._encode_by_reference(texts)
            left, right = self.encode(texts[: len(texts) // 2]), self.encode(texts[len(texts) // 2 :])
            return np.concatenate([left[0], right[0]]), np.concatenate([left[1], right[1]])
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))

    def _encode_by_reference(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if any(len(text) > _PIECE_CHARS for text in texts):
            arrays = [np.concatenate(list(self._pieces(text))) for text in texts]
            return np.concatenate(arrays), np.array([len(array) for array in arrays], np.int64)
        lists = [each.ids for each in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(lists), np.int32), np.array([len(ids) for ids in lists], np.int64)

    def _ids(self, text: str) -> list[int]:
        return self.reference.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _pieces(self, text: str) -> Iterator[np.ndarray]:
        """Encode between word ends where the text on the right is seen not to change the ids on the left."""
        start, context = 0, ""
        while True:
            gap = _WORD_GAP.search(text, start + _PIECE_CHARS)
            while gap and not self._is_seam(text, gap.start()):
                gap = _WORD_GAP.search(text, gap.start() + _CONTEXT_CHARS)
            stop = gap.start() if gap else len(text)
            # The context stops a tokenizer from treating the piece as the start of a text.
            yield np.array(self._ids(context + text[start:stop])[len(self._ids(context)) :], np.int32)
            if not gap:
                return
            start, context = stop, text[stop - _CONTEXT_CHARS : stop]

    def _is_seam(self, text: str, at: int) -> bool:
        left = self._ids(text[at - _CONTEXT_CHARS : at])
        return self._ids(text[at - _CONTEXT_CHARS : at + _CONTEXT_CHARS])[: len(left)] == left

    def framing(self, texts: list[str]) -> np.ndarray:
        """For each text: whether it lacks the tokenizer's own opening tokens, and whether it lacks an end."""
        tokenizer, lacks = self.tokenizer, np.ones((len(texts), 2), bool)
        if tokenizer.split_special_tokens:
            return lacks
        start, ends, specials = self._spelt_frame
        for row, text in enumerate(texts):
            tail, opened = text[-_TAIL_CHARS:].rstrip(), bool(start) and text.startswith(start)
            if tail.endswith(ends) or (opened and tail.endswith(specials) and tail != start):
                lacks[row, 1] = False
                opened |= bool(tokenizer.chat_opening) and text.startswith(tokenizer.chat_opening)
            if opened:
                lacks[row, 0] = False
        return lacks

    @cached_property
    def _spelt_frame(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        tokenizer = self.tokenizer
        names = {
            each["id"]: each["content"] for each in json.loads(tokenizer.definition)["added_tokens"] if each["special"]
        }
        start = "".join(names[token] for token in tokenizer.prefix) if set(tokenizer.prefix) <= set(names) else ""
        eos = [name for name, token in tokenizer.added.items() if token == tokenizer.eos]
        return start, (*eos, *tokenizer.turn_ends), tuple(names.values())

    def frame(self, ids: np.ndarray, lengths: np.ndarray, lacks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add what each text lacks, by `framing`. An end is the tokenizer's own closing tokens, and then one EOS."""
        prefix, suffix, eos = self.tokenizer.prefix, self.tokenizer.suffix, self.tokenizer.eos
        if eos is None:
            raise PackingError(
                "The tokenizer has no EOS token to end documents with. Set model.tokenizer to one that has."
            )
        ends = np.cumsum(lengths)
        last = np.full(len(lengths), prefix[-1] if prefix else -1)
        last[lengths > 0] = ids[ends[lengths > 0] - 1]
        if suffix:
            last[:] = suffix[-1]
        # One row for each text and one column for each token that may be added, in the order of the result.
        added = np.array([*prefix, *suffix, eos], np.int32)
        places = np.stack([ends - lengths] * len(prefix) + [ends] * (len(suffix) + 1), axis=1)
        wanted = np.stack(
            [lacks[:, 0]] * len(prefix) + [lacks[:, 1]] * len(suffix) + [lacks[:, 1] & (last != eos)], axis=1
        )
        framed = np.insert(ids, places[wanted], np.broadcast_to(added, wanted.shape)[wanted])
        return framed, lengths + wanted.sum(axis=1)


def long_words(texts: list[str]) -> dict[int, Problem]:
    """The texts that have a run of white space, or of anything else, over the limit."""
    problem = Problem(f"the text has a word or a gap of over {MAX_WORD_CHARS:,} characters")
    return {row: problem for row, text in enumerate(texts) if len(text) > MAX_WORD_CHARS and _has_long_word(text)}


def _has_long_word(text: str) -> bool:
    def run(part: str) -> int:
        return _WORD.match(part).end()  # type: ignore[union-attr]

    # Such a word covers one of these places.
    return any(
        run(text[at : at + MAX_WORD_CHARS + 1]) + run(text[at - MAX_WORD_CHARS : at + 1][::-1]) - 1 > MAX_WORD_CHARS
        for at in range(MAX_WORD_CHARS, len(text), MAX_WORD_CHARS)
    )


def describe(reference: Any, vocab_size: int) -> Tokenizer:
    backend = getattr(reference, "backend_tokenizer", None)
    if backend is None:
        raise PackingError(
            f"The tokenizer of {reference.name_or_path} is not built on the `tokenizers` library. "
            "Set model.tokenizer to one that has a tokenizer.json."
        )
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
    bare = reference("a", add_special_tokens=False)["input_ids"]
    framed = reference("a")["input_ids"]
    at = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
    return Tokenizer(
        definition=json.dumps(definition),
        eos=reference.eos_token_id,
        prefix=tuple(framed[:at]),
        suffix=tuple(framed[at + len(bare) :]),
        vocab_size=vocab_size,
        added=dict(reference.get_added_vocab()),
        split_special_tokens=bool(reference.split_special_tokens),
    )


def checked_encoder(tokenizer: Tokenizer, reference: Any, sample: list[str]) -> Encoder:
    """The fastest encoder that gives `reference`'s ids on `sample` and on some awkward texts."""
    specials = [f"a{token}b {token} c\n{token}" for token in list(reference.get_added_vocab())[:8]]
    spread = sample[:: len(sample) // _CHECKED_TEXTS + 1]
    texts = _PROBES + specials + [text[:_CHECKED_CHARS] for text in spread]
    expected = reference(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def agrees(encoder: Encoder) -> bool:
        ids, lengths = encoder.encode(texts)
        return lengths.tolist() == list(map(len, expected)) and ids.tolist() == [i for row in expected for i in row]

    fast = Encoder(tokenizer)
    try:
        if agrees(fast):
            return fast
        reason = "gives other ids than AutoTokenizer on a sample"
    except (ValueError, RuntimeError, ImportError) as error:
        reason = f"cannot load this tokenizer ({brief(error)})"
    plain = Encoder(replace(tokenizer, fast=False))
    if not agrees(plain):
        raise PackingError(
            f"The tokenizer of {reference.name_or_path} changes text in Python, outside its tokenizer.json, so "
            "its ids cannot be reproduced. Tokenize the data beforehand and give an input_ids column."
        )
    notice(f"fastokens {reason}. Using the slower `tokenizers` library.")
    return plain


class SpanEncoder:
    """Asking a tokenizer for offsets is slow. Where its tokens spell the text, their sizes give the same."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    @cached_property
    def _sizes(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        definition = json.loads(self.encoder.tokenizer.definition)
        vocab = definition["model"]["vocab"]
        ids = vocab if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}
        if '"ByteLevel"' in json.dumps(definition["pre_tokenizer"]):
            sizes = {i: len(token) for token, i in ids.items()}
        else:
            sizes = {
                i: 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
                for token, i in ids.items()
            }
        sizes |= {each["id"]: len(each["content"].encode()) for each in definition["added_tokens"]}
        table = np.zeros(max(sizes) + 1, np.int64)
        table[list(sizes)] = list(sizes.values())
        return table

    def text_sizes(self) -> np.ndarray:
        """The same, but that a special token is no text. One more entry stands for all ids beyond the tokenizer's."""
        sizes, added = np.append(self._sizes, 0), json.loads(self.encoder.tokenizer.definition)["added_tokens"]
        sizes[[each["id"] for each in added if each["special"]]] = 0
        return sizes

    def __call__(
        self, texts: list[str], spans: list[list[tuple[int, int]]]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, each text's length, and for each span its text and its first and past-the-last token in that."""
        ids, lengths = self.encoder.encode(texts)
        tokens, places = offsets_of(lengths), offsets_of(self._sizes[ids])
        spelt = np.diff(places[tokens]).tolist()
        in_bytes: list[tuple[int, int, int]] = []
        slow: dict[int, list[tuple[int, int]]] = {}  # by the position of the text's first span
        for row, (text, text_spans) in enumerate(zip(texts, spans, strict=True)):
            plain = text.isascii()
            if text_spans and spelt[row] != (
                len(text) if plain else len(text.encode())
            ):  # it was normalized, or given a prefix
                slow[len(in_bytes)] = self._by_offsets(text, text_spans)
            in_bytes += [
                (row, a, b) if plain else (row, len(text[:a].encode()), len(text[:b].encode())) for a, b in text_spans
            ]
        token_spans = np.array(in_bytes, np.int64).reshape(-1, 3)
        first = tokens[token_spans[:, 0]]
        token_spans[:, 1] = np.searchsorted(places[1:], places[first] + token_spans[:, 1], side="right") - first
        token_spans[:, 2] = np.searchsorted(places, places[first] + token_spans[:, 2], side="left") - first
        for at, text_spans in slow.items():
            token_spans[at : at + len(text_spans), 1:] = text_spans
        return ids, lengths, token_spans

    def _by_offsets(self, text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        encoding = self.encoder.reference.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        token_spans = []
        for a, b in spans:
            first = int(np.searchsorted(ends, a, side="right"))
            # A header's token may swallow the white space after it, but is no part of the answer for that.
            if first < len(ends) and starts[first] < a and encoding.ids[first] in self.encoder.tokenizer.added.values():
                first += 1
            token_spans.append((first, int(np.searchsorted(starts, b, side="left"))))
        return token_spans
