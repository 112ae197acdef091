"""Choosing a reward model's pad token.

transformers reads the score at a text's last token that is not the config's pad token, and takes no batch without one.
"""

from typing import Any

_NAMES_OF_SPARE_TOKENS = ("pad", "unk", "reserved", "unused")


def choose_pad_token(text_config: Any, tokenizer: Any) -> int | None:
    """Return the id that a new reward model pads with. None if the tokenizer has no token that could serve.

    An adapter is loaded on its base's config. With that config's own pad token, or else with one that ends no text,
    it is then read at the same token as the merged model.
    """
    # Not one beyond the base's embedding, which is made with the pad token as its padding index before it grows.
    special = {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token_id < text_config.vocab_size
    }
    if getattr(text_config, "pad_token_id", None) in special:
        return text_config.pad_token_id

    templates = str(tokenizer.chat_template)
    candidates = [tokenizer.pad_token_id]
    for name in _NAMES_OF_SPARE_TOKENS:
        candidates += [token_id for token_id, content in special.items() if name in content.lower()]
    candidates.append(tokenizer.bos_token_id)
    for token_id in candidates:
        if token_id not in special or token_id == tokenizer.eos_token_id:
            continue
        if token_id == tokenizer.bos_token_id or special[token_id] not in templates:
            return token_id
    return next(
        (token_id for token_id in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token_id in special), None
    )
