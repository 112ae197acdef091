"""From `AutoTokenizer`, which is the reference, to an encoder that is checked against it."""

import json
from dataclasses import replace
from typing import Any

from packing.console import notice
from packing.data.encoder import Encoder, Tokenizer
from packing.errors import PackingError, brief

_PROBES = [
    "",
    "Hello, world! It's 1234567.89 o'clock; they'RE here.",
    "  leading and trailing  \n\n\tdef f(x):\r\n        return x ** 2  \n",
    "naïve cafe\u0301 ﬁ Ⅻ 日本語のテキスト Привет مرحبا 🙂👩‍👩‍👧 \u00a0\u2003end",
]
_CHECKED_TEXTS = 48
_CHECKED_CHARS = 2048  # of each text: the reference is slow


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
