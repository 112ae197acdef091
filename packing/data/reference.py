"""The check at start-up that the actors' tokenizing and rendering equal transformers' own."""

from collections.abc import Sequence
from typing import Any

from packing.config import DataConfig
from packing.data.chat.messages import Chat, chat_of
from packing.data.chat.style import Style, refusal
from packing.data.chat.turns import TurnFinder
from packing.data.documents import Problem
from packing.data.encoder import Encoder
from packing.data.pretrained import Pretrained
from packing.data.prompt_rows import is_joined
from packing.data.records import BadRow
from packing.data.row_documents import RowDocuments
from packing.data.sample import Sample
from packing.data.source import Source
from packing.data.tokenizer import checked_encoder, describe
from packing.errors import PackingError, brief

_CHUNKS, _ROWS = 16, 3  # checked of each source, and of each of those chunks


def check_against_reference(
    config: DataConfig, sources: Sequence[Source], samples: Sequence[Sample], pretrained: Pretrained
) -> tuple[Encoder, list[Style]]:
    """The encoder that passed, and the style of each template that the sample's chats use."""
    tokenizer = describe(pretrained.tokenizer, pretrained.vocab_size)
    convert = RowDocuments(config, Encoder(tokenizer), pretrained.templates)
    texts: list[str] = []
    styles: dict[int, Style] = {}
    for source, sample in zip(sources, samples, strict=True):
        for chunk in sample.chunks[:: len(sample.chunks) // _CHUNKS + 1]:
            form = source.formats[chunk.file].name
            batch = chunk.rows.batch.take(chunk.kept[: _ROWS * _CHUNKS // min(len(sample.chunks), _CHUNKS)])
            if form == "text":
                texts += convert.texts(source, chunk.file, batch)[0]
            for row in convert.rows(source, chunk.file, batch) if form not in ("text", "tokens", "packed") else ():
                try:
                    if not isinstance(row, Problem):
                        texts.append(convert.prompts.render(form, row).text)
                        if not is_joined(form, row):
                            chat = chat_of(form, row)
                            finder = convert.prompts.finder(chat)
                            _compare(finder, chat, texts[-1], pretrained.tokenizer)
                            styles[id(finder)] = finder.style
                except BadRow:
                    continue  # it will be named, or counted, when the sample is tokenized
                except PackingError as error:
                    raise PackingError(f"{source.files[chunk.file].location}: {error}") from None
    return checked_encoder(tokenizer, pretrained.tokenizer, texts), list(styles.values())


def _compare(finder: TurnFinder, chat: Chat, text: str, reference: Any) -> None:
    options = {"tools": chat.tools, "chat_template": finder.template.dated_source(), "tokenize": False}
    try:
        own = reference.apply_chat_template(
            finder.adapted(chat), **finder.template.variables | chat.variables | options
        )
    except Exception as error:  # a template is code, and may raise anything
        raise refusal(f"transformers cannot render it ({brief(error)})") from None
    if own != text:
        raise refusal("transformers renders it differently")
