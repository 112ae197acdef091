"""A description of a transformers tokenizer, which can be sent to processes that import neither it nor torch."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from packing.core.errors import PackingError


@dataclass(frozen=True)
class Tokenizer:
    """All that an actor needs of a transformers tokenizer. An `Encoder` tokenizes with it."""

    definition: str  # the JSON of the `tokenizers` backend, which may differ from the model's tokenizer.json
    eos: int | None
    prefix: tuple[int, ...]  # the ids that the tokenizer itself puts before a text, such as a BOS
    suffix: tuple[int, ...]  # and after it
    vocab_size: int  # ids from here on are outside the model's embedding
    added: dict[str, int]  # the ids of special and other added tokens
    split_special_tokens: bool = False  # a special token that is spelt out in a text is taken as plain text
    fast: bool = True  # whether fastokens passed the check at start-up
    # These two tell a text that the chat template has already rendered: its first token, and those that end a turn.
    chat_opening: str = ""
    turn_ends: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the ids. Checkpoints store it, so it ignores how a library spells the rest."""
        definition = json.loads(self.definition)
        pipeline = [definition.get(key) for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        text = json.dumps([pipeline, self.eos, self.prefix, self.suffix, self.split_special_tokens], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(text.encode())

    def tokens(self) -> dict[int, str]:
        """Return the token of each id, added tokens included."""
        vocabulary = base_vocabulary(json.loads(self.definition))
        return {token_id: token for token, token_id in (*vocabulary, *self.added.items())}

    def vocabulary_digest(self, size: int) -> str:
        """Hash what the first `size` ids stand for. Adding tokens after those leaves the hash as it is."""
        tokens = self.tokens()
        first_tokens = [tokens.get(token_id) for token_id in range(size)]
        return xxhash.xxh3_128_hexdigest(json.dumps(first_tokens).encode())


def base_vocabulary(definition: dict[str, Any]) -> list[tuple[str, int]]:
    """List the (token, id) pairs in a parsed tokenizer definition, without its added tokens."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return list(vocabulary.items())
    # A Unigram model has a list of [token, score], in the order of the ids.
    return [(token, token_id) for token_id, (token, _) in enumerate(vocabulary)]


def describe_tokenizer(reference: Any, vocab_size: int) -> Tokenizer:
    """Describe the transformers tokenizer `reference`, for a model with `vocab_size` embeddings."""
    backend = getattr(reference, "backend_tokenizer", None)
    if backend is None:
        raise PackingError(
            f"The tokenizer of {reference.name_or_path} is not built on the `tokenizers` library. "
            "Set model.tokenizer to one that has a tokenizer.json."
        )
    # Texts must come out whole and bare. `Encoder.add_missing_tokens` does the post-processor's job.
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None, "post_processor": None}

    # The prefix and the suffix are whatever the tokenizer puts around the ids of a short text.
    bare = reference("a", add_special_tokens=False)["input_ids"]
    framed = reference("a")["input_ids"]
    start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    return Tokenizer(
        definition=json.dumps(definition),
        eos=reference.eos_token_id,
        prefix=tuple(framed[:start]),
        suffix=tuple(framed[start + len(bare) :]),
        vocab_size=vocab_size,
        added=dict(reference.get_added_vocab()),
        split_special_tokens=bool(reference.split_special_tokens),
    )
